"""Decide a task's next action, and what follows from a tool's result.

Every decision in this package is a pure function of the state: none reads a disk, a clock or a
model. This file takes a reply's calls from request to result.
"""

import math
from collections.abc import Mapping
from dataclasses import replace
from datetime import datetime, timedelta

from agent.common.errors import Pause
from agent.common.text import as_text, shorten
from agent.common.times import format_duration, format_time
from agent.runtime import actions
from agent.runtime.actions import Action, CallOutcome, FinishCall, Record
from agent.runtime.decisions import approvals
from agent.runtime.decisions.commands import check_background, how_it_ended, new_job
from agent.runtime.decisions.replies import stuck_pause
from agent.runtime.decisions.tasks import (
    after_failure,
    conclude,
    finished,
    follow_the_plan,
    next_for_command,
    next_for_sweep,
)
from agent.runtime.prompts import feedback
from agent.state import events as ev
from agent.state import queries
from agent.state.apply import apply
from agent.state.attempt import Attempt, Exit, Idle, InJob, InTool, Job, Sleeping, handle_of
from agent.state.limits import job_limit
from agent.state.model import AgentState, Call, Request
from agent.state.readiness import Wait, wait_of
from agent.state.task import Definition, Task
from agent.tools import workflow
from agent.tools.declare import Tool, tools_for
from agent.tools.toolbox import Cancel, Check, CommandRequest

MOST_REPEATS = 8


def next_action(
    state: AgentState, task: Task, now: datetime, tools: Mapping[str, Tool]
) -> Action | Wait:
    """Decide a task's next step from stored state alone, so that a resume is no special case."""
    if (pause := state.watched.pause) and not task.job:  # a running command is still collected
        return Record(pause=pause)
    if task.status != "in_progress" or task.attempt is None:
        if task.revised:
            return follow_the_plan(state, task)
        pause = job_limit(state) if task.kind == "command" else None
        return Record(pause=pause) if pause else actions.Start(task)
    if wait := wait_of(state, task, now):
        return wait
    if task.skip_reason:
        events = [finished(task, "skipped", task.skip_reason)]
        return actions.CancelCommand(task.job, events) if task.job else Record(events)
    for request in state.requests:
        if request.task_id == task.id and request.call_id is None:
            return use_answer(state, request)
    if calls := queries.open_calls(state, task.id):
        return _next_for_calls(state, task, calls, now, tools)
    if task.job:
        return actions.RunCommand(task, task.job)
    if task.attempt.ending:
        return conclude(state, task, task.attempt.ending)
    match task.kind:
        case "command":
            return next_for_command(state, task, task.definition.run or "")
        case "sweep":
            return next_for_sweep(state, task)
        case "model" if is_out_of_time(task):
            return after_failure(task, f"The task timed out after {task.definition.timeout:g} s.")
        case "model" if state.options.only_approved:
            return Record(pause=Pause("stopped", "The user has sent another message."))
        case "model":
            return actions.AskModel(task)


