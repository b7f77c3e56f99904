"""Simplify a tool's JSON Schema, and read a model's arguments against it.

A simplified schema has the same meaning, in one dialect (2020-12), in few tokens and references.
"""

import json
import math
import re
from collections import Counter
from contextlib import suppress
from typing import Any

from agent.common.redaction import Redactor
from agent.llm.schemas import DEFS, Schema, branches, map_children, type_of, types_allowed

LARGEST_COPY = 2000  # characters
DEEPEST = 12  # definitions written out inside one another
_REFERENCES = ("$ref", "$dynamicRef", "$recursiveRef")
_ANCHORS = ("$anchor", "$dynamicAnchor", "$recursiveAnchor")
# A discriminator only names definitions, since each branch has its own tag.
_ONLY_FOR_REFERENCES = ("$schema", "$id", "$defs", "definitions", "discriminator", *_ANCHORS)
# Each of these changes the meaning of the others in its group.
_GROUPS = (
    {"properties", "patternProperties", "additionalProperties", "unevaluatedProperties"},
    {"items", "prefixItems", "unevaluatedItems"},
    {"contains", "minContains", "maxContains"},
    {"if", "then", "else"},
)
_STRUCTURE = {"type", "items", "properties", "required"}
_ANNOTATIONS = {"title", "description", "default", "examples"}


class Inliner:
    """Writes out each definition where it is used, since Ollama drops a $ref.

    A definition stays in `$defs` only if it is recursive, or if copies would make the schema much
    larger. A $ref may be any JSON pointer, an anchor or an $id. Nothing is fetched.
    """

    def __init__(self, schema: Schema, prefix: str) -> None:
        """Start each name in `$defs` with `prefix`, since all tools share one grammar."""
        from referencing.jsonschema import DRAFT202012, specification_with

        self.unresolved: list[str] = []
        self._schema, self._prefix = schema, prefix
        self._dialect = specification_with(schema.get("$schema", ""), default=DRAFT202012)
        self._uses = Counter(map(_name_in, re.findall(r'"\$ref": "([^"]*)"', _json(schema))))
        self._labels: dict[int, str] = {}  # by the identity of a definition
        self._expanded: dict[str, Any] = {}
        self._inside: list[str] = []
        self._kept: list[tuple[str, Any]] = []

    def whole(self) -> Schema:
        from referencing import Registry

        resolver = Registry().resolver_with_root(self._dialect.create_resource(self._schema))
        self._uses[_name_in(self._schema.get("$ref", ""))] = 1  # the top is always written out
        plain: Schema = self._plain(self._schema, self._prefix, resolver)
        kept = {label: self._definition(label, one) for label, one in self._kept}  # it grows
        return plain | {"$defs": kept} if kept else plain

    def _plain(self, node: Any, name: str, resolver: Any) -> Any:
        def child(one: Any, name: str) -> Any:
            resource = self._dialect.create_resource(one if isinstance(one, dict) else {})
            return self._plain(one, name, resolver.in_subresource(resource))

        if not isinstance(node, dict):
            return node
        kept = {key: value for key, value in node.items() if key not in _ONLY_FOR_REFERENCES}
        plain = _modern(map_children(kept, child))
        if "title" in plain and _letters(str(plain["title"])) == _letters(name):
            del plain["title"]
        parts = [self._in_place_of(plain.pop(key), resolver) for key in _REFERENCES if key in plain]
        for part in (*parts, *plain.pop("allOf", ())):
            plain = _merged(plain, part) or plain | {"allOf": [*plain.get("allOf", ()), part]}
        return plain

    def _in_place_of(self, address: str, resolver: Any) -> Any:
        from referencing.exceptions import Unresolvable

        try:
            target = resolver.lookup(address)
        except Unresolvable:
            self.unresolved.append(address)
            return {"description": f"As defined at {address}, which the server does not supply."}
        name = _name_in(address)
        is_only_use = self._uses[name] <= 1 and id(target.contents) not in self._labels
        label = f"{self._prefix}.{name}"
        if label in self._labels.values():
            label += f".{len(self._labels)}"
        label = self._labels.setdefault(id(target.contents), label)
        if label not in self._inside and len(self._inside) < DEEPEST:
            found = self._definition(label, target)
            if is_only_use or len(_json(found)) <= LARGEST_COPY:
                return found
        self._kept.append((label, target))
        return {"$ref": DEFS + label}

    def _definition(self, label: str, target: Any) -> Any:
        if label not in self._expanded:
            self._inside.append(label)
            name = label.removeprefix(self._prefix)
            self._expanded[label] = self._plain(target.contents, name, target.resolver)
            self._inside.pop()
        return self._expanded[label]


