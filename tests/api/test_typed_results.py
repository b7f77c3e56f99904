"""`system`, `builtins`, `deps`, `output_type` and --output-schema."""

import json
from dataclasses import dataclass
from datetime import date
from uuid import UUID, uuid4

import pytest
from pydantic import BaseModel, Field, field_validator
from scripted import call, done

from agent import Agent, ToolContext, UsageError, tool
from agent.testing import ScriptedModel


class Grade(BaseModel):
    purity: float = Field(le=1)
    on: date = date(2027, 1, 1)
    parts: list["Grade"] = []

    @field_validator("purity")
    @classmethod
    def is_not_thirteen(cls, value):
        return {0.13: None}.get(value, value) + 0


@dataclass
class Pair:
    name: str


GOOD, SCHEMA = {"purity": 0.9, "on": "2027-03-04"}, {"type": "array", "items": {"type": "integer"}}
GRADE = Grade(purity=0.9, on=date(2027, 3, 4))


def complete(result):
    return "mark_task_complete", {"result": result}


def offered(request):
    return {one["function"]["name"]: one["function"] for one in request["tools"]}


def is_typed(request):
    return "purity" in str(offered(request)["mark_task_complete"])


@tool(repeatable=True)
async def lookup(sample: str, context: ToolContext[dict]) -> float:
    return context.deps[sample]


def test_the_model_gets_the_system_text_the_named_tools_and_no_file_names(lab):
    lab.write("private.txt", "")
    lab.write("more.md", "Be exact.")
    model = ScriptedModel([("lookup", {"sample": "b7"}), ("list_files", {}), complete("ok")])
    options = {"system": "Be brief.", "instructions": "more.md", "deps": {"b7": 0.97}}
    assert lab.run("G", model=model, tools=[lookup], builtins=[], **options).exit_code == 0
    last = model.requests[-1]
    assert list(offered(last)) == ["lookup", "mark_task_complete", "mark_task_failed"]
    assert "Be brief.\n\nBe exact." in last["messages"][0]["content"]
    found, refused = (one["content"] for one in last["messages"] if one["role"] == "tool")
    assert found == "0.97" and "no tool list_files" in refused and "private" not in str(last)


def test_with_no_builtins_there_is_no_review_or_repair_that_could_do_nothing(lab):
    two = '{"tasks": ["One", "Two"]}'
    assert (
        lab.run("G", model=ScriptedModel([two, *[complete("ok")] * 2]), builtins=[]).exit_code == 0
    )
    failing = ScriptedModel([("mark_task_failed", {"reason": "no"})])
    assert lab.run("G", model=failing, builtins=[]).exit_code == 1
    with pytest.raises(UsageError, match="review"):
        lab.run("G", model=failing, builtins=[], review=1)


def test_system_and_builtins_are_remembered_and_deps_is_asked_for(lab):
    model = ScriptedModel([("lookup", {"sample": "b7"})] * 2 + [complete("ok")])
    given = {"model": model, "tools": [lookup]}
    lab.run(
        "G", id="a", **given, system="Be brief.", builtins=["wait"], deps={"b7": 1}, max_steps=2
    )
    with pytest.raises(UsageError, match="deps"):
        lab.resume(**given, max_steps=9)
    assert lab.resume(**given, max_steps=9, deps={"b7": 2}).exit_code == 0
    last = model.requests[-1]
    assert last["messages"][-1]["content"] == "2" and "Be brief." in str(last)
    assert len(offered(last)) == 4


def test_a_wrong_result_goes_back_and_the_right_one_survives_a_restart(lab):
    wrong = ["Very pure", {"purity": 2}, {"purity": 0.13}]
    model = ScriptedModel(map(complete, [*wrong, json.dumps(GOOD)]))
    assert lab.run("G", id="a", model=model, output_type=Grade).output == GRADE
    errors = [request["messages"][-1]["content"] for request in model.requests[1:]]
    assert "wrong shape" in errors[0] and "purity: Input should be less" in errors[1]
    assert "TypeError" in errors[2]
    before = lab.stored()
    assert lab.resume(output_type=Grade).output == GRADE
    assert lab.cli("--resume", "a", "--json").json["output"] == GOOD | {"parts": []}
    assert (
        lab.cli("--show", "a", "--json").json["output"]["on"] == GOOD["on"]
        and lab.stored() == before
    )
    with pytest.raises(UsageError, match="output_type"):
        lab.resume(output_type=Pair)


