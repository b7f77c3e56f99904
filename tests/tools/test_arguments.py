"""A slip in a model's arguments is corrected where it has only one meaning."""

from typing import Annotated, Any, Literal

import pytest
from pydantic import BaseModel, BeforeValidator
from scripted import Say, call, done

from agent import Agent, tool


class Site(BaseModel):
    element: str
    charge: int = 0
    near: list["Site"] = []


def probe(
    values: list[int] = (),
    table: dict[str, float] | None = None,
    pair: tuple[int, list[int]] | None = None,
    site: Site | None = None,
    text: str = "none",
    either: str | list[int] = "",
    anything: Any = 5,
    limit: int | None = 10,
    unit: Literal["K", "C"] = "K",
    level: Literal[1, 2] = 1,
    words: Annotated[list[str], BeforeValidator(str.split)] = (),
):
    return repr({name: value for name, value in locals().items() if value != DEFAULTS[name]})


DEFAULTS = dict(zip(probe.__annotations__, probe.__defaults__, strict=True))


def results_of(lab, server, calls, *tools):
    server.will(*calls, done())
    assert lab.run_task(*tools, yes=True).exit_code == 0
    return server.requests[-1].results


def test_json_in_a_string_and_null(lab, server):
    deep = '{"element": "Pt", "near": [{"element": "O", "near": "[]", "charge": null}]}'
    cases = [
        ({"values": " [20, 1]\n"}, {"values": [20, 1]}),
        ({"table": '{"a": 1.5}', "level": "2"}, {"table": {"a": 1.5}, "level": 2}),
        ({"pair": [1, "[2]"]}, {"pair": (1, [2])}),
        ({"site": deep}, {"site": Site(element="Pt", near=[Site(element="O")])}),
        ({"values": None, "text": None, "unit": None, "words": None}, {}),
        ({"limit": None, "anything": None, "text": None}, {"anything": None, "limit": None}),
        ({"limit": "null"}, {"limit": None}),
        (
            {"values": "[1]", "text": "[1]", "either": "[1]", "anything": "[1]"},
            {"values": [1], "text": "[1]", "either": "[1]", "anything": "[1]"},
        ),
        ({"words": "[1, 2]"}, {"words": ["[1,", "2]"]}),
    ]
    calls = [call("probe", **given) for given, _ in cases]
    assert results_of(lab, server, calls, probe) == [repr(meant) for _, meant in cases]


def test_what_is_unclear_is_refused_by_name(lab, server):
    cases = [
        *(("values", text) for text in ("[1, 2", "20, 1", '{"a": 1}', "[" * 5000, '["x"]')),
        *(("table", text) for text in ('{"a": 1, "a": 2}', '{"a": 1e999}', '{"a": null}')),
        ("site", {"element": None}),
    ]
    results = results_of(lab, server, [call("probe", **dict([case])) for case in cases], probe)
    for (name, _), result in zip(cases, results, strict=True):
        assert result.startswith("Error") and name in result


def test_all_the_arguments_as_null_or_in_a_string_and_a_number_past_a_float(lab, server):
    cases = {"null": {}, r'"{\"limit\": 3}"': {"limit": 3}}
    cases['{"anything": 12e03456}'] = {"anything": "12e03456"}
    calls = [Say(calls=[("probe", text)]) for text in cases]
    assert results_of(lab, server, calls, probe) == [repr(meant) for meant in cases.values()]


def test_a_corrected_call_needs_approval_like_any_other(lab, server):
    @tool(approval=True)
    def total(values: list[int], start: int = 100):
        return sum(values, start)

    server.will(call("total", values="[20, 1]", start=None), done())
    assert lab.run_task(total).reason == "approval"
    Agent(resume="a").approve()
    assert lab.resume(tools=[total]).exit_code == 0 and server.requests[-1].last == "121"


@pytest.mark.parametrize("foreach", ['["Pt", "Pd"]', '\n[ "Pt",\n"Pd" ] ', "[new] metals.json"])
def test_foreach_as_a_string(lab, server, foreach):
    lab.write("[new] metals.json", '["Pt", "Pd"]')
    given = {"foreach": foreach, "after": '["t"]', "inputs": "[]", "allow_failure": None}
    added = call("add_task", description="d", run="echo {item} >> ledger", **given)
    [result] = results_of(lab, server, [added])
    assert result.startswith("Added") and lab.ledger() == ["Pt", "Pd"]


def test_a_foreach_that_would_fail_later_is_refused_at_once(lab, server):
    cases = [
        *((text, "not valid JSON") for text in ("['Pt', 'Pd']", '["Pt", "Pd"', "[Pt, Pd]")),
        *((text, "no file") for text in ("Pt, Pd", "Pt\nPd", ".", "Pt", "null", "*.csv")),
        ("", "needs `foreach`"),
        ("[12e03456]", "needs quotes"),
        ('{"Pt": 1}', "should be a list"),
        ("../items.json", "outside the workspace"),
        ('[{"name": "Pt"}, null]', "item 2, null: it is empty"),
        (["Pt"], "item 1, Pt: it has nothing for {item.name}"),
    ]
    calls = [call("add_task", description="d", run="echo {item.name}", foreach=c) for c, _ in cases]
    for (_, cause), result in zip(cases, results_of(lab, server, calls), strict=True):
        assert result.startswith("Error") and cause in result


def test_a_foreach_file_may_be_written_later_and_the_model_is_told(lab, server):
    added = call("add_task", description="d", run="echo {item} >> ledger", foreach="next.json")
    written = call("write_file", path="next.json", content='["Pt"]')
    assert "no file next.json yet" in results_of(lab, server, [added, written])[0]
    assert lab.ledger() == ["Pt"]


def test_the_model_is_told_of_a_foreach_file_that_holds_no_list(lab, server):
    lab.write("next.txt", "Pt\nPd\n")
    added = call("add_task", description="d", run="echo {item}", foreach="next.txt")
    written = call("write_file", path="next.txt", content='["Pt"]')
    assert "next.txt holds no list" in results_of(lab, server, [added, written])[0]


def test_an_empty_optional_argument_of_a_built_in_tool_counts_as_left_out(lab, server):
    lab.write("f", "text")
    server.will(
        call("read_file", path="f", start_line=0, end_line="", encoding="", page=0)
        + call("run_command", command="true", timeout=0, hosts="")
        + call("add_task", description="Next", run="", foreach="", after="", inputs="")
        + call("run_command", command=" ")
    )
    server.will(done(), done())
    assert lab.run_task(yes=True).exit_code == 0
    *worked, refused = server.requests[1].results
    assert worked == ["text", "exit code 0\n", "Added task-2."]
    assert refused.endswith("command: it is empty")
