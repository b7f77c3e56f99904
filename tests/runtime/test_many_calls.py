"""A reply with more calls than are run."""

import pytest
from scripted import Say, call, done


def marks(count):
    return Say(calls=[("mark", {"text": str(number)}) for number in range(count)])


@pytest.mark.parametrize(
    ("reply", "marked"),
    [
        (marks(70), 64),
        (marks(69) + done("early"), 64),
        (marks(63) + done("early") + marks(6), 63),
        (marks(64) + call("no_such_tool") + marks(5), 64),
    ],
)
def test_calls_past_the_limit_are_reported_and_cannot_end_the_task(lab, server, api, reply, marked):
    server.will(reply, done("late"))
    assert lab.run_task(api=api).result == "late" and len(lab.ledger()) == marked
    for told in (server.requests[-1].last, lab.said()):
        assert "the last 6 of these 70 were dropped" in told


def test_a_reply_with_dropped_calls_keeps_the_reasoning_that_a_server_requires(lab, server):
    server.reasoning = "required"
    server.will(Say(reasoning="thought") + marks(70), done())
    assert lab.run_task().status == "completed"