def _next_for_calls(
    state: AgentState, task: Task, calls: list[Call], now: datetime, tools: Mapping[str, Tool]
) -> Action:
    """Take a reply's calls in order. Each is requested, approved, started and finished in turn."""
    tools = tools_for(task, tools)
    call = queries.next_call(state, task, calls) or calls[0]
    if delegate := queries.delegate_of(state, task, call):
        outcome: CallOutcome = "ok" if delegate.status == "completed" else "error"
        return FinishCall(task, call, feedback.result_of_delegate(state, delegate), outcome)
    tool = tools.get(call.name)
    match task.phase:
        case InJob(job=job):
            return actions.RunCommand(task, job, call)
        case Sleeping(job=name) if awaited := [b for b in state.background if b.job.name == name]:
            return actions.CheckCommand(task, call, awaited[0])
        case Sleeping(wake_at=due):
            late = (now - due).total_seconds()
            lateness = f", {format_duration(late)} late" if late >= 2 else ""
            text = f"The wait is over{lateness}. It is {format_time(now)}."
            woken = after_result(state, FinishCall(task, call, text))
            return replace(woken, notice=lateness and f"Woke{lateness}.")
        case InTool(abandoned=abandoned):
            return _after_cut_off(state, task, call, tool, crashed=not abandoned)
        case Idle(repeating=False) if state.options.only_approved:
            if not any(one.call_id == call.id for one in state.requests):
                return FinishCall(task, call, feedback.TURN_HAS_ENDED, "error")
        case Idle(repeating=False):  # ask for all of the reply's approvals at once
            needed = (approvals.to_call(state, task, one, tools.get(one.name)) for one in calls)
            if events := approvals.request_events(state, *needed):
                return Record(events)
    request = next((one for one in reversed(state.requests) if one.call_id == call.id), None)
    if request and (action := _after_answer(task, call, request)):
        return action
    if tool is None:
        is_due = request or task.phase == Idle(repeating=True)
        if is_due and call.name not in state.options.without:
            return Record(pause=_missing_tool(call))
        return FinishCall(task, call, feedback.no_such_tool(call.name, tools), "error")
    if call.fault:
        return FinishCall(task, call, feedback.UNUSABLE_CALL.format(call.fault), "error")
    if is_out_of_time(task) and not tool.inline:
        return FinishCall(task, call, feedback.OUT_OF_TIME, "error")
    if hosts := approvals.hosts_to_grant(state, task, call, tool, request):
        notice = (
            f"{'The approval' if request else '--yes'} lets the agent reach {', '.join(hosts)}."
        )
        return Record([ev.HostsGranted(hosts=hosts)], notice)
    return actions.CallTool(task, call)


def after_inline_call(
    state: AgentState, task: Task, call: Call, result: object, now: datetime
) -> Action:
    """Act on what an inline tool has returned, since it has no effect of its own."""
    match result:
        case CommandRequest() | Definition() if is_out_of_time(task):
            return FinishCall(task, call, feedback.OUT_OF_TIME, "error")
        case Definition():  # of a delegate
            if (name := queries.delegate_id(task, call)) in state.tasks:
                fault = feedback.UNUSABLE_CALL.format(f"the id {name} is taken")
                return FinishCall(task, call, fault, "error")
            return Record([ev.TaskAdded(task=replace(result, id=name, timeout=time_left(task)))])
        case CommandRequest(line, timeout):
            shortest = min(filter(None, (timeout, time_left(task))), default=None)
            how = {"background": result.background, "outside": result.outside}
            return new_job(state, task, line, shortest, **how)
        case Check(command, seconds):
            seconds = min(seconds, time_left(task) or seconds)
            return check_background(task, call, command, seconds, now)
        case Cancel(command):
            return actions.CheckCommand(task, call, command, stop=True)
        case workflow.Question(text):
            question = approvals.request("question", task, text, call=call)
            return Record(approvals.request_events(state, question))
        case workflow.WaitRequest(seconds):
            wake_at = now + timedelta(seconds=seconds)
            return Record([ev.WaitStarted(task_id=task.id, wake_at=wake_at, seconds=seconds)])
        case workflow.StateChange(text, events, notice, pause, comes_last):
            if not (notice or pause or comes_last):
                return FinishCall(task, call, text, changes=events)
            finished = _finished(FinishCall(task, call, shorten(text, 1000)))
            return Record([finished, *events] if comes_last else [*events, finished], notice, pause)
    return FinishCall(task, call, str(result))


def after_command(
    state: AgentState, task: Task, call: Call, job: Job, exit: Exit, output: str
) -> Record:
    """Finish a `run_command` call whose job has ended. `output` is an excerpt already."""
    how, output = how_it_ended(exit, job), feedback.command_output(output)
    output = approvals.with_sandbox_note(state, job, exit, output)
    text = f"{how}\n{output}"
    outcome: CallOutcome = "ok" if exit.succeeded else "error"
    if exit.cut_off:
        text, outcome = f"{feedback.UNKNOWN.format('the command')} It {how}.\n{output}", "unknown"
    elif exit.ended_early:
        text, outcome = f"{text.rstrip()}\n{feedback.PARTLY_DONE}", "unknown"
    return after_result(state, FinishCall(task, call, text, outcome, exit.seconds))


