"""Questions about a JSON Schema whose references all point into its own `$defs`."""

from collections.abc import Callable, Iterator
from typing import Any

Schema = dict[str, Any]

DEFS = "#/$defs/"
TYPES = ("string", "number", "integer", "boolean", "array", "object", "null")
COMBINATORS = ("allOf", "anyOf", "oneOf")
_BY_NAME = ("properties", "patternProperties", "dependentSchemas", "dependencies", "$defs")
_NESTED = (
    *(*COMBINATORS, "not", "if", "then", "else", "contentSchema"),
    *("items", "prefixItems", "additionalItems", "unevaluatedItems", "contains"),
    *("additionalProperties", "unevaluatedProperties", "propertyNames"),
)
_TYPE_OF = {str: "string", float: "number", bool: "boolean", list: "array", dict: "object"}


def map_children(schema: Schema, change: Callable[[Any, str], Any]) -> Schema:
    """`change` gets each subschema with its name or keyword, and never data such as a default."""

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
    """It may name a type that the schema in fact rules out, but never omits one."""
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
        if name := referred(node):
            if name not in known:
                known[name] = set(TYPES)  # in case it refers to itself
                known[name] = allowed(definitions.get(name))
            limits.append(known[name])
        return set(TYPES).intersection(*limits) | ({"null"} if node.get("nullable") else set())

    return allowed(schema)


def branches(schema: Any, definitions: Schema) -> Iterator[Schema]:
    """The schema, and each subschema that may apply to the same value."""
    seen, waiting = set(), [schema]
    for node in waiting:
        if isinstance(node, dict) and id(node) not in seen:
            seen.add(id(node))
            yield node
            waiting += [one for key in COMBINATORS for one in node.get(key, ())]
            waiting += [node.get("then"), node.get("else"), definitions.get(referred(node))]
            waiting += (node.get("dependentSchemas") or node.get("dependencies") or {}).values()


def referred(schema: Schema) -> str:
    """The name of the definition that it refers to, if any."""
    return str(schema.get("$ref", "")).partition(DEFS)[2]


def _with_integers(types: set[str]) -> set[str]:
    return types | {"integer"} if "number" in types else types
