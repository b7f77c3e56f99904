"""A task's `inputs` cover the folders that links lead to."""

import hashlib
import json

import pytest

from agent import Agent


@pytest.fixture
def linked(lab):
    """A file that is also raw/data/values.txt, in folders whose links go round in loops."""
    lab.write("raw/notes.txt", "notes")
    file = lab.write("elsewhere/values.txt", "1")
    links = {"raw/data": "../elsewhere", "elsewhere/a": "../raw", "elsewhere/b": "../raw"}
    for link, target in (links | {"raw/up": ".."}).items():
        (lab.root / link).symlink_to(target)
    return file


def stale():
    return [task["id"] for task in Agent(resume="a").preview().stale]


@pytest.mark.parametrize("pattern", ["raw", "r*", "raw/**", "raw/**/*.txt", "**/data/*"])
def test_a_change_behind_a_link_makes_the_task_stale(lab, linked, pattern):
    lab.run(id="a", plan=lab.plan({"id": "fit", "run": "true", "inputs": [pattern]}))
    assert stale() == []
    linked.write_text("2")
    assert stale() == ["fit"]


def test_a_digest_from_before_links_were_followed_still_holds(lab, linked):
    lab.run(id="a", plan=lab.plan({"id": "fit", "run": "true", "inputs": ["raw"]}))
    old = hashlib.sha256(b"raw/notes.txt\0" + hashlib.sha256(b"notes").digest()).hexdigest()[:16]
    state = lab.state()
    state["tasks"][0]["read"] = [old]
    lab.write("checkpoints/a.json", json.dumps(state))
    assert stale() == []
    lab.write("raw/notes.txt", "other")
    assert stale() == ["fit"]


@pytest.mark.parametrize("pattern", [".", "**/*.json"])
def test_the_agents_own_files_are_no_input(lab, pattern):
    plan = lab.plan({"id": "fit", "run": "true", "inputs": [pattern]})
    assert lab.run(id="a", plan=plan).exit_code == 0 and stale() == []
