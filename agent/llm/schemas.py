"""Inspect a tool's schema, and adapt it: what a server would refuse or drop is put in words.

llama.cpp, and so Ollama and LM Studio, compile schemas into a grammar, and refuse the whole request
for one pattern or length that they cannot compile. Nested lengths multiply, so none is safe.
OpenAI refuses an array with no `items`, and a combinator at the top level.

Every reference in these schemas points into the schema's own `$defs`.
"""

import json
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import lru_cache
from typing import Any

from pydantic_core import to_json

from agent.common.text import as_text
from agent.llm.interface import Json, Prompt

Schema = dict[str, Any]
DEFS = "#/$defs/"
TYPES = ("string", "number", "integer", "boolean", "array", "object", "null")
COMBINATORS = ("allOf", "anyOf", "oneOf")
_EXTERNAL = "external"
_CONSTRAINTS = ("pattern", "format", "minLength", "maxLength", "minItems", "maxItems")
_MAY_BE_BOOLEAN = ("additionalProperties", "unevaluatedProperties", "unevaluatedItems")
_NOT_AT_THE_TOP = (*COMBINATORS, "not", "enum", "const", "$ref")
_OLLAMA_KEEPS = ("type", "description", "enum", "items", "anyOf", "properties", "required")
_OLLAMA_KEEPS_AT_THE_TOP = ("type", "properties", "required", "$defs")
_BY_NAME = ("properties", "patternProperties", "dependentSchemas", "dependencies", "$defs")
_OF_ARRAYS = ("items", "prefixItems", "additionalItems", "unevaluatedItems", "contains")
_OF_OBJECTS = ("additionalProperties", "unevaluatedProperties", "propertyNames")
_NESTED = (*COMBINATORS, *_OF_ARRAYS, *_OF_OBJECTS, "not", "if", "then", "else", "contentSchema")
_TYPE_OF = {str: "string", float: "number", bool: "boolean", list: "array", dict: "object"}


def external(tool: Json) -> Json:
    """Mark a user's or a server's tool, whose description need not explain its arguments."""
    return tool | {_EXTERNAL: True}


def is_external(tool: Json) -> bool:
    return _EXTERNAL in tool


def portable(tool: Json) -> Json:
    given = tool["parameters"]
    definitions = given.get("$defs", {})

    def relaxed(schema: Any, place: str) -> Any:
        if not isinstance(schema, dict):  # llama.cpp refuses `true` and `false` as schemas
            return {} if schema else {"not": {}}
        flags = {key: schema[key] for key in _MAY_BE_BOOLEAN if isinstance(schema.get(key), bool)}
        whole = _with_items(_with_properties(_safe_to_relax(schema), definitions))
        return _in_words(map_children(whole, relaxed) | flags, _CONSTRAINTS)

    spec = {key: value for key, value in tool.items() if key != _EXTERNAL}
    return spec | {"parameters": relaxed(_top_level(given, definitions), "")}


def portable_tools(tools: Sequence[Json], provider: str = "") -> Sequence[Json]:
    """Adapt tools to a provider. The result is cached for later steps, so do not change it."""
    return _from_json(to_json(list(tools)), provider == "ollama")


def reply_schema(prompt: Prompt) -> Json:
    """Return the reply's schema as OpenAI's two wire formats take it."""
    # A tool's optional arguments do not fit the strict subset of JSON Schema.
    return {"name": prompt.purpose, "schema": prompt.schema, "strict": not prompt.schema_calls}


def for_grammar(schema: Json) -> Json:
    """Give each part a type: Ollama refuses a part with none, or takes it for an object."""
    definitions = schema.get("$defs", {})

    def typed(node: Any, _: str = "") -> Any:
        if not isinstance(node, dict):
            return node
        new = map_children(node, typed)
        if node.keys() & {"$ref", "anyOf", "oneOf", "enum", "const", "properties"}:
            return new
        new.pop("allOf", None)  # llama.cpp would allow nothing but an empty object
        types = types_allowed(node, definitions) or {"null"}
        return new if "type" in new else new | {"type": [one for one in TYPES if one in types]}

    return dict(typed(schema))


