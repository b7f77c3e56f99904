"""Set up mcp_catalogue.py, and input schemas to serve, each with arguments that fit and do not."""

import json
import sys
from pathlib import Path

SERVER = [sys.executable, str(Path(__file__).with_name("mcp_catalogue.py"))]
ANY, TEXT, WHOLE = {"type": "object"}, {"type": "string"}, {"type": "integer"}


def configure(lab, tools, *args, **entry):
    """`tools` has each name with its input schema."""
    lab.write("catalogue.json", json.dumps(tools))
    where = {} if "url" in entry else {"command": SERVER[0], "args": [SERVER[1], *args]}
    servers = {"lab": {"autoApprove": True, **where, **entry}}
    return lab.write("mcp.json", json.dumps({"mcpServers": servers}))


def fields(more=(), /, **properties):
    return {"type": "object", "properties": properties, **dict(more)}


def ref(address):
    return {"$ref": address}


def tree(leaf):
    node = fields(leaf=leaf, parts={"type": "array", "items": ref("#/$defs/Node")})
    return fields({"$defs": {"Node": node}}, a=ref("#/$defs/Node"))


def doubling(levels):
    steps = {
        f"L{n}": fields(a=ref(f"#/$defs/L{n + 1}"), b=ref(f"#/$defs/L{n + 1}"))
        for n in range(levels)
    }
    return fields({"$defs": steps | {f"L{levels}": WHOLE}}, a=ref("#/$defs/L0"))


def nested(levels, value):
    return {"a": nested(levels - 1, value)} if levels else value


DRAFT_7 = {"$schema": "http://json-schema.org/draft-07/schema#"}
SHAPES = [
    fields({"required": ["kind", "radius"]}, kind={"const": "disc"}, radius=WHOLE),
    fields({"required": ["kind", "side"]}, kind={"const": "square"}, side=WHOLE),
]
# The schema, arguments that fit it, and then arguments that do not.
EXACT = {
    "pointer": (fields(a=WHOLE, b=ref("#/properties/a")), {"b": 1}, {"b": "x"}),
    "escaped": (
        fields(
            {"$defs": {"x/y z": WHOLE, "xyz": TEXT}},
            a=ref("#/$defs/x~1y%20z"),
            b=ref("#/$defs/xyz"),
        ),
        {"a": 1, "b": "x"},
        {"a": "x"},
        {"b": 1},
    ),
    "anchor": (
        fields({"$defs": {"n": WHOLE | {"$anchor": "count"}}}, a=ref("#count")),
        {"a": 1},
        {"a": "x"},
    ),
    "by_id": (
        fields({"$defs": {"n": WHOLE | {"$id": "urn:lab:n"}}}, a=ref("urn:lab:n")),
        {"a": 1},
        {"a": "x"},
    ),
    "inner_defs": (
        fields(a=fields({"$defs": {"n": WHOLE}}, b=ref("#/properties/a/$defs/n"))),
        {"a": {"b": 1}},
        {"a": {"b": "x"}},
    ),
    "tree": (
        tree(WHOLE),
        {"a": {"parts": [{"parts": [{"leaf": 1}]}]}},
        {"a": {"parts": [{"parts": [{"leaf": "x"}]}]}},
    ),
    "other_tree": (tree(TEXT), {"a": {"parts": [{"leaf": "x"}]}}, {"a": {"parts": [{"leaf": 1}]}}),
    "itself": (fields(n=WHOLE, a=ref("#")), nested(4, {"n": 1}), nested(4, {"n": "x"})),
    "top_ref": (
        ANY | ref("#/$defs/n") | {"$defs": {"n": fields(n=WHOLE, a=ref("#/$defs/n"))}},
        nested(3, {"n": 1}),
        {"n": "x"},
        nested(3, {"n": "x"}),
    ),
    "doubling": (doubling(30), nested(31, 1), nested(31, "x")),
    "beside_ref": (
        fields(
            {"$defs": {"n": fields(b=WHOLE, c={"minimum": 5})}},
            a=ref("#/$defs/n") | fields(c={"maximum": 7}, d=TEXT),
        ),
        {"a": {"b": 1, "c": 6, "d": "x"}},
        *({"a": wrong} for wrong in ({"b": "x"}, {"c": 4}, {"c": 8}, {"d": 1})),
    ),
    "keywords_as_data": (
        fields(
            title=TEXT,
            properties=fields(title=WHOLE),
            a={"enum": [{"title": "Dr"}]},
            b={"const": {"format": 1, "title": 2}},
        ),
        {"title": "x", "a": {"title": "Dr"}, "b": {"format": 1, "title": 2}},
        *({"title": 1}, {"properties": {"title": "x"}}, {"a": {}}, {"b": {"format": 1}}),
    ),
    "booleans": (
        fields(a=True, b=False, c={"description": "Anything"}),
        {"a": 1, "c": 1},
        {"b": {}},
    ),
    "all_of": (
        fields({"allOf": [fields({"required": ["a"]}, a=WHOLE), fields(b=TEXT)]}),
        {"a": 1},
        *({}, {"a": 1, "b": 1}),
    ),
    "shapes": (
        fields(a={"oneOf": SHAPES}),
        {"a": {"kind": "disc", "radius": 1}},
        {"a": {"kind": "disc", "side": 1}},
    ),
    "one_of_two": (
        fields(a=fields({"oneOf": [{"required": ["b"]}, {"required": ["c"]}]}, b=WHOLE, c=WHOLE)),
        {"a": {"b": 1}},
        *({"a": {}}, {"a": {"b": 1, "c": 1}}),
    ),
    "conditional": (
        fields(
            {"if": fields(a={"const": 1}), "then": fields({"required": ["b"]}, b=TEXT)}, a=WHOLE
        ),
        {"a": 2, "b": 1},
        *({"a": 1}, {"a": 1, "b": 1}),
    ),
    "old_tuple": (
        fields(DRAFT_7, a={"type": "array", "items": [TEXT, WHOLE], "additionalItems": False}),
        {"a": ["x", 1]},
        *({"a": [1, "x"]}, {"a": ["x", 1, None]}),
    ),
    "any_list": (fields(a={"type": ["array", "null"]}), {"a": [1, "x"]}, {"a": 1}),
    "by_pattern": (
        fields({"patternProperties": {"^n": WHOLE}, "additionalProperties": False}),
        {"n1": 1},
        *({"n1": "x"}, {"m": 1}),
    ),
    "bounds": (fields(a={"allOf": [WHOLE | {"minimum": 1}, {"minimum": 3}]}), {"a": 3}, {"a": 2}),
    "either_text": (
        fields(a=TEXT | {"anyOf": [{"const": "x"}, {"not": {"const": "y"}}]}),
        {"a": "z"},
        {"a": "y"},
    ),
}
# The schema, and words that the model must get.
IN_WORDS = {
    "top_one_of": (ANY | {"oneOf": SHAPES}, "oneOf", "disc", "radius", "square", "side"),
    "titled": (
        fields(a={"title": "Mass in kg", "oneOf": [{"const": 1, "title": "Light"}]}),
        "Mass in kg",
        "Light",
    ),
    "not_empty": (fields(a=TEXT | {"minLength": 1, "default": "abc"}), "minLength: 1", "abc"),
    "elsewhere": (fields(a=ref("urn:lab:absent")), "urn:lab:absent"),
    "draft_4": (
        fields(a=WHOLE | {"minimum": 17, "exclusiveMinimum": True}),
        "exclusiveMinimum",
        "17",
    ),
}
SCHEMAS = {name: case[0] for name, case in (EXACT | IN_WORDS).items()}