@pytest.mark.parametrize(
    ("kind", "given", "output"),
    [
        (int, 0, 0),
        (str, "12", "12"),
        (bool, False, False),
        (list[Pair], [{"name": "a"}], [Pair("a")]),
        (Grade | None, None, None),
        (list[str], ["é" * 100] * 1000, ["é" * 100] * 1000),
    ],
    ids=range(6),
)
def test_any_type_and_a_long_result(lab, kind, given, output):
    outcome = lab.run("G", id="a", model=ScriptedModel([complete(given)]), output_type=kind)
    assert (outcome.exit_code, outcome.output) == (0, output)
    assert lab.resume(output_type=kind).output == output


def test_a_default_from_a_factory_is_kept(lab):
    class Ticket(BaseModel):
        id: UUID = Field(default_factory=uuid4)

    first = lab.run("G", id="a", model=ScriptedModel([complete({})]), output_type=Ticket)
    assert lab.resume(output_type=Ticket).output == first.output


def test_results_that_are_each_wrong_in_a_new_way_pause_the_run(lab):
    model = ScriptedModel([*(complete(f"no {n}") for n in range(9)), complete(1)])
    assert lab.run("G", id="a", model=model, output_type=int).reason == "stuck"
    assert len(model.requests) == 8 and lab.resume(model=model).output == 1


def test_only_the_last_task_and_the_review_are_typed(lab):
    review = [("list_files", {}), complete(GOOD)]
    model = ScriptedModel(
        ['{"tasks": ["One", "Two"]}', complete("1"), complete({"purity": 0}), *review]
    )
    assert lab.run("G", model=model, output_type=Grade, review=1).output == GRADE
    assert list(map(is_typed, model.requests[1:])) == [False, True, True, True]


def test_after_a_last_command_a_task_is_added_and_again_after_a_redo(lab):
    lab.plan({"id": "c", "run": "echo purity 0.9"})
    model = ScriptedModel([complete(GOOD), complete({"purity": 0.5})])
    options = {"model": model, "output_type": Grade}
    assert lab.run(id="a", plan="plan.json", check="true", **options).output == GRADE
    assert "purity 0.9" in str(model.requests) and "write_file" not in offered(model.requests[0])
    Agent(resume="a").redo("c")
    assert Agent(resume="a").show()["output"] is None
    assert lab.resume(**options).output.purity == 0.5


def test_a_further_goal_has_no_result_until_it_gives_one(lab):
    lab.run("G", id="a", model=ScriptedModel([complete([1])]), output_schema=SCHEMA)
    Agent(resume="a").tell("More")
    assert lab.resume(model=ScriptedModel([])).output is None
    assert lab.resume(model=ScriptedModel([complete(["x"]), complete([2])])).output == [2]


def test_skipping_the_task_for_the_result_is_named(lab):
    lab.plan({"run": "true"})
    lab.run(id="a", plan="plan.json", model=ScriptedModel([]), output_type=Grade)
    Agent(resume="a").skip("output-1")
    outcome = lab.resume(model=ScriptedModel([]))
    assert outcome.output is None and "no typed result" in outcome.warnings[0]


@pytest.mark.parametrize("style", ["native", "schema"])
def test_a_schema_file_as_an_editor_saves_it(lab, server, style):
    schema = {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "definitions": {"code": {"type": "string", "pattern": r"^\d+$"}},
        "properties": {"code": {"$ref": "#/definitions/code"}, "n": {"minimum": 1.5}},
        "required": ["code"],
    }
    lab.write("s.json", json.dumps(schema, indent=2).replace("\n", "\r\n").encode("utf-8-sig"))
    server.will(call("mark", text="A"), done({"code": "x", "n": 1}), done({"code": "7"}))
    lab.cli(*lab.one_task(), "--output-schema", "s.json", "--max-steps", "1", "--tool-calls", style)
    (lab.root / "s.json").unlink()
    assert lab.cli("--resume", "a", "--max-steps", "5", "--json").json["output"] == {"code": "7"}
    assert "$.code" in server.requests[-1].last and "$.n" in server.requests[-1].last


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"type": "text"}', r"\$.type"),
        ('{"type": "string",}', "line 1.*comma"),
        ("[]", "no object"),
        ('{"$ref": "other.json"}', "other.json is not defined"),
        ('{"pattern": "("}', "regex"),
        ('{"$schema": 7}', r"\$schema"),
        ('{"maximum": NaN}', "JSON"),
    ],
)
def test_a_bad_schema_is_named(lab, text, cause):
    with pytest.raises(UsageError, match=cause):
        lab.run("G", model=ScriptedModel([]), output_schema=lab.write("s.json", text))
    assert not lab.stored()


@pytest.mark.parametrize(
    "options", [{"output_type": Grade}, {"output_type": Agent}, {"output_type": SCHEMA}]
)
def test_the_mock_or_a_type_without_a_schema_is_refused(lab, options):
    with pytest.raises(UsageError, match="output_type"):
        lab.run("G", **options)
