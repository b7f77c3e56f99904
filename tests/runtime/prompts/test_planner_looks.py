"""Before it plans, a model may read the workspace."""

import pytest
from scripted import Say, call, done, error, plan


@pytest.fixture(autouse=True)
def notes(lab):
    lab.write("notes.txt", "The samples are Pt and Pd.")


READ = call("read_file", path="notes.txt")


def test_it_reads_and_then_plans(lab, server, api):
    server.will(READ + call("search_files", text="Pd"), plan("Measure Pt"), done())
    assert lab.run("Measure", review=0, api=api).exit_code == 0
    first, second, step = server.requests
    assert set(first.tools) == {"read_file", "search_files", "list_files"}
    assert all("Pt and Pd" in result for result in second.results) and not step.results


def test_it_cannot_change_anything_or_leave_the_workspace(lab, server):
    (lab.root.parent / "outside").write_text("private")
    calls = call("write_file", path="new", content="x") + call("run_command", command="touch new")
    server.will(calls + call("read_file", path="../outside") + call("read_file"), plan("A"), done())
    assert lab.run("Measure", review=0, yes=True).exit_code == 0
    assert [result[:6] for result in server.requests[1].results] == ["Error:"] * 4
    assert not (lab.root / "new").exists()


def test_its_looks_are_bounded(lab, server):
    server.will(*[READ] * 8, plan("A"), done())
    assert lab.run("Measure", review=0).exit_code == 0
    last = server.requests[8]
    assert "tools" not in last.body and "response_format" in last.body and "Pt and Pd" in last.last


def test_what_it_reads_fits_the_window(lab, server):
    lab.write("notes.txt", "words " * 5000)
    server.window = 20_000
    server.will(sum([READ] * 30, Say()), plan("A"), done())
    assert lab.run("Measure", review=0, context_tokens=20_000).exit_code == 0
    assert len(server.requests) == 3 and "no room" in server.requests[1].last


def test_after_prose_it_is_held_to_the_schema(lab, server):
    server.will(READ, Say("I would measure them."), plan("A"), done())
    assert lab.run("Measure", review=0).exit_code == 0
    assert "response_format" in server.requests[2].body and "Pt and Pd" in server.requests[2].text


def test_a_resume_goes_on_from_what_it_has_read(lab, server):
    server.will(READ, plan("A"), done())
    assert lab.run("Measure", review=0, id="a", max_steps=1).exit_code == 3
    lab.write("notes.txt", "Changed")
    assert lab.resume(max_steps=9).exit_code == 0 and "Pt and Pd" in server.requests[1].last


def test_a_server_without_tools_still_gives_a_plan(lab, server):
    server.refuses = lambda seen: "tools" in seen.body and error(400, "tools are not supported")
    server.will(plan("A"), Say('{"name": "mark_task_complete", "arguments": {"result": "ok"}}'))
    assert lab.run("Measure", review=0).result == "ok"


def test_it_has_only_the_tools_that_the_agent_has(lab, server):
    server.will(READ, plan("A"), done())
    lab.run("Measure", review=0, without=["read_file"])
    assert "read_file" not in server.requests[0].tools and "Pt" not in server.requests[1].last
