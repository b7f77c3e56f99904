"""A tool's schema in the form that is sent. Arguments are still checked against the original.

llama.cpp, and so Ollama and LM Studio, compile schemas into a grammar, and refuse the whole request
for one pattern or length that they cannot compile. Nested lengths multiply, so none is safe.
"""

import json
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from pydantic_core import to_json

from agent.llm.interface import Json

_CONSTRAINTS = ("pattern", "format", "minLength", "maxLength", "minItems", "maxItems")
_BY_NAME = ("properties", "patternProperties", "dependentSchemas", "$defs", "definitions")
_NESTED = (
    *("items", "prefixItems", "contains", "propertyNames", "contentSchema"),
    *("anyOf", "oneOf", "allOf", "not", "if", "then", "else"),
)
_EXTRA = ("additionalProperties", "additionalItems", "unevaluatedProperties", "unevaluatedItems")
_NOT_BLANK = (("pattern", r"\S"), ("minLength", 1))  # not worth the tokens to describe


def portable(tool: Json) -> Json:
    return tool | {"parameters": _relaxed(tool["parameters"])}


def portable_tools(tools: Sequence[Json]) -> Sequence[Json]:
    """The result is cached, since each step offers the same tools. Do not change it."""
    return _from_json(to_json(list(tools)))


@lru_cache(32)
def _from_json(tools: bytes) -> Sequence[Json]:
    return list(map(portable, json.loads(tools)))


def _relaxed(schema: Any) -> Any:
    """The constraints move into the description, where the model can still read them."""
    if isinstance(schema, list):
        return list(map(_relaxed, schema))
    if not isinstance(schema, dict):
        return {}  # llama.cpp refuses `true` and `false` as schemas
    relaxed: Json = {}
    described = []
    for key, value in schema.items():
        if key in _BY_NAME and isinstance(value, dict):
            relaxed[key] = {name: _relaxed(inner) for name, inner in value.items()}
        elif key in _NESTED or (key in _EXTRA and isinstance(value, dict)):
            relaxed[key] = _relaxed(value)
        elif key not in _CONSTRAINTS:
            relaxed[key] = value
        elif (key, value) not in _NOT_BLANK:
            described.append(f"{key}: {value}")
    if described:
        relaxed["description"] = f"{schema.get('description', '')} ({', '.join(described)})".strip()
    return relaxed
