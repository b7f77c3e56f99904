"""Deciding needs no disk, clock or model, and the scheduler agrees with a scan of every task."""

from dataclasses import replace
from datetime import UTC, datetime, timedelta

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from internals import (
    AgentState,
    Call,
    Definition,
    Ending,
    Identity,
    Message,
    Options,
    Request,
    Scheduler,
    Tasks,
    Tool,
    Usage,
    Wait,
    actions,
    apply,
    next_action,
    next_agent_action,
    readiness,
    replay,
    wait_of,
)
from internals import events as ev

from agent import tool

NOW = datetime(2027, 1, 4, tzinfo=UTC)
LATER = NOW + timedelta(hours=1)
UNPLANNED = AgentState(
    identity=Identity(id="a", user="u", created_at=NOW, nonce="n"),
    updated_at=NOW,
    goals=("G",),
    tasks=Tasks(),
    findings={},
    options=Options(workspace="."),
    transcript=(),
)


@tool(repeatable=True)
def look() -> str:
    """Look."""


@tool
def send() -> str:
    """Send."""


@tool(approval=True)
def buy() -> str:
    """Buy."""


TOOLS = {one.__name__: Tool.of(one) for one in (look, send, buy)}
STARTED = ev.TaskStarted(task_id="t")
ASLEEP = ev.WaitStarted(task_id="t", wake_at=LATER, seconds=3600)


def after(*events, **task):
    planned = ev.Planned(tasks=(Definition(id="t", description="T", **task),))
    return replay(UNPLANNED, [planned, *events])


def decide(state, now=NOW):
    return next_action(state, state.tasks["t"], now, TOOLS)


def reply(name):
    call = Call(id="c1", name=name, arguments={})
    message = Message(task_id="t", role="assistant", content="", calls=(call,))
    return ev.Replied(message=message, usage=Usage())


def cut_off(name):
    return after(STARTED, reply(name), ev.CallStarted(task_id="t", call_id="c1", name=name))


def recorded(action):
    return [event.type for event in action.events]


@pytest.mark.parametrize(
    ("state", "kind"),
    [
        (after(), actions.Start),
        (after(STARTED), actions.AskModel),
        (after(STARTED, reply("send")), actions.CallTool),
        (after(STARTED, reply("unheard_of")), actions.FinishCall),
        (after(STARTED, run="true", foreach=(1, 2)), actions.ListItems),
    ],
)
def test_the_state_alone_gives_the_next_action(state, kind):
    assert type(decide(state)) is kind


def test_a_job_is_recorded_before_it_runs_and_has_the_same_name_if_that_record_is_lost():
    state = after(STARTED, run="true")
    assert recorded(decide(state)) == ["job_started"] and decide(state) == decide(state)
    assert decide(replay(state, decide(state).events)).job.command == "true"


def test_a_cut_off_call_runs_again_only_if_it_is_repeatable():
    assert decide(cut_off("send")).outcome == "unknown"
    announced = decide(state := cut_off("look"))
    assert recorded(announced) == ["cut_off"]
    assert type(decide(replay(state, announced.events))) is actions.CallTool


@pytest.mark.parametrize(
    ("approved", "kind"), [(True, actions.CallTool), (False, actions.FinishCall)]
)
def test_a_call_that_needs_approval_waits_for_the_answer(approved, kind):
    state = after(STARTED, reply("buy"))
    state = replay(state, decide(state).events)
    assert decide(state) == Wait("person") and not readiness(state, NOW).can_go_on
    answer = ev.Answered(number=1, question=state.requests[0].question, approved=approved)
    state = apply(state, answer)
    assert type(decide(state)) is kind and readiness(state, NOW).can_go_on


def test_a_sleeping_task_and_its_agent_wait_for_the_same_time():
    state = after(STARTED, reply("wait"), ASLEEP)
    assert decide(state) == Wait("time", LATER)
    assert (readiness(state, NOW).can_go_on, readiness(state, NOW).until) == (False, LATER)
    assert recorded(decide(state, LATER)) == ["call_finished"] and readiness(state, LATER).is_due


