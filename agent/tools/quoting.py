"""Put an item into a command as data.

Each value is assigned to a shell variable, and its placeholder becomes a reference to that, quoted
to suit its place. Where the shell evaluates even a quoted value, as in arithmetic, only values that
are inert there are accepted.
"""

import re
import shlex
from collections.abc import Iterable, Iterator
from functools import lru_cache

from pydantic import JsonValue

from agent.state.clean import one_line
from agent.state.items import PLACEHOLDER, item_text, value_at
from agent.state.shell_syntax import SLOT, Quoting, Slot, slots_of
from agent.tools.patterns import is_simple
from agent.tools.shells import evaluates_more, is_like_sh

LARGEST_ITEM = 20_000
_REFERENCES: dict[Quoting, str] = {
    "none": '"${NAME}"',
    "operand": '"${NAME}"',
    "double": "${NAME}",
    "single": "'\"${NAME}\"'",
    "ansi": "'\"${NAME}\"$'",
}
_ASSIGNMENT = re.compile(r"""\s*\w+\+?=(?:[^\s'"]|'[^']*'|"[^"]*")*""")


def with_item(template: str, item: JsonValue, shell: str | None = None) -> str:
    """Raises LookupError for a field that the item lacks, and ValueError for what cannot be."""
    names: dict[str, str] = {}
    references = []
    for slot, value in _values(template, item, shell):
        name = names.setdefault(value, f"ITEM_{len(names) + 1}")
        references.append(_REFERENCES[slot.quoting].replace("NAME", name))
    assignments = "".join(f"{name}={shlex.quote(value)}; " for value, name in names.items())
    return assignments + _replaced(template, references)


def check_template(template: str, shell: str | None = None) -> None:
    """Raises ValueError if a placeholder stands where no item can."""
    _slots(template, shell)


def check_items(
    items: Iterable[JsonValue], commands: Iterable[str | None], shell: str | None = None
) -> None:
    """Raise ValueError, with the item and the cause, unless a sweep can run each of them."""
    templates = list(filter(None, commands))
    for number, item in enumerate(items, 1):
        try:
            if item is None:
                raise ValueError("it is empty; if `null` or `~` is meant as text, put it in quotes")
            if len(item_text(item)) > LARGEST_ITEM:
                raise ValueError(f"it is over the limit of {LARGEST_ITEM:,} characters")
            for template in templates:
                with_item(template, item, shell)
        except (LookupError, ValueError) as error:
            raise ValueError(f"item {number}, {one_line(item_text(item), 60)}: {error}") from None


def as_typed(template: str, item: JsonValue) -> str | None:
    """The simple command that does what `with_item`'s does, for approvals to judge.

    None if there is none. A command without placeholders is returned as it is.
    """
    if not PLACEHOLDER.search(template):
        return template
    template = template.strip(" \t\n")
    if not is_simple(template):
        return None
    try:
        words = [_typed(slot, value) for slot, value in _values(template, item)]
    except (LookupError, ValueError):
        return None
    typed = _replaced(template, words)
    # A typed `A=b` before the program sets a variable, but as an item it is the program.
    is_alike = _leading_assignments(typed) == _leading_assignments(template)
    return typed if is_alike and is_simple(typed) else None


def _typed(slot: Slot, value: str) -> str:
    if slot.quoting == "none":
        return shlex.quote(value)
    quote, special = ("'", "'") if slot.quoting == "single" else ('"', '"`$\\')
    return f"{quote}{shlex.quote(value)}{quote}" if set(special) & set(value) else value


def _leading_assignments(command: str) -> int:
    count = place = 0
    while found := _ASSIGNMENT.match(command, place):
        count, place = count + 1, found.end()
    return count


def _values(template: str, item: JsonValue, shell: str | None = None) -> Iterator[tuple[Slot, str]]:
    for placeholder, slot in zip(
        PLACEHOLDER.finditer(template), _slots(template, shell), strict=True
    ):
        value = value_at(placeholder, item)
        if "\0" in value:
            raise ValueError("a command cannot hold its NUL character")
        if slot.rule and not re.fullmatch(slot.rule.pattern, value):
            raise ValueError(f"{placeholder[0]} stands {slot.rule.reason}")
        yield slot, value


@lru_cache(maxsize=64)
def _slots(template: str, shell: str | None) -> list[Slot]:
    if not (count := len(PLACEHOLDER.findall(template))):
        return []
    if not is_like_sh(shell):
        raise ValueError(
            f"{{item}} cannot be quoted for the shell `{shell}`; leave `shell` out, "
            "and pass it as an argument to a script"
        )
    try:
        command = PLACEHOLDER.sub(SLOT, template.replace(SLOT, " "))
        slots = slots_of(command, may_evaluate=evaluates_more(shell))
        if len(slots) != count:
            raise ValueError("after a `)` that closes nothing")
    except ValueError as place:
        raise ValueError(f"{{item}} cannot stand {place}; pass it as an argument") from None
    return slots


def _replaced(template: str, texts: list[str]) -> str:
    remaining = iter(texts)
    return PLACEHOLDER.sub(lambda _: next(remaining), template)