def plain_schema(schema: Schema, tool: str) -> Schema:
    """Simplify a tool's input schema. A reference that leads nowhere is put in words."""
    plain = {"type": "object", "properties": {}} | Inliner(schema, tool).whole()
    plain.pop("title", None)
    return plain


def types_only(schema: Schema) -> Schema:
    """Keep only a built-in tool's types, to save tokens. A call past a limit gets an error."""
    if "anyOf" in schema:
        options = [types_only(one) for one in schema["anyOf"] if one["type"] != "null"]
        return options[0] if len(options) == 1 else {"anyOf": options}
    kept = {key: value for key, value in schema.items() if key in _STRUCTURE}
    return map_children(kept, lambda child, _: types_only(child))


def corrected(arguments: dict[str, Any], schema: Schema) -> dict[str, Any]:
    """Correct the two mistakes that have only one meaning.

    They are JSON in a string where the schema allows no string, and null for an optional field
    that cannot be null.
    """
    definitions = schema.get("$defs", {})

    def correct(value: Any, options: list[Any]) -> Any:
        """Correct a value that should fit one of these schemas. With none, leave it alone."""
        if not options:
            return value
        if isinstance(value, str) and "string" not in (types := types_of(options)):
            with suppress(ValueError):
                value = found if type_of(found := from_json(value)) in types else value
        if isinstance(value, list):
            parts = list(branches({"anyOf": options}, definitions))
            return [correct(item, _for_item(parts, place)) for place, item in enumerate(value)]
        return correct_fields(value, options) if isinstance(value, dict) else value

    def correct_fields(value: dict[str, Any], options: list[Any]) -> dict[str, Any]:
        parts, fields = list(branches({"anyOf": options}, definitions)), {}
        others = [part[key] for part in parts if part.get(key := "additionalProperties")]
        others += [one for part in parts for one in part.get("patternProperties", {}).values()]
        for name, item in value.items():
            own = [part["properties"][name] for part in parts if name in part.get("properties", ())]
            is_optional = own and not all(_requires(one, name) for one in options)
            if item is None and is_optional and "null" not in types_of(own):
                continue
            fields[name] = correct(item, own or others)
        return fields

    def types_of(options: list[Any]) -> set[str]:
        return types_allowed({"anyOf": options}, definitions)

    return correct_fields(arguments, [schema])


def call_arguments(text: str) -> Any:
    """Parse a call's arguments. A server may send null for none, and a model may quote them."""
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
    return Redactor().value(value)


def _name_in(address: str) -> str:
    return re.sub(r"[^\w-]", "", re.split("[/#]", address)[-1], flags=re.ASCII) or "input"


def _modern(schema: Schema) -> Schema:
    """Replace the forms of earlier drafts that 2020-12 forbids, and so providers refuse."""
    if isinstance(schema.get("items"), list):
        schema["prefixItems"] = schema.pop("items")
        if "additionalItems" in schema:
            schema["items"] = schema.pop("additionalItems")
    for bound, flag in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
        if isinstance(schema.get(flag), bool) and schema.pop(flag) and bound in schema:
            schema[flag] = schema.pop(bound)
    if isinstance(schema.get("required"), bool):  # draft 3, which servers still write
        del schema["required"]
    return schema


def _merged(outer: Schema, inner: Any) -> Schema | None:
    """Return one schema that means both, if there is a simple one."""
    if not isinstance(inner, dict) or any(key.startswith("unevaluated") for key in inner):
        return None if outer else inner
    merged = inner | outer
    joined = set(_ANNOTATIONS)
    if "description" in outer and "description" in inner:
        texts = str(outer["description"]), str(inner["description"])
        merged["description"] = " ".join(dict.fromkeys(texts))
    if "required" in outer and "required" in inner:
        merged["required"] = list(dict.fromkeys((*inner["required"], *outer["required"])))
        joined.add("required")
    ours, theirs = outer.get("properties"), inner.get("properties")
    if ours is not None and theirs is not None and not ours.keys() & theirs.keys():
        merged["properties"] = theirs | ours
        joined.add("properties")
    for group in _GROUPS:
        used = group & outer.keys(), group & inner.keys()
        if all(used) and used[0] | used[1] != {"properties"}:
            return None
    if any(outer[key] != inner[key] for key in (outer.keys() & inner.keys()) - joined):
        return None
    return merged


def _letters(text: str) -> str:
    return "".join(filter(str.isalnum, text.lower()))


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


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
    """Keep an id such as 12e03456 as text, since as a float it would be infinity."""
    return number if math.isfinite(number := float(text)) else text


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text} is no finite number, and as text it needs quotes")
    return number
