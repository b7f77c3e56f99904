"""Export, correction and erasure."""

import gzip
import json
import shutil
from contextlib import suppress

import pytest
from internals import Bucket
from lab import HELD, ROOT, until
from scripted import Say, error

from agent import Agent, Memory, Pause, UsageError, tool
from agent.testing import ScriptedModel


@tool(approval=True)
def gated(text: str):
    pass


def use(lab, user, **options):
    """All that it stores holds the user's name."""
    Memory(user=user).add(f"I am {user}.")
    Memory(user=user).search(user)
    replies = [
        ("run_command", {"command": f"yes {user} | head -9999"}),
        ("mark_task_complete", {"result": user * 9999}),
    ]
    lab.run(
        f"Goal of {user}",
        id=f"a{len(user)}",
        user=user,
        model=ScriptedModel(replies),
        yes=True,
        **options,
    )
    with suppress(Pause):
        Agent(user=user, tools=[gated], model=ScriptedModel([("gated", {"text": user})])).chat(user)


def traces(user, *folders):
    def content(path):
        data = path.read_bytes() if path.is_file() else b""
        return gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data

    paths = [path for folder in folders for path in folder.rglob("*")]
    return [path for path in paths if user.encode() in bytes(path) + content(path)]


def test_an_export_has_everything_of_one_user_as_json(lab):
    use(lab, "zelda"), use(lab, "quentin")
    memory = Memory(user="zelda")
    for number in range(30):
        memory.add(f"Turn {number}.")
    memory.set_fact("city", "Paris"), memory.set_fact("City", "Oslo")
    held = memory.export()
    assert json.loads(json.dumps(held)) == held and "quentin" not in str(held)
    assert len(held["turns"]) == 32 and [fact["value"] for fact in held["facts"]] == ["Oslo"]
    assert [fact["value"] for fact in held["superseded"]] == ["Paris"]
    [agent], [turn] = held["agents"], held["unfinished_turns"]
    assert agent["state"]["goals"] == ["Goal of zelda"] and agent["events"] and turn["events"]
    assert "zelda" * 9999 in agent["outputs"].values()
    assert not Memory(user="nobody").export()["turns"] and not (lab.dir / "users/nobody").exists()


def test_a_correction_reaches_prompts_and_outranks_a_late_extraction(server):
    server.will(Say("Fine."), error(503, "down"))
    Agent(user="ann").chat("I live in Paris.")
    Memory(user="ann").set_fact("city", "Oslo")
    server.will(Say("Oslo."), Say('{"facts": [{"key": "city", "value": "Paris"}]}'))
    Agent(user="ann").chat("Where do I live?")
    assert "city: Oslo" in server.requests[2].system
    assert [fact.value for fact in Memory(user="ann").facts()] == ["Oslo"]
    with pytest.raises(UsageError, match="value"):
        Memory(user="ann").set_fact("age", 7)


def test_erasure_leaves_no_byte_here_or_in_any_mirror_that_it_had(lab):
    first, second = lab.scratch / "first", lab.scratch / "second"
    use(lab, "zelda", mirror=first), use(lab, "quentin", mirror=first)
    lab.run(resume="a5", mirror=second)
    lab.run("Of zelda", id="pruned", user="zelda", mirror=first, mock_delay=0)
    Agent(resume="pruned").delete()
    Agent(resume="a5").fork(id="damaged")
    for path in (
        lab.dir / "damaged.json",
        *lab.dir.glob("damaged_*"),
        *lab.dir.glob("damaged/journal/*"),
    ):
        path.write_bytes(path.read_bytes()[:600])
    shutil.copy(lab.dir / "a5.json", lab.dir / ".a5.json.0123abcd.tmp")
    places, memory = (lab.dir, first, second), Memory(user="zelda")
    others, before = traces("quentin", *places), traces("zelda", *places)
    listed = memory.forget(agents=True, dry_run=True)
    assert traces("zelda", *places) == before
    assert {"agent", "mirror", "unfinished turn", "user"} <= {one.source for one in listed}
    memory.forget(agents=True)
    assert traces("zelda", *places) == [] and traces("quentin", *places) == others
    assert sorted(path.name for path in first.iterdir()) == [".gitignore", "a7"]
    assert list(second.iterdir()) == []


def test_a_mirror_of_format_1_whose_agent_is_not_here(lab):
    shutil.copytree(
        ROOT / "tests/stored/format-1/cases/mirrored/mirror", mirror := lab.scratch / "m"
    )
    stored = json.loads(
        (ROOT / "tests/stored/format-1/cases/mirrored/checkpoints/a.json").read_text()
    )
    assert not Memory(user="other").forget(agents=True, mirror=mirror)
    assert Memory(user=stored["identity"]["user"]).forget(agents=True, mirror=mirror)
    assert not list(mirror.iterdir())


def test_nothing_is_erased_while_an_agent_runs_or_a_mirror_is_away(lab):
    use(lab, "zelda", mirror=(mirror := lab.scratch / "mirror"))
    lab.plan({"run": HELD})
    running, memory = lab.start("--plan", "plan.json", "--user", "zelda"), Memory(user="zelda")
    until(lab.ledger)
    with pytest.raises(Pause, match="being run"):
        memory.forget(agents=True)
    lab.release()
    running.finish()
    mirror.rename(lab.scratch / "unmounted")
    with pytest.raises(UsageError, match='mirror="off"'):
        memory.forget(agents=True)
    with pytest.raises(UsageError, match="no text"):
        memory.forget("zelda", agents=True)
    assert len(Agent.list()) == 2 and memory.search("zelda") and memory.export()["unfinished_turns"]
    memory.forget(agents=True, mirror="off")
    assert not traces("zelda", lab.dir)


def test_a_reply_that_arrives_after_an_erasure_is_not_saved(lab, server):
    server.will(lambda _: Memory(user="zelda").forget(agents=True) and Say("Hello, zelda."))
    Agent(user="zelda").chat("I am zelda.")
    assert not traces("zelda", lab.dir)


@pytest.mark.slow
def test_erasure_in_real_s3(lab, s3):
    use(lab, "zelda", mirror="s3://lab/agents"), use(lab, "quentin", mirror="s3://lab/agents")
    Memory(user="zelda").forget(agents=True)
    bucket = Bucket("s3://lab/agents", s3.variables)
    assert not bucket.keys("a5") and bucket.keys("a7")