def map_children(schema: Schema, change: Callable[[Any, str], Any]) -> Schema:
    """Apply `change` to each subschema and its name or keyword, never to data like a default."""

    def changed(value: Any, name: str) -> Any:
        if isinstance(value, list):
            return [changed(one, name) for one in value]
        return change(value, name) if isinstance(value, dict | bool) else value

    mapped = dict(schema)
    for key, value in schema.items():
        if key in _BY_NAME and isinstance(value, dict):
            mapped[key] = {name: changed(one, name) for name, one in value.items()}
        elif key in _NESTED:
            mapped[key] = changed(value, key)
    return mapped


def type_of(value: object) -> str:
    return "null" if value is None else _TYPE_OF.get(type(value), "integer")


def types_allowed(schema: Any, definitions: Schema) -> set[str]:
    """Return every type that the schema allows, and perhaps some that it rules out."""
    known: dict[str, set[str]] = {}

    def allowed(node: Any) -> set[str]:
        if not isinstance(node, dict):
            return set() if node is False else set(TYPES)
        limits = [allowed(one) for one in node.get("allOf", ())]
        limits += [set().union(*map(allowed, node[k])) for k in ("anyOf", "oneOf") if k in node]
        if named := node.get("type"):
            limits.append(_with_integers({named} if isinstance(named, str) else set(named)))
        if "const" in node or "enum" in node:
            limits.append(_with_integers(set(map(type_of, node.get("enum", [node.get("const")])))))
        if name := _referred(node):
            if name not in known:
                known[name] = set(TYPES)  # in case it refers to itself
                known[name] = allowed(definitions.get(name))
            limits.append(known[name])
        return set(TYPES).intersection(*limits) | ({"null"} if node.get("nullable") else set())

    return allowed(schema)


def branches(schema: Any, definitions: Schema) -> Iterator[Schema]:
    """Yield the schema, and each subschema that may apply to the same value."""
    seen, waiting = set(), [schema]
    for node in waiting:
        if isinstance(node, dict) and id(node) not in seen:
            seen.add(id(node))
            yield node
            waiting += [one for key in COMBINATORS for one in node.get(key, ())]
            waiting += [node.get("then"), node.get("else"), definitions.get(_referred(node))]
            waiting += (node.get("dependentSchemas") or node.get("dependencies") or {}).values()


@lru_cache(32)
def _from_json(tools: bytes, is_ollama: bool) -> Sequence[Json]:
    return [
        _for_ollama(portable(tool)) if is_ollama and is_external(tool) else portable(tool)
        for tool in json.loads(tools)
    ]


def _in_words(schema: Json, keywords: Collection[str]) -> Json:
    """Move these keywords into the description, where the model can still read them."""
    said = ", ".join(f"{key}: {as_text(schema[key])}" for key in schema if key in keywords)
    rest = {key: value for key, value in schema.items() if key not in keywords}
    description = f"{schema.get('description', '')} ({said})".strip()
    return rest | {"description": description} if said else rest


def _safe_to_relax(schema: Json) -> Json:
    """Put in words any `not`, `if` or `oneOf` where relaxing a part would tighten the whole."""

    def is_relaxed(part: Any) -> bool:
        text = as_text(part)
        return any(f'"{key}":' in text for key in _CONSTRAINTS)

    if is_relaxed(schema.get("not")):
        schema = _in_words(schema, ["not"])
    if is_relaxed(schema.get("if")):
        schema = _in_words(schema, ["if", "then", "else"])
    if is_relaxed(schema.get("oneOf")) and "anyOf" not in schema:
        schema = _in_words(_as_any_of(schema), ["oneOf"])
    return schema


