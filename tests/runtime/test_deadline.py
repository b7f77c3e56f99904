"""--until, and the account that a run gives at its deadline and at every budget."""

import time
from datetime import UTC, datetime, timedelta

import pytest
from lab import HELD, until
from scripted import Say, Stall, call, done, error, plan

from agent import Agent, UsageError
from agent.testing import ScriptedModel


@pytest.fixture
def in_chicago(monkeypatch):
    """The virtual clock's noon is 06:00 there."""
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "America/Chicago")
        time.tzset()
        yield
    time.tzset()


def busy():
    return [call("remember_finding", key="loss", value=number) for number in range(50)]


@pytest.mark.parametrize(
    ("given", "utc"),
    [
        ("07:00", "01-04 13:00"),
        ("7:30", "01-04 13:30"),
        ("06:00", "01-05 12:00"),
        ("05:00:00", "01-05 11:00"),
        ("7 pm", "01-05 01:00"),
        (" 1h30m ", "01-04 13:30"),
        ("2027-07-01 07:00", "07-01 12:00"),
        ("2027-01-05T07:00Z", "01-05 07:00"),
        (timedelta(hours=8), "01-04 20:00"),
        (datetime(2027, 1, 5, 7), "01-05 13:00"),
    ],
)
def test_a_deadline_is_stored_as_a_date_and_time(lab, clock, in_chicago, given, utc):
    lab.run(id="a", plan=lab.plan({"run": "true"}), until=given)
    stored = datetime.fromisoformat(lab.state()["options"]["until"])
    assert f"{stored.astimezone(UTC):%m-%d %H:%M}" == utc


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ("2020-01-01 07:00", "in the past"),
        ("0s", "in the past"),
        ("7", "ambiguous"),
        ("2099-01-01", "ambiguous"),
        ("25:00", "not a time such as 07:00"),
        ("36:00:00", "not a time"),
        ("soon", "not a time"),
        ("", "not a time"),
        ("9999999999d", "too far"),
    ],
)
def test_a_bad_deadline_is_refused_before_anything_starts(lab, given, cause):
    ran = lab.cli("--goal", "G", "--until", given)
    assert ran.code == 2 and cause in ran.err and not list(lab.dir.glob("*.json"))


def test_a_number_is_no_deadline(lab):
    with pytest.raises(UsageError, match="timedelta"):
        lab.run("G", until=3600)


def test_the_model_knows_its_time_and_gives_an_account_before_the_deadline(lab, server, clock):
    def account(seen):
        assert "tools" not in seen.body and clock.time < deadline
        assert all(text in seen.text for text in ("The goal", "Do it", "loss: 0.25", "marked A"))
        return Say("The loss is 0.25, and **B** is left.")

    deadline, server.account = clock.time + timedelta(hours=8), account
    server.will(call("mark", text="A") + call("remember_finding", key="loss", value="0.25"))
    server.will(call("wait", seconds=7 * 3600), call("wait", seconds=7 * 3600), done())
    outcome = lab.run_task(until="8h", max_steps=100)
    assert (outcome.exit_code, outcome.reason) == (3, "deadline")
    assert outcome.answer == "The loss is 0.25, and **B** is left."
    assert "## Where things stand\n\nThe loss is 0.25" in outcome.report.read_text()
    assert "<strong>B</strong> is left" in Agent(resume="a").report().read_text()
    assert "in 8 hours. Budget left: 100 steps" in server.requests[0].last
    assert "in 60 min" in server.requests[2].last and "matters most" in server.requests[2].last
    stored = lab.stored()
    assert lab.resume().answer == outcome.answer and lab.stored() == stored
    assert outcome.wake_at is None
    assert lab.resume(until="off").answer == "done"
    assert "changed your limits" in server.requests[-1].last


@pytest.mark.slow
def test_at_the_deadline_a_command_keeps_running_and_nothing_new_starts(lab, server):
    server.will(call("run_command", command=f"echo epoch 7; {HELD}") + call("mark", text="late"))
    server.account = Stall()
    ran = lab.cli(*lab.one_task(), "--yes", "--until", "3s")
    assert ran.code == 3 and "A command keeps running" in ran.err
    assert "Where things stand" in ran.out and "epoch 7" in ran.out
    assert "--resume a --until off" in ran.err and lab.ledger() == ["started"]
    assert "epoch 7" in lab.cli("--show").out
    lab.release()
    assert lab.cli("--resume", "--tools", "tools.py", "--repairs", "1").code == 3
    assert lab.ledger() == ["started"]
    server.will(done())
    assert lab.cli("--resume", "--until", "1h").code == 0 and lab.ledger() == ["started", "late"]


def test_a_plan_of_commands_stops_too_and_its_record_is_the_account(lab, clock):
    def pass_the_deadline(event):
        if event.type == "task_finished":
            clock.time += timedelta(hours=2)

    lab.plan({"run": "echo 41"}, {"run": "touch late"})
    outcome = Agent(plan="plan.json", until="1h", on_event=pass_the_deadline).run()
    assert outcome.reason == "deadline" and not (lab.root / "late").exists()
    assert "1 of 2 tasks are done" in outcome.answer and "-> 41" in outcome.answer


