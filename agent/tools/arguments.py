"""Correct the two mistakes in a model's arguments that have only one meaning.

They are JSON in a string where the schema allows no string, and null for an optional field that
cannot be null.
"""

import json
import math
from contextlib import suppress
from typing import Any

from agent.state.clean import Cleaner
from agent.state.json_schema import Schema, branches, type_of, types_allowed


def corrected(arguments: dict[str, Any], schema: Schema) -> dict[str, Any]:
    definitions = schema.get("$defs", {})

    def correct(value: Any, options: list[Any]) -> Any:
        """The value is meant to fit one of these schemas. With none, nothing is known of it."""
        if not options:
            return value
        either = {"anyOf": options}
        if isinstance(value, str) and "string" not in (types := types_allowed(either, definitions)):
            with suppress(ValueError):
                value = found if type_of(found := from_json(value)) in types else value
        if isinstance(value, list):
            parts = list(branches(either, definitions))
            return [correct(item, _for_item(parts, place)) for place, item in enumerate(value)]
        if isinstance(value, dict):
            return correct_fields(value, options)
        return value

    def correct_fields(value: dict[str, Any], options: list[Any]) -> dict[str, Any]:
        parts, fields = list(branches({"anyOf": options}, definitions)), {}
        others = [part[key] for part in parts if part.get(key := "additionalProperties")]
        others += [one for part in parts for one in part.get("patternProperties", {}).values()]
        for name, item in value.items():
            own = [part["properties"][name] for part in parts if name in part.get("properties", ())]
            is_optional = own and not all(_requires(one, name) for one in options)
            if item is None and is_optional and not allows_null(own):
                continue
            fields[name] = correct(item, own or others)
        return fields

    def allows_null(options: list[Any]) -> bool:
        return "null" in types_allowed({"anyOf": options}, definitions)

    return correct_fields(arguments, [schema])


def call_arguments(text: str) -> Any:
    """Some servers send null for no arguments, and some models put the object in a string."""
    value = json.loads(text or "null", strict=False, parse_float=_number_or_text)
    if isinstance(value, str):
        with suppress(ValueError):
            return from_json(value)
    return {} if value is None else value


def from_json(text: str) -> Any:
    """Parse JSON. Raise ValueError also where that would lose a key or a number."""
    try:
        value = json.loads(
            text,
            strict=False,
            object_pairs_hook=_distinct,
            parse_float=_finite,
            parse_constant=_finite,
        )
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    return Cleaner().value(value)


def _requires(schema: Any, name: str) -> bool:
    return isinstance(schema, dict) and name in schema.get("required", ())


def _for_item(parts: list[Schema], place: int) -> list[Any]:
    options = []
    for part in parts:
        first = part.get("prefixItems", ())
        options.append(first[place] if place < len(first) else part.get("items"))
    return [one for one in options if one is not None]


def _distinct(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        raise ValueError("a key stands twice in one object")
    return found


def _number_or_text(text: str) -> float | str:
    """An id such as 12e03456 is too large for a float, and would be lost as infinity."""
    return number if math.isfinite(number := float(text)) else text


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text} is no finite number, and as text it needs quotes")
    return number
