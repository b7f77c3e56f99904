"""The `semantic` extra, with the real cross-encoder."""

import os
import sys
from datetime import datetime, timedelta
from pathlib import Path

import pytest
from scripted import Say, done

from agent import Memory, UsageError

HUB_CACHE = os.environ.get("HF_HOME") or str(Path.home() / ".cache/huggingface")
ANSWER, QUERY = "My dog is a golden retriever.", "What breed is my dog?"


@pytest.fixture
def memory(lab, monkeypatch):
    monkeypatch.setenv("HF_HOME", HUB_CACHE)
    others = ["The dog ate the cable.", "I must walk the dog.", "Next door's dog barks."]
    for day, text in enumerate([ANSWER, *others, *["It rains."] * 9]):
        Memory(user="ann").add(text, at=datetime(2026, 1, 1) + timedelta(day))
    return Memory(user="ann", semantic=True)


@pytest.mark.slow
def test_it_lifts_the_answer_and_prints_nothing(memory, capfd):
    plain = [hit.text for hit in Memory(user="ann").search(QUERY)]
    reranked = [hit.text for hit in memory.search(QUERY)]
    assert sorted(reranked) == sorted(plain) and reranked.index(ANSWER) < plain.index(ANSWER)
    assert [hit.text for hit in memory.search(QUERY + " \ud800" * 5000, k=2)]
    assert memory.search("zebra") == memory.search(QUERY, k=0) == []
    assert capfd.readouterr().out == ""


@pytest.fixture
def downloaded(memory):
    """Before `server`, under whose certificates the hub cannot be reached."""
    memory.search(QUERY)


@pytest.mark.slow
def test_an_agents_prompt_and_a_chat_use_it_offline(lab, memory, downloaded, server):
    memory.set_fact("pet", "dog")
    server.will(done(), done(), Say("A retriever."))
    server.rule = Say('{"facts": []}')
    lab.plan({"description": "Do it"})
    for semantic in (False, True):
        lab.run(QUERY, plan="plan.json", user="ann", semantic=semantic)
    assert [ANSWER in seen.system for seen in server.requests] == [False, True]
    assert lab.piped(f"{QUERY}\n", "--chat", "--user", "ann", "--semantic").code == 0


@pytest.mark.slow
def test_a_model_that_cannot_be_loaded_is_named(lab, memory, monkeypatch):
    monkeypatch.setenv("STAYER_RERANKER", str(lab.root))
    with pytest.raises(UsageError, match="STAYER_RERANKER"):
        Memory(user="ann", semantic=True).search(QUERY)


def test_without_the_extra_it_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "sentence_transformers", None)
    with pytest.raises(UsageError, match=r"\.\[semantic\]"):
        Memory(semantic=True)
