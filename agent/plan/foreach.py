"""The items of a `foreach`, checked before any of them runs."""

import json
import math
from collections.abc import Iterable
from typing import Any

from pydantic import JsonValue

from agent.documents import Bare
from agent.state.clean import Cleaner
from agent.state.items import NUMBER, TYPED
from agent.tools.quoting import check_items

MOST_ITEMS = 100_000
LONGEST_NUMBER = 100


def checked_items(
    found: list[Any], commands: Iterable[str | None], shell: str | None
) -> list[JsonValue]:
    """Return the items, each scalar as it was typed. A bad one raises ValueError with the cause."""
    if len(found) > MOST_ITEMS:
        raise ValueError(f"its {len(found):,} items are over the limit of {MOST_ITEMS:,}")
    items = Cleaner().value([str(one) if isinstance(one, str) else _typed(one) for one in found])
    check_items(items, commands, shell)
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
