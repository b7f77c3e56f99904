"""The items of a `foreach`, checked before any of them runs."""

import json
import math
from collections.abc import Iterable
from typing import Any

from pydantic import JsonValue

from agent.documents import Bare
from agent.state.clean import Cleaner, one_line
from agent.state.items import NUMBER, TYPED, item_text
from agent.tools.quoting import with_item

MOST_ITEMS, LARGEST_ITEM = 100_000, 20_000
LONGEST_NUMBER = 100


def checked_items(
    found: list[Any], commands: Iterable[str | None], shell: str | None
) -> list[JsonValue]:
    """A scalar stays as it was typed. Raises ValueError, with the item and the cause."""
    if len(found) > MOST_ITEMS:
        raise ValueError(f"its {len(found):,} items are over the limit of {MOST_ITEMS:,}")
    items = Cleaner().value([str(one) if isinstance(one, str) else _typed(one) for one in found])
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
    return list(items)


def _typed(value: Any) -> Any:
    """Inside an object or a list, which a command gets as JSON, a number is a number."""
    if isinstance(value, dict):
        return {key: _typed(one) for key, one in value.items()}
    if isinstance(value, list):
        return list(map(_typed, value))
    return _scalar(str(value)) if isinstance(value, Bare) else value


def _scalar(text: str) -> JsonValue:
    if text in ("true", "false"):
        return text == "true"
    if len(text) > LONGEST_NUMBER or not NUMBER.fullmatch(text):
        return text
    number: float = json.loads(text)
    is_too_small = number == 0 and text.lower().partition("e")[0].strip("-0.")
    if math.isinf(number) or is_too_small:  # an id, such as the hash 12e03456
        return text
    return number if json.dumps(number) == text else {TYPED: text}
