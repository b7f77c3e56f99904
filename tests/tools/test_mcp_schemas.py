"""Any valid input schema reaches the model with its meaning."""

import json

import pytest
from catalogue import ANY, EXACT, IN_WORDS, SCHEMAS, configure
from internals import external, portable_tools
from jsonschema import Draft202012Validator
from jsonschema.validators import validator_for
from scripted import Say, done

pytestmark = pytest.mark.slow


def check_meaning(name, is_valid):
    schema, good, *bad = EXACT[name]
    expected = [True] + [False] * len(bad)
    assert list(map(validator_for(schema)(schema).is_valid, (good, *bad))) == expected, name
    assert list(map(is_valid, (good, *bad))) == expected, name


def test_with_native_calls(lab, server, api):
    server.will(done())
    assert lab.run_task(mcp=configure(lab, SCHEMAS), api=api, context_tokens=100_000).exit_code == 0
    sent = {name: server.requests[0].tools[f"lab__{name}"] for name in SCHEMAS}
    for name, tool in sent.items():
        Draft202012Validator.check_schema(schema := tool["parameters"])
        assert not {"oneOf", "anyOf", "allOf", "not", "$ref"} & schema.keys(), name
        assert "external" not in tool and len(json.dumps(schema)) < 30_000
        if name in EXACT:
            check_meaning(name, Draft202012Validator(schema).is_valid)
        else:
            assert all(word in json.dumps(schema) for word in IN_WORDS[name][1:]), name
    assert list(sent["top_one_of"]["parameters"]["properties"]) == ["kind", "radius", "side"]
    assert sent["any_list"]["parameters"]["properties"]["a"]["items"] == {}
    assert "$ref" not in json.dumps(sent["pointer"])


def test_with_calls_by_schema(lab, server):
    server.will(Say('{"call": {"name": "mark_task_complete", "arguments": {"result": "r"}}}'))
    mcp = configure(lab, SCHEMAS)
    assert lab.run_task(mcp=mcp, tool_calls="schema", context_tokens=100_000).exit_code == 0
    [seen] = server.requests
    reply = Draft202012Validator(seen.body["response_format"]["json_schema"]["schema"])
    for name in EXACT.keys() - {"bounds"}:  # which only the prompt has
        call = {"name": f"lab__{name}"}
        check_meaning(name, lambda a, call=call: reply.is_valid({"call": call | {"arguments": a}}))
    assert "Mass in kg" in seen.system and '"minimum":3' in seen.system


def test_a_tool_with_a_broken_schema_is_named_and_the_others_are_offered(lab, server):
    server.will(done())
    mcp = configure(lab, {"broken": ANY | {"properties": {"a": {"allOf": 5}}}, "sound": ANY})
    assert lab.run_task(mcp=mcp).exit_code == 0
    assert [name for name in server.requests[0].tools if "__" in name] == ["lab__sound"]
    assert "lab__broken is left out" in lab.said()


def test_what_ollama_would_drop_is_put_in_words():
    parameters = {
        "type": "object",
        "properties": {"a": {"oneOf": [{"const": "disc"}, {"type": "integer", "minimum": 3}]}},
        "dependentRequired": {"a": ["b"]},
    }
    tool = external({"name": "t", "description": "Cut.", "parameters": parameters})
    [sent] = portable_tools([tool], "ollama")
    assert sent["description"] == 'Cut. (dependentRequired: {"a": ["b"]})'
    options = sent["parameters"]["properties"]["a"]["anyOf"]
    assert [one["description"] for one in options] == ["(const: disc)", "(minimum: 3)"]


def test_a_constraint_that_is_put_in_words_forbids_no_valid_value(lab, server):
    a, b = ({"type": "string", "pattern": f"^{letter}"} for letter in "ab")
    rules = {"n": {"not": b}, "o": {"oneOf": [a, b]}, "i": {"if": b, "then": {"const": "bb"}}}
    server.will(done())
    lab.run_task(mcp=configure(lab, {"t": {"type": "object", "properties": rules}}))
    sent = server.requests[0].tools["lab__t"]["parameters"]
    assert Draft202012Validator(sent).is_valid(dict.fromkeys(rules, "a"))
    assert all("^b" in json.dumps(one) for one in sent["properties"].values())