def test_a_task_completes_only_after_its_check():
    proposed = ev.EndingProposed(task_id="t", ending=Ending(status="completed", result="R"))
    state = after(STARTED, proposed, check="test -e out")
    assert decide(state).events[0].job.command == "test -e out"
    passed = ev.Checked(task_id="t", command="test -e out", passed=True, output="")
    assert recorded(decide(apply(state, passed))) == ["task_finished"]


@pytest.mark.parametrize(("status", "code"), [("completed", 0), ("skipped", 0), ("failed", 1)])
def test_an_agent_plans_and_then_stops_as_its_tasks_ended(status, code):
    assert next_agent_action(UNPLANNED, NOW) == actions.PlanGoal()
    state = after(STARTED, ev.TaskFinished(task_id="t", status=status, result=""))
    assert next_agent_action(state, NOW).exit_code == code


def new_task(draw, name, earlier, **fields):
    some = st.lists(st.sampled_from(earlier), unique=True, max_size=2) if earlier else st.just([])
    items, may_fail = draw(st.sampled_from([None, None, (1, 2)])), draw(st.booleans())
    task = Definition(id=name, description=name, run="true", foreach=items, allow_failure=may_fail)
    return replace(task, after=tuple(draw(some)), **fields)


def what_may_follow(draw, state, task, now):
    name = {"task_id": task.id}
    if task.status == "pending":
        return ev.TaskStarted(**name)
    if task.is_sweep and not task.is_released:
        if state.tasks.members_of(task.id):
            return ev.Released(**name)
        return ev.Swept(**name, items={f"{task.id}[{item}]": item for item in (1, 2)})
    top_level = [one for one in state.tasks.values() if not one.parent]
    waiting = tuple(one.id for one in top_level if one.status == "pending")[-2:]
    added = new_task(draw, f"t{len(top_level)}", [task.parent or task.id], before=waiting)
    request = Request(number=state.requests_made + 1, kind="rerun", question="?", **name)
    events = [
        *(ev.TaskFinished(**name, status=s, result="") for s in ("completed", "failed", "skipped")),
        ev.TaskRetried(**name, result=""),
        ev.TaskAdded(task=added),
        ev.ApprovalAsked(request=request),
        ev.WaitStarted(**name, wake_at=now + timedelta(hours=draw(st.integers(1, 3))), seconds=1),
    ]
    return draw(st.sampled_from(events[:3] if task.is_sweep else events))


def from_outside(state, now):
    answers = (ev.Answered(number=r.number, question="?", approved=True) for r in state.requests)
    failed = tuple(task.id for task in state.tasks.values() if task.status == "failed")
    return [*answers, ev.Told(text="Hurry", at=now), ev.TasksReopened(task_ids=failed)]


def runnable(state, now):
    """What the scheduler's indexes should give, found by reading every task."""
    tasks = state.tasks.values()

    def is_held(task):
        after = task.definition.after
        earlier = [one for one in tasks if one.id in after or task.id in one.definition.before]
        return any(not one.done or (one.status == "skipped" and is_held(one)) for one in earlier)

    yield from (t for t in tasks if t.status == "in_progress" and not wait_of(state, t, now))
    for task in (task for task in tasks if task.status == "pending" and not is_held(task)):
        if not (sweep := state.tasks.get(task.parent)) or sweep.is_released:
            yield task


@pytest.mark.slow
@settings(derandomize=True, database=None, deadline=None, max_examples=60)
@given(st.data())
def test_the_scheduler_finds_the_tasks_that_a_scan_finds(data):
    draw, names = data.draw, [f"t{n}" for n in range(5)]
    tasks = tuple(new_task(draw, name, names[:n]) for n, name in enumerate(names))
    state, scheduler, now = apply(UNPLANNED, ev.Planned(tasks=tasks)), Scheduler(), NOW
    for _ in range(25):
        ready = list(scheduler.ready(state, now, ()))
        assert ready == list(runnable(state, now))
        for task in ready:
            scheduler.reconsider(task.id)  # as when its worker ends
        if ready and draw(st.integers(0, 5)):
            event = what_may_follow(draw, state, draw(st.sampled_from(ready)), now)
        else:
            now += timedelta(hours=1)
            event = draw(st.sampled_from(from_outside(state, now)))
        state = apply(state, event)
        scheduler.observe(event)
