"""Put an item into a command as data.

Each value is assigned to a shell variable, and its placeholder becomes a reference to that. So it
cannot be read as code even if the quoting around the placeholder is misjudged.
"""

import re
import shlex

from pydantic import JsonValue

from agent.state.items import PLACEHOLDER, value_at

_CLOSERS = {"'": "'", '"': '"', "$((": "))", "$(": ")", "(": ")", "`": "`", "#": "\n"}
_OPENS_IN = {  # by the innermost quote or bracket; any other takes them all
    "'": (),
    "#": (),
    **dict.fromkeys(('"', "<<"), ("$((", "$(", "`")),
    "$((": ("$((", "$(", "("),
}
_HERE = re.compile(r"""<<-?[ \t]*(["'\\]?)([\w.-]+)["']?""")


def with_item(template: str, item: JsonValue) -> str:
    """Raises LookupError for a field that the item lacks, and ValueError for what cannot be."""
    values: dict[str, str] = {}

    def reference(placeholder: re.Match[str]) -> str:
        value = value_at(placeholder, item)
        if "\0" in value:
            raise ValueError("a command cannot hold its NUL character")
        name = values.setdefault(value, f"ITEM_{len(values) + 1}")
        return _form(template[: placeholder.start()]).format(f"${{{name}}}")

    line = PLACEHOLDER.sub(reference, template)
    return "".join(f"{name}={shlex.quote(value)}; " for value, name in values.items()) + line


def check_template(template: str) -> None:
    for placeholder in PLACEHOLDER.finditer(template):
        _form(template[: placeholder.start()])


def as_typed(template: str, item: JsonValue) -> str:
    """What a person would have typed for this item, for --allow to judge. It is never run."""
    return PLACEHOLDER.sub(lambda found: shlex.quote(value_at(found, item)), template)


def _form(before: str) -> str:
    """How a variable's value becomes one word, or part of one, after this much of a command."""
    inside, place, here = [""], 0, None
    while place < len(before):
        rest, top, step = before[place:], inside[-1], 1
        openers = _OPENS_IN.get(top, _CLOSERS)
        if top in ("<<", "<<'") and here and re.match(rf"\n\t*{re.escape(here[2])}\n", rest):
            inside.pop()
            here = None
        elif top == "<<'":
            pass
        elif top in _CLOSERS and rest.startswith(_CLOSERS[top]):
            step = 0 if inside.pop() == "#" else len(_CLOSERS[top])
        elif rest[0] == "\\" and top not in ("'", "#"):
            step = 2
        elif top not in _OPENS_IN and rest[0] == "\n" and here:
            inside.append("<<'" if here[1] else "<<")
            step = 0
        elif top not in _OPENS_IN and (found := _HERE.match(rest)):
            here, step = found, found.end()
        elif (opener := next(filter(rest.startswith, openers), None)) and (
            opener != "#" or before[place - 1 : place] in " \t\n;"
        ):
            inside.append(opener)
            step = len(opener)
        place += step
    if inside[-1] == "<<'":
        raise ValueError("{item} cannot stand in a quoted here-document; pass it as an argument")
    if inside[-1] == "'":
        return "'\"{}\"'"
    return "{}" if inside[-1] in ('"', "<<") or "$((" in inside else '"{}"'