def test_a_worker_or_cron_wakes_a_sleeping_agent_for_its_account(lab, server, clock):
    server.will(call("wait", seconds=86400))
    asleep = lab.run_task(until="8h", no_wait=True)
    assert asleep.wake_at == clock.time + timedelta(hours=8, minutes=-5)
    clock.time = asleep.wake_at
    assert lab.resume(no_wait=True).answer == "It is half done."


def test_a_deadline_ends_a_schedule_and_keeps_the_last_answer(lab, server, clock):
    server.rule = done("quiet")
    outcome = lab.run_task(every="3h", until="8h")
    assert (outcome.reason, outcome.answer, len(server.requests)) == ("deadline", "quiet", 3)


@pytest.mark.parametrize(
    ("limit", "used"),
    [
        ({"max_steps": 5}, lambda usage: usage["steps"]),
        ({"max_tokens": 30_000}, lambda usage: usage["input_tokens"] + usage["output_tokens"]),
        ({"max_cost": 0.3}, lambda usage: usage["cost"]),
    ],
)
def test_the_account_is_given_within_each_budget(lab, server, limit, used):
    server.will(*busy())
    outcome, [most] = lab.run_task(price=(10, 10), **limit), limit.values()
    assert (outcome.reason, outcome.answer) == ("budget", "It is half done.")
    assert most / 2 < used(lab.state()["usage"]) <= most
    requests = len(server.requests)
    assert lab.resume(yes=True).answer == outcome.answer and len(server.requests) == requests


def test_there_is_an_account_at_the_limit_of_commands_and_while_planning(lab, server):
    server.will(call("run_command", command="true"), call("run_command", command="false"))
    assert lab.run_task(yes=True, max_jobs=1).answer == "It is half done."
    server.will(call("list_files"), plan("T"))
    assert lab.run("Another goal", id="b", max_steps=2).answer == "It is half done."
    assert "not planned yet" in server.requests[-1].last


@pytest.mark.parametrize("reply", [Say(""), error(400, "No."), error(401, "Who?"), done()])
def test_if_the_model_gives_no_account_the_record_stands_in(lab, server, reply):
    server.will(*busy())
    server.account = reply
    ran = lab.cli(*lab.one_task(), "--max-steps", "4", "--json")
    assert (ran.code, ran.json["reason"]) == (3, "budget")
    assert "from the record" in ran.json["answer"] and "loss: 2" in ran.json["answer"]


def test_one_more_step_is_spent_on_the_work(lab, server):
    server.will(call("mark", text="A"), call("mark", text="B"), done())
    lab.run_task(max_steps=2)
    assert "marked B" in lab.resume(max_steps=3).answer


def test_a_script_needs_no_reply_for_an_account(lab):
    model = ScriptedModel([("get_progress", {}), ("mark_task_complete", {"result": "r"})])
    assert lab.run_task(model=model, max_steps=2).answer == "r"


def test_ctrl_c_ends_the_wait_for_an_account(lab, server):
    server.will(*busy())
    server.account = Stall()
    running = lab.start(*lab.one_task(), "--max-steps", "3")
    until(lambda: len(server.requests) == 3)
    assert running.signal(2).finish().code == 130


def test_a_notification_has_the_account(lab, server):
    server.will(*busy())
    server.pages["/hook"] = {}
    lab.run_task(max_steps=3, notify=f"json://127.0.0.1:{server.server_port}/hook")
    assert b"It is half done." in server.posted[0]


def test_a_rate_limit_at_the_deadline_leaves_the_record_as_the_account(lab, server):
    server.will(call("mark", text="A"))
    server.rule = error(429, "Later.", Retry_After=60)
    outcome = lab.run_task(until="2s")
    assert outcome.reason == "deadline" and "marked A" in outcome.answer


@pytest.mark.slow
def test_each_deadline_has_its_own_account_and_a_failure_has_none(lab):
    lab.plan({"run": f"echo epoch 1; {HELD}; echo epoch 2; rm go; {HELD}; exit 4"})
    assert "epoch 1" in lab.run(id="a", plan="plan.json", until="1s").answer
    lab.release()
    until(lambda: len(lab.ledger()) == 2)
    assert "epoch 2" in lab.resume(until="1s").answer
    lab.release()
    until(lambda: "keeps running" not in lab.resume().detail)
    assert lab.resume(until="off").answer.startswith("exit code 4")


def test_the_account_has_the_result_of_a_command_that_has_ended(lab, server):
    def once_it_has_ended(_):
        until(
            lambda: list(lab.dir.glob("a/jobs/*/exit.json")) + list(lab.dir.glob("a/jobs/*.done"))
        )
        return call("get_progress")

    server.will(call("run_command", command="expr 6 '*' 7", background=True), once_it_has_ended)
    lab.run_task(yes=True, max_steps=3)
    assert "(exit code 0) 42" in server.requests[-1].last


def test_the_printed_command_goes_on_past_a_budget(lab, server):
    server.will(*busy()[:3], done())
    advice = "--resume a --max-steps 8"
    assert advice in lab.cli(*lab.one_task(), "--max-steps", "4").err
    assert advice in lab.cli("--show").out and lab.cli(*advice.split()).code == 0
