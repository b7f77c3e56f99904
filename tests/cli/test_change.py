"""Resuming tolerates another model, other tools, another folder, and a later release."""

import shutil

import pytest
from lab import ROOT
from scripted import call, done

from agent import Agent


def test_another_model_and_other_tools(lab, server):
    server.will(call("gated", text="never") + call("fresh"), done())
    assert lab.run_task().reason == "approval"
    lab.write("new.py", "from agent import tool\n@tool\ndef fresh(): return 'new here'")
    Agent(resume="a").approve()
    resumed = lab.cli("--resume", "--tools", "new.py", "--model", "other", "--without", "gated")
    assert resumed.code == 0 and lab.ledger() == []
    for change in ("Changed model: scripted -> other", "Tools added: fresh", "Tools removed: mark"):
        assert change in resumed.err
    assert server.requests[-1].body["model"] == "other"
    removed, added = server.requests[-1].results
    assert "there is no tool gated" in removed and added == "new here"


def test_another_provider_and_wire_format(lab, server, servers, monkeypatch):
    server.will(call("mark", text="1"))
    lab.run_task(api="responses", max_steps=1)
    other = servers()
    other.will(done())
    monkeypatch.setenv("FIRST_API_BASE", other.url)
    monkeypatch.setenv("FIRST_API_KEY", "made-up-key")
    assert lab.resume(provider="first", max_steps=2).status == "completed"
    assert "Changed provider: openai -> first" in lab.said()
    assert other.requests[0].path.endswith("/chat/completions")
    assert other.requests[0].results == ["marked 1"]


def test_the_workspace_is_pinned_and_can_be_moved(lab, server, monkeypatch):
    writes = [call("write_file", path=name, content="x") for name in ("1.txt", "2.txt", "3.txt")]
    server.will(*writes, call("mark", text="moved"), done())
    lab.run_task(max_steps=1)
    monkeypatch.chdir(lab.scratch)
    elsewhere = lab.cli("--resume", "--dir", lab.dir, "--max-steps", "2")
    assert elsewhere.code == 3 and f"Works in  {lab.root}" in elsewhere.err
    assert (lab.root / "2.txt").exists()

    moved = lab.root.rename(lab.root.with_name("moved"))
    flags = ["--resume", "--dir", moved / "checkpoints", "--max-steps", "9"]
    refused = lab.cli(*flags)
    assert refused.code == 2 and "--workspace" in refused.err and not lab.root.exists()
    assert lab.cli(*flags, "--workspace", moved).code == 0
    assert (moved / "3.txt").exists() and (moved / "ledger").read_text() == "moved\n"


formats = sorted((ROOT / "tests/stored").glob("format-*"))
each_format = pytest.mark.parametrize("stored", formats, ids=lambda path: path.name)


@each_format
@pytest.mark.parametrize("without", ["nothing", "*.json"])
def test_what_a_release_stored_opens_whole(lab, server, stored, without):
    shutil.copytree(stored, lab.root, dirs_exist_ok=True)
    assert [(one.id, one.faults) for one in Agent.health()] == [("a", ())]
    for path in lab.dir.glob(without):  # so that the whole journal is replayed
        path.unlink()
    Agent(resume="a").approve()
    server.will(done("finished"))
    outcome = lab.resume(workspace=".")
    assert [task["result"] for task in outcome.tasks] == ["42", "finished"]
    assert outcome.findings == {"yield": {"Pt": 0.91}}
    assert server.requests[0].results == ["Stored yield.", "exit code 0\napproved\n"]
    for known in ("Be brief", "Use SI units", "queue: prod", "My queue is prod."):
        assert known in server.requests[0].text


@each_format
@pytest.mark.parametrize("source", ["checkpoint", "journal", "mirror"])
def test_a_campaign_that_a_release_stored_opens_whole(lab, stored, source):
    shutil.copytree(stored / "campaign", lab.root, dirs_exist_ok=True)
    for path in lab.dir.glob("*.json") if source == "journal" else ():
        path.unlink()
    if source == "mirror":
        shutil.rmtree(lab.dir)
    outcome = lab.resume(workspace=".", mirror="mirror")
    assert [(task["id"], task["result"], task["stale"]) for task in outcome.tasks[1:3]] == [
        ("scale:Pt", "Pt 2", None),
        ("scale:Pd", "Pd 1", "factor has changed"),
    ]
    assert "Completed: Pt 1" in [one["content"] for one in Agent(resume="a").transcript("scale:Pt")]
    Agent(resume="a").approve()
    assert lab.resume().reason == "unverified" and lab.ledger() == ["published"]
    assert lab.resume(accept_changes=True).exit_code == 0 and lab.ledger() == ["published"]


def test_a_model_named_for_the_mock_is_not_passed_over_in_silence(lab):
    lab.run("Survey", model="gpt-6-luna", mock_delay=0, max_steps=1)
    assert "--model has no effect on the mock" in lab.said()
