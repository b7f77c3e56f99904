"""A schema in one dialect, 2020-12, with every reference pointing into its `$defs`.

A $ref may be any JSON pointer, an anchor or an $id. Nothing is fetched.
"""

import re
from typing import Any

from referencing import Registry
from referencing.exceptions import Unresolvable
from referencing.jsonschema import DRAFT202012, specification_with

from agent.state.json_schema import DEFS, Schema, map_children

_REFERENCES = ("$ref", "$dynamicRef", "$recursiveRef")
_ONLY_FOR_REFERENCES = (
    *("$schema", "$id", "$defs", "definitions"),
    *("$anchor", "$dynamicAnchor", "$recursiveAnchor"),
)


def self_contained(schema: Schema, *, strict: bool = False) -> Schema:
    """If `strict`, a reference that leads nowhere raises Unresolvable."""
    dialect = specification_with(schema.get("$schema", ""), default=DRAFT202012)
    names: dict[int, str] = {}
    targets: dict[str, Any] = {}
    waiting: list[str] = []

    def rewritten(node: Any, resolver: Any) -> Any:
        if not isinstance(node, dict):
            return node

        def child(one: Any, _: str) -> Any:
            if not isinstance(one, dict):
                return one
            return rewritten(one, resolver.in_subresource(dialect.create_resource(one)))

        kept = {key: value for key, value in node.items() if key not in _ONLY_FOR_REFERENCES}
        new = _modern(map_children(kept, child))
        for address in [new.pop(key) for key in _REFERENCES if key in new]:
            new["allOf"] = [reference(address, resolver), *new.get("allOf", ())]
        return new

    def reference(address: str, resolver: Any) -> Schema:
        try:
            target = resolver.lookup(address)
        except Unresolvable:
            if strict:
                raise Unresolvable(address) from None
            return {"description": f"As defined at {address}, which the server does not supply."}
        if id(target.contents) not in names:
            name = re.sub(r"[^\w-]", "", re.split("[/#]", address)[-1], flags=re.ASCII) or "input"
            name += f".{len(names)}" if name in targets else ""
            names[id(target.contents)], targets[name] = name, target
            waiting.append(name)
        return {"$ref": DEFS + names[id(target.contents)]}

    root = rewritten(schema, Registry().resolver_with_root(dialect.create_resource(schema)))
    definitions = {
        name: rewritten(targets[name].contents, targets[name].resolver)
        for name in waiting  # it grows meanwhile
    }
    return dict(root, **{"$defs": definitions})


def _modern(schema: Schema) -> Schema:
    """The forms of earlier drafts that 2020-12 forbids, and so providers refuse."""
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
