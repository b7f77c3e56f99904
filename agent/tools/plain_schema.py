"""A schema with the same meaning, in few tokens and with as few references as can be.

Ollama drops a $ref, so a definition is written out where it is used. It stays in `$defs` only if
it is recursive, or if copies of it would make the schema much larger.
"""

import json
import re
from collections import Counter
from typing import Any

from agent.state.json_schema import DEFS, Schema, map_children, referred

LARGEST_COPY = 2000  # characters
DEEPEST = 12  # definitions written out inside one another
# Each of these changes the meaning of the others in its group.
_GROUPS = (
    {"properties", "patternProperties", "additionalProperties", "unevaluatedProperties"},
    {"items", "prefixItems", "unevaluatedItems"},
    {"contains", "minContains", "maxContains"},
    {"if", "then", "else"},
)
_STRUCTURE = {"type", "items", "properties", "required"}
_ANNOTATIONS = {"title", "description", "default", "examples"}


def plain_schema(schema: Schema, tool: str) -> Schema:
    """Its references must all point into its `$defs`."""
    return _Inliner(schema, tool).whole()


def types_only(schema: Schema) -> Schema:
    """Keep only a built-in tool's types, to save tokens. A call past a limit gets an error."""
    if "anyOf" in schema:
        options = [types_only(one) for one in schema["anyOf"] if one["type"] != "null"]
        return options[0] if len(options) == 1 else {"anyOf": options}
    kept = {key: value for key, value in schema.items() if key in _STRUCTURE}
    return map_children(kept, lambda child, _: types_only(child))


class _Inliner:
    def __init__(self, schema: Schema, tool: str) -> None:
        self._root, self._tool = dict(schema), tool
        self._given = self._root.pop("$defs", {})
        self._uses = Counter(re.findall(r'"\$ref": "#/\$defs/([^"]*)"', _json(schema)))
        self._expanded: dict[str, Any] = {}
        self._inside: list[str] = []
        self._kept: list[str] = []

    def whole(self) -> Schema:
        self._uses[referred(self._root)] = 1  # the top level is always written out
        plain: Schema = {"type": "object", "properties": {}} | self._plain(self._root, "")
        plain.pop("title", None)
        kept = {}
        for name in self._kept:  # it grows meanwhile
            kept[self._label(name)] = self._definition(name)
        return plain | ({"$defs": kept} if kept else {})

    def _plain(self, node: Any, name: str) -> Any:
        if not isinstance(node, dict):
            return node
        plain = map_children(node, self._plain)
        if "title" in plain and _letters(str(plain["title"])) == _letters(name):
            del plain["title"]
        plain.pop("discriminator", None)  # it names definitions; each branch has its own tag
        parts = plain.pop("allOf", [])
        if target := referred(plain):
            del plain["$ref"]
            parts.insert(0, self._in_place_of(target))
        for part in parts:
            plain = _merged(plain, part) or plain | {"allOf": [*plain.get("allOf", ()), part]}
        return plain

    def _in_place_of(self, name: str) -> Any:
        if name not in self._inside and len(self._inside) < DEEPEST:
            found = self._definition(name)
            if self._uses[name] == 1 or len(_json(found)) <= LARGEST_COPY:
                return found
        if name not in self._kept:
            self._kept.append(name)
        return {"$ref": DEFS + self._label(name)}

    def _definition(self, name: str) -> Any:
        if name not in self._expanded:
            self._inside.append(name)
            self._expanded[name] = self._plain(self._given.get(name, {}), name)
            self._inside.pop()
        return self._expanded[name]

    def _label(self, name: str) -> str:
        """The definitions of all tools share one grammar."""
        return f"{self._tool}.{name}"


def _merged(outer: Schema, inner: Any) -> Schema | None:
    """One schema that means both, if there is a simple one."""
    if not isinstance(inner, dict) or any(key.startswith("unevaluated") for key in inner):
        return None if outer else inner
    merged = inner | outer
    joined = set(_ANNOTATIONS)
    if "description" in outer and "description" in inner:
        merged["description"] = " ".join(
            dict.fromkeys(str(s["description"]) for s in (outer, inner))
        )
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