def _as_any_of(schema: Json) -> Json:
    """Move the options to `anyOf`, and leave a note under `oneOf` to be put in words."""
    return schema | {"anyOf": schema["oneOf"], "oneOf": "the options in anyOf"}


def _top_level(schema: Json, definitions: Json) -> Json:
    """Make the arguments that a schema's combinators declare its own properties."""
    moved = {key: schema[key] for key in _NOT_AT_THE_TOP if key in schema}
    properties = dict(schema.get("properties", {}))
    for name, options in _declared(moved, definitions).items():
        properties.setdefault(name, options[0] if len(options) == 1 else {"anyOf": options})
    return _in_words(schema | {"properties": properties}, moved)


def _with_properties(schema: Json, definitions: Json) -> Json:
    """Name the properties of an object's branches too, since a grammar allows only its own.

    A grammar also follows anyOf or oneOf in place of the properties, unless that is inside allOf.
    """
    if not ({"properties", "allOf"} & schema.keys() and (names := _declared(schema, definitions))):
        return schema
    own = schema.get("properties", {})
    new = {key: value for key, value in schema.items() if key not in ("anyOf", "oneOf")}
    if schema.get("additionalProperties", True) is True:
        new["properties"] = {
            name: own.get(name, {"description": "See the conditions."}) for name in names
        }
    if hidden := [{key: schema[key]} for key in ("anyOf", "oneOf") if key in schema]:
        new["allOf"] = [*schema.get("allOf", ()), *hidden]
    return new


def _declared(schema: Json, definitions: Json) -> dict[str, list[Any]]:
    """Return each property of any branch, with the schemas that it has there."""
    found: dict[str, list[Any]] = {}
    for branch in branches(schema, definitions):
        for name, one in branch.get("properties", {}).items():
            if one not in found.setdefault(name, []):
                found[name].append(one)
    return found


def _with_items(schema: Json) -> Json:
    """Give an array `items` that allow its `prefixItems` too, since llama.cpp reads only those."""
    first, rest = schema.get("prefixItems", []), schema.get("items", {})
    if not first:
        return schema | {"items": rest} if "array" in schema.get("type", ()) else schema
    if rest is False or schema.get("maxItems", len(first) + 1) <= len(first):
        length = min(schema.get("maxItems", len(first)), len(first))
        return schema | {"items": _outline(first), "maxItems": length}
    if rest in ({}, True):
        return schema | {"items": {}}
    note = {"the items after prefixItems": rest}
    return _in_words(schema | note, note) | {"items": _outline([*first, rest])}


def _outline(options: list[Any]) -> Json:
    """Keep only the options' types, since whole copies would double the size at each level."""
    types = types_allowed({"anyOf": options}, {})
    return {} if len(types) == len(TYPES) else {"anyOf": [{"type": t} for t in TYPES if t in types]}


def _for_ollama(tool: Json) -> Json:
    """Put in words each keyword that Ollama would drop before the model sees the schema."""

    def kept(schema: Json) -> Json:
        if "oneOf" in schema and "anyOf" not in schema:
            schema = _as_any_of(schema)
        if name := _referred(schema):
            schema = schema | {"$ref": f"{name} in $defs"}
        return _in_words(with_children(schema), schema.keys() - _OLLAMA_KEEPS)

    def with_children(schema: Json) -> Json:
        nested: Json = {key: schema[key] for key in ("anyOf", "properties") if key in schema}
        return schema | map_children(nested, lambda one, _: kept(one))

    top = with_children(tool["parameters"])
    top = _in_words(top, top.keys() - {*_OLLAMA_KEEPS_AT_THE_TOP, "description"})
    description = f"{tool['description']} {top.pop('description', '')}".strip()
    return tool | {"description": description, "parameters": top}


def _referred(schema: Schema) -> str:
    """Return the name of the definition that a schema refers to, if any."""
    return str(schema.get("$ref", "")).partition(DEFS)[2]


def _with_integers(types: set[str]) -> set[str]:
    return types | {"integer"} if "number" in types else types