def after_interruption(
    state: AgentState, task: Task, call: Call, job: Job, output: str, offset: int
) -> Record:
    """Let a command go on in the background, so that its model can read a --tell now."""
    text = feedback.MOVED.format(handle_of(job), feedback.command_output(output) or "None.")
    # A task that was to end after this command has not ended.
    outcome: CallOutcome = "error" if task.attempt and task.attempt.is_completing else "ok"
    later = queries.open_calls(state, task.id)[1:]  # these may need the command's result
    return Record(
        [
            ev.BackgroundStarted(task_id=task.id, job=replace(job, background=True)),
            ev.BackgroundRead(task_id=task.id, name=job.name, offset=offset, ended=False),
            _finished(FinishCall(task, call, text, outcome)),
            *(_finished(FinishCall(task, one, feedback.NOT_MADE, "error")) for one in later),
        ]
    )


def after_result(state: AgentState, result: FinishCall) -> Record:
    """Record a call's result, and then pause the task if its model keeps repeating itself."""
    finished = _finished(result)
    task, pause = result.task, None
    if task.conversation.repeats + 1 >= MOST_REPEATS:
        repeats = apply(state, finished).tasks[task.id].conversation.repeats
        if repeats >= MOST_REPEATS:
            pause = stuck_pause(
                f"The model has repeated itself for {repeats} calls in task {task.id}."
            )
    return Record([*result.changes, finished], pause=pause)


def use_answer(state: AgentState, request: Request) -> Action:
    """Act on the answer to a request about a whole task: yes goes on, and no fails the task."""
    events: list[ev.Event] = [ev.AnswerUsed(number=request.number)]
    task = state.tasks.get(request.task_id)
    if task and request.approved and request.kind == "command" and task.is_sweep:
        events.append(ev.Released(task_id=task.id))
    if task and not request.approved and not task.done:
        result = f"Denied by the person. {request.reason}".strip()
        events.append(ev.TaskFinished(task_id=task.id, status="failed", result=result, denied=True))
        if task.job:
            return actions.CancelCommand(task.job, events)
    return Record(events)


def time_left(task: Task) -> float | None:
    timeout = task.definition.timeout
    return timeout and max(timeout - task.conversation.seconds, 0.001)


def is_out_of_time(task: Task) -> bool:
    return task.conversation.seconds >= (task.definition.timeout or float("inf"))


def _finished(result: FinishCall) -> ev.CallFinished:
    task, text = result.task, result.text
    if result.outcome != "ok" and task.attempt and task.attempt.is_completing:
        text = f"{text.rstrip()}\n{feedback.NOT_COMPLETE}"
    return ev.CallFinished(
        task_id=task.id,
        call_id=result.call.id,
        name=result.call.name,
        content=text,
        outcome=result.outcome,
        seconds=math.ceil(result.seconds * 1000) / 1000,  # up, so that a timeout uses all the time
        images=result.images,
    )


def _after_answer(task: Task, call: Call, request: Request) -> Action | None:
    """Act on the answer to a request about a call, or return None if the call is now to run."""
    if request.kind == "question":
        return FinishCall(task, call, feedback.answer(request))
    if not request.approved:
        outcome: CallOutcome = "unknown" if request.kind == "rerun" else "error"
        return FinishCall(task, call, feedback.denial(request, call.name), outcome)
    return Record([ev.AnswerUsed(number=request.number)]) if request.kind == "rerun" else None


def _after_cut_off(
    state: AgentState, task: Task, call: Call, tool: Tool | None, *, crashed: bool
) -> Action:
    """Repeat a call that never finished if that is safe, or else call its outcome unknown."""
    if not (tool and tool.can_repeat(call.arguments)):
        return FinishCall(task, call, feedback.UNKNOWN.format(call.name), "unknown")
    held = (task.attempt or Attempt()).crashes + crashed >= approvals.MOST_CRASHES
    cut = ev.CutOff(task_id=task.id, what=call.name, crashed=crashed, repeating=not held)
    question = (
        f"The process or its connection died {approvals.MOST_CRASHES} times in this call, so it is "
        "held. Try it again?"
    )
    subject = f"{call.name}({as_text(call.arguments)})"
    request = approvals.request("rerun", task, question, subject, call=call) if held else None
    return Record([cut, *approvals.request_events(state, request)])


def _missing_tool(call: Call) -> Pause:
    return Pause(
        "tool",
        f"A call of {call.name} is due to run, and this run has no such tool. Resume with the "
        f"tool, as it was given before, or drop the call with --without {call.name}.",
    )
