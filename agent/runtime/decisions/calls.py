"""A reply's tool calls, in order. Each is requested, approved, started and finished in turn."""

from collections.abc import Mapping
from dataclasses import replace
from datetime import datetime, timedelta

from agent.errors import Pause
from agent.prompt import feedback
from agent.runtime.actions import (
    Action,
    CallOutcome,
    CallTool,
    CheckCommand,
    FinishCall,
    Record,
    RunCommand,
)
from agent.runtime.decisions import approvals, background
from agent.runtime.decisions.commands import how_it_ended, new_job
from agent.runtime.decisions.confinement import with_sandbox_note
from agent.state import events as ev
from agent.state.apply import apply
from agent.state.attempt import Attempt, Idle, InJob, InTool, Job, Sleeping
from agent.state.clean import as_text, shorten
from agent.state.durations import format_duration
from agent.state.exits import Exit
from agent.state.model import AgentState, Call, Request
from agent.state.task import Task
from agent.tools import commands, workflow
from agent.tools.declare import Tool
from agent.tools.roles import tools_for

MOST_REPEATS = 8


def next_for_calls(
    state: AgentState, task: Task, calls: list[Call], now: datetime, tools: Mapping[str, Tool]
) -> Action:
    tools = tools_for(task, tools)
    call, tool = calls[0], tools.get(calls[0].name)
    match task.phase:
        case InJob(job=job):
            return RunCommand(task, job, call)
        case Sleeping(job=name) if awaited := [b for b in state.background if b.job.name == name]:
            return CheckCommand(task, call, awaited[0])
        case Sleeping(wake_at=due):
            late = (now - due).total_seconds()
            lateness = f", {format_duration(late)} late" if late >= 2 else ""
            woken = after_result(
                state, FinishCall(task, call, feedback.wait_is_over(lateness, now))
            )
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
    return CallTool(task, call)


def after_inline_call(
    state: AgentState, task: Task, call: Call, result: object, now: datetime
) -> Action:
    """An inline tool has no effect of its own: it returns what is to happen."""
    match result:
        case commands.CommandRequest() if is_out_of_time(task):
            return FinishCall(task, call, feedback.OUT_OF_TIME, "error")
        case commands.CommandRequest(line, timeout):
            shortest = min(filter(None, (timeout, time_left(task))), default=None)
            how = {"background": result.background, "outside": result.outside}
            return new_job(state, task, line, shortest, **how)
        case commands.Check(command, seconds):
            seconds = min(seconds, time_left(task) or seconds)
            return background.check(task, call, command, seconds, now)
        case commands.Cancel(command):
            return CheckCommand(task, call, command, stop=True)
        case workflow.Question(text):
            question = approvals.request("question", task, text, call=call)
            return Record(approvals.request_events(state, question))
        case workflow.WaitRequest(seconds):
            wake_at = now + timedelta(seconds=seconds)
            return Record([ev.WaitStarted(task_id=task.id, wake_at=wake_at, seconds=seconds)])
        case workflow.StateChange(text, events, notice, pause, comes_last) if (
            notice or pause or comes_last
        ):
            finished = _finished(FinishCall(task, call, shorten(text, 1000)))
            return Record([finished, *events] if comes_last else [*events, finished], notice, pause)
        case workflow.StateChange(text, events):
            return FinishCall(task, call, text, changes=events)
    return FinishCall(task, call, str(result))


def after_command(
    state: AgentState, task: Task, call: Call, job: Job, exit: Exit, output: str
) -> Record:
    """The job of a `run_command` call has ended. `output` is an excerpt already."""
    how, output = how_it_ended(exit, job), feedback.command_output(output)
    output = with_sandbox_note(state, job, exit, output)
    if exit.cut_off:
        text = f"{feedback.UNKNOWN.format('the command')} It {how}.\n{output}"
    else:
        text = f"{how}\n{output}"
        text = f"{text.rstrip()}\n{feedback.PARTLY_DONE}" if exit.ended_early else text
    if exit.cut_off or exit.ended_early:
        return after_result(state, FinishCall(task, call, text, "unknown", exit.seconds))
    outcome: CallOutcome = "ok" if exit.succeeded else "error"
    return after_result(state, FinishCall(task, call, text, outcome, exit.seconds))


def after_result(state: AgentState, result: FinishCall) -> Record:
    """A model that repeats itself is paused after the result, so a resume gives it another step."""
    finished = _finished(result)
    may_be_stuck = result.task.conversation.repeats + 1 >= MOST_REPEATS
    pause = _if_stuck(apply(state, finished).tasks[result.task.id]) if may_be_stuck else None
    return Record([*result.changes, finished], pause=pause)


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
        seconds=round(result.seconds, 3),
        images=result.images,
    )


def _if_stuck(task: Task) -> Pause | None:
    if (repeats := task.conversation.repeats) < MOST_REPEATS:
        return None
    return Pause(
        "stuck",
        f"The model has repeated itself for {repeats} calls in task {task.id}. "
        "Steer it with --tell, or resume with another --model.",
    )


def _after_answer(task: Task, call: Call, request: Request) -> Action | None:
    """None if the call is now to run."""
    if request.kind == "question":
        return FinishCall(task, call, feedback.answer(request))
    if not request.approved:
        outcome: CallOutcome = "unknown" if request.kind == "rerun" else "error"
        return FinishCall(task, call, feedback.denial(request, call.name), outcome)
    return Record([ev.AnswerUsed(number=request.number)]) if request.kind == "rerun" else None


def _after_cut_off(
    state: AgentState, task: Task, call: Call, tool: Tool | None, *, crashed: bool
) -> Action:
    """The call started and never finished. It runs again only if that is declared safe."""
    if not (tool and tool.repeatable):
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
