"""A sweep's items: their ids, and their place in a text."""

import hashlib
import json
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable

from pydantic import JsonValue

from agent.state.clean import one_line
from agent.state.task import Definition

PLACEHOLDER = re.compile(r"(?<!\$)\{item((?:\.[\w-]+)*)\}")  # ${item} is the shell's
_LABEL = re.compile(r"[\w.+-]{1,40}")
NUMBER = re.compile(r"-?(0|[1-9]\d*)(\.\d+)?([eE][+-]?\d+)?", re.ASCII)
TYPED = "$number"  # {"$number": "1.10"} stores a number that JSON would write back as 1.1


def item_text(item: JsonValue) -> str:
    """Return text as it is, and anything else as JSON, with its numbers as they were typed."""
    return item if isinstance(item, str) else _as_json(item)


def _as_json(value: JsonValue) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_as_json, value))}]"
    if not isinstance(value, dict):
        return json.dumps(value, ensure_ascii=False)
    pairs = (f"{_as_json(key)}: {_as_json(one)}" for key, one in value.items())
    return _as_typed(value) or "{" + ", ".join(pairs) + "}"


def by_value(item: JsonValue) -> JsonValue:
    """Convert an item to ordinary JSON, in which 1.10 and 1.1 are the same number."""
    if isinstance(item, list):
        return list(map(by_value, item))
    if not isinstance(item, dict):
        return item
    if typed := _as_typed(item):
        number: float = json.loads(typed)
        return number
    return {key: by_value(one) for key, one in item.items()}


def _as_typed(value: dict[str, JsonValue]) -> str | None:
    typed = value.get(TYPED) if len(value) == 1 else None
    return typed if isinstance(typed, str) and NUMBER.fullmatch(typed) else None


def value_at(placeholder: re.Match[str], item: JsonValue) -> str:
    for field in placeholder[1].split(".")[1:]:
        if not isinstance(item, dict) or field not in item:
            raise LookupError(f"it has nothing for {placeholder[0]}")
        item = item[field]
    return item_text(item)


def filled(text: str, item: JsonValue) -> str:
    """Fill in the placeholders without quoting, so the result must never reach a shell."""

    def value(placeholder: re.Match[str]) -> str:
        try:
            return value_at(placeholder, item)
        except LookupError:
            return placeholder[0]

    return PLACEHOLDER.sub(value, text)


def with_ids(sweep_id: str, items: Iterable[JsonValue]) -> dict[str, JsonValue]:
    """An id comes from the item and not its place, so that it outlasts a change to the list."""
    seen, named = Counter[str](), {}
    for item in items:
        seen[label := _label(by_value(item))] += 1
        named[f"{sweep_id}:{label}" + (f"~{seen[label]}" if seen[label] > 1 else "")] = item
    return named


def _label(item: JsonValue) -> str:
    if isinstance(item, dict):
        item = item.get("id", item.get("name", dict(sorted(item.items()))))
    if _LABEL.fullmatch(text := unicodedata.normalize("NFC", item_text(item))):
        return text
    words = "-".join(re.findall(r"\w+", text))[:30]
    return f"{words}-{hashlib.sha256(text.encode()).hexdigest()[:8]}".lstrip("-")


def member(sweep: Definition, name: str, item: JsonValue) -> Definition:
    """Define the task for one item. Its commands stay templates, and are filled in as they run."""
    description = filled(sweep.description, item)
    if not PLACEHOLDER.search(sweep.description):
        description += f" ({one_line(item_text(item), 60)})"
    return Definition(
        id=name,
        description=description,
        parent=sweep.id,
        item=item,
        run=sweep.run,
        once=sweep.once,
        check=sweep.check if checks_each_item(sweep) else None,
        inputs=tuple(filled(pattern, item) for pattern in sweep.inputs),
        shell=sweep.shell,
        timeout=sweep.timeout,
        retries=sweep.retries,
        executor=sweep.executor,
        resources=sweep.resources,
        allow_failure=sweep.allow_failure,
        repeatable=sweep.repeatable,
        sandbox=sweep.sandbox,
        source=sweep.source,
    )


def checks_each_item(sweep: Definition) -> bool:
    return bool(PLACEHOLDER.search(sweep.check or ""))
