"""The items of a `foreach`, checked before any of them runs."""

import json
import re
from collections.abc import Iterable
from typing import Any

from pydantic import JsonValue

from agent.documents import Bare
from agent.state.clean import Cleaner, as_text, one_line
from agent.tools.quoting import with_item

MOST_ITEMS, LARGEST_ITEM = 100_000, 20_000
_LITERAL = re.compile(r"true|false|-?(0|[1-9]\d{0,99})(\.\d+)?([eE][+-]?\d+)?", re.ASCII)


def checked_items(found: list[Any], commands: Iterable[str | None]) -> list[JsonValue]:
    """A scalar stays as it was typed. Raises ValueError, with the item and the cause."""
    if len(found) > MOST_ITEMS:
        raise ValueError(f"its {len(found):,} items are over the limit of {MOST_ITEMS:,}")
    items = Cleaner().value([str(one) if isinstance(one, str) else _typed(one) for one in found])
    templates = list(filter(None, commands))
    for number, item in enumerate(items, 1):
        try:
            if item is None:
                raise ValueError("it is empty")
            if len(as_text(item)) > LARGEST_ITEM:
                raise ValueError(f"it is over the limit of {LARGEST_ITEM:,} characters")
            for template in templates:
                with_item(template, item)
        except (LookupError, ValueError) as error:
            raise ValueError(f"item {number}, {one_line(as_text(item), 60)}: {error}") from None
    return list(items)


def _typed(value: Any) -> Any:
    """Inside an object or a list, which a command gets as JSON, a number is a number."""
    if isinstance(value, dict):
        return {key: _typed(one) for key, one in value.items()}
    if isinstance(value, list):
        return list(map(_typed, value))
    if isinstance(value, Bare):
        return json.loads(value) if _LITERAL.fullmatch(value) else str(value)
    return value
