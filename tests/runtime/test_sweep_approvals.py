"""What `--allow` and "always" let a model's sweep run, and items that its command cannot take."""

import pytest
from scripted import call, done

from agent import UsageError

CHAIN = 'echo "{item}"; echo ran >> ledger; echo "{item}"'


def sweep(command, *items):
    return call("add_task", description="d", run=command, foreach=list(items))


def steer(lab, server, *replies, **options):
    server.will(*replies, done())
    return lab.run(id="a", plan=lab.plan("Steer"), **options)


@pytest.mark.parametrize(
    ("pattern", "command", "item"),
    [
        ("echo *", CHAIN, '"'),
        ("echo *", "echo '{item}'; echo ran >> ledger; echo '{item}'", " "),
        ("echo *", 'echo "{item}$(echo ran >> ledger){item}"', '"'),
        ("echo *", "{item} ran", "echo ran"),
        ("echo *", "'{item}' ran", "echo ran"),
        ("A=* echo *", "{item} echo ran", "A=/../../bin/sh"),
    ],
)
def test_allow_judges_the_command_that_will_run(lab, server, pattern, command, item):
    outcome = steer(lab, server, sweep(command, item), allow=[pattern])
    assert outcome.reason == "approval" and lab.ledger() == []


@pytest.mark.parametrize(
    "command", ["echo {item}", 'echo "{item}"', "echo '{item}'", "echo {item}\n"]
)
def test_allow_covers_a_simple_command_whatever_its_items_hold(lab, server, command):
    items = ['"', "'", "a; b $(c)", "x=1"]
    outcome = steer(lab, server, sweep(command, *items), allow=["echo *"])
    assert [task["result"] for task in outcome.tasks[2:]] == items


@pytest.mark.slow
@pytest.mark.parametrize(
    ("first", "second", "asks_again"),
    [
        (("echo {item}", "a"), ('echo "{item}"', '"'), False),
        (("echo {item}", "a"), (CHAIN, '"'), True),
        (("echo {item}", "a"), ("{item} ledger", "touch"), True),
        (("{item} a", "echo"), ("{item} a", "touch"), True),
        (("{item} a; true", "echo"), ("{item} a; true", "touch"), True),
    ],
)
def test_always_grants_no_more_than_was_shown(lab, server, first, second, asks_again):
    server.will(sweep(*first), sweep(*second), done())
    terminal = lab.terminal("--plan", str(lab.plan("Steer")))
    offers_always = terminal.expect([r"may follow\): ", r"\[a\]lways allow"])
    assert offers_always == (first[0] == "echo {item}")
    terminal.sendline("a" if offers_always else "y")
    assert terminal.expect(["Completed", "may follow"]) == asks_again and lab.ledger() == []
    terminal.close(force=True)


def test_an_item_that_arithmetic_would_evaluate_refuses_the_plan(lab):
    task = {"foreach": [3, "n=7"], "run": "echo $(( {item} * 2 )) >> ledger"}
    with pytest.raises(UsageError, match=r"item 2, n=7: \{item\} stands in arithmetic"):
        lab.run(plan=lab.plan(task))
    assert lab.run(plan=lab.plan(task | {"foreach": [3, -4]})).exit_code == 0
    assert lab.ledger() == ["6", "-8"]
