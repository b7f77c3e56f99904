"""A call that fails before its run begins is notified, and once."""

import json
import os

import pytest
from scripted import done

from agent import Agent, UsageError

pytestmark = pytest.mark.slow


@pytest.fixture
def hook(lab, servers, monkeypatch):
    monkeypatch.delenv("XDG_STATE_HOME", raising=False)
    hook = servers()
    hook.pages["/made-up-token"] = {}
    hook.target = f"json://127.0.0.1:{hook.server_port}/made-up-token"
    return hook


def sent(hook):
    return ["{title}: {message}".format(**json.loads(posted)) for posted in hook.posted]


@pytest.mark.parametrize(
    ("flags", "dotenv", "said"),
    [
        ("--id a --plan gone.yaml", "", "gone.yaml"),
        ("--resume a --dir gone", "", "There is no folder"),
        ("--resume a", "STAYER_LEASE_SECONDS=soon", "Bad setting"),
        ("--resume a", "what is this", ".env, line 2"),
        ("--resume a --no-such-flag", "", "command line is not valid"),
    ],
)
@pytest.mark.parametrize("given", ["flag", "dotenv"])
def test_exit_2_is_notified_once(lab, hook, monkeypatch, flags, dotenv, said, given):
    monkeypatch.setenv("STAYER_TRUST", "1")
    lab.write(".env", f"STAYER_NOTIFY={hook.target if given == 'dotenv' else ''}\n{dotenv}\n")
    flags = [*flags.split(), *["--notify", hook.target] * (given == "flag")]
    assert [lab.cli(*flags).code for _ in "12"] == [2, 2]
    [text] = sent(hook)
    assert text.startswith("Stayer: a could not run: ") and said in text
    assert not lab.dir.exists()


def test_it_is_news_again_when_it_changes_recurs_or_lasts_a_day(lab, server, hook, monkeypatch):
    def refused(source):
        before = lab.stored()
        with pytest.raises(UsageError):
            lab.run_task(lab.write("more.py", source), notify=hook.target)
        assert lab.stored() == before
        return len(hook.posted)

    monkeypatch.setenv("LAB_TOKEN", "a-made-up-secret")
    assert [refused("1 / 0"), refused("1 / 0")] == [1, 1]
    assert refused("raise ValueError('a-made-up-secret')") == 2
    assert "ValueError" in sent(hook)[1] and "a-made-up-secret" not in sent(hook)[1]
    assert refused("1 / 0") == 3
    server.will(done())
    lab.run_task(notify=hook.target)
    assert [refused("1 / 0"), refused("1 / 0")] == [5, 5]
    [record] = lab.scratch.glob("**/notified/*")
    os.utime(record, (0, record.stat().st_mtime - 86_401))
    assert refused("1 / 0") == 6


def test_one_that_did_not_arrive_is_said_and_tried_again(lab, hook):
    del hook.pages["/made-up-token"]
    for count in (1, 2):
        assert "could not be sent" in lab.cli("--resume", "a", "--notify", hook.target).err
        assert len(hook.posted) == count


def test_a_pause_before_any_agent_is_opened_is_notified(lab, hook):
    lab.run("G", id="old", mock_delay=0, max_steps=1)
    lab.run("G", id="new", mock_delay=0)
    assert [lab.run(resume=True, notify=hook.target).exit_code for _ in "12"] == [3, 3]
    [text] = sent(hook)
    assert "paused (choice)" in text


def test_a_health_check_that_cannot_run_is_notified(hook):
    with pytest.raises(UsageError):
        Agent.health("gone", hook.target)
    assert sent(hook)[0].startswith("Stayer: --health could not run: There is no folder")


def test_so_is_one_on_the_command_line(lab, hook):
    assert lab.cli("--health", "--dir", "gone", "--notify", hook.target).code == 2
    assert "There is no folder" in sent(hook)[0]
