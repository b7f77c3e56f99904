"""These decisions say what a model is told before a step, and what follows from its reply."""

import shlex
from collections.abc import Iterator, Mapping
from dataclasses import replace
from datetime import datetime, timedelta

from agent.common.errors import Pause
from agent.common.text import as_text, shorten
from agent.common.times import format_duration, format_time
from agent.llm import interface
from agent.llm.interface import Prompt, Reply
from agent.llm.providers import is_openai_itself
from agent.llm.schema_calls import looks_like_a_call
from agent.runtime import actions
from agent.runtime.actions import Action, CallOutcome, FinishCall, Record
from agent.runtime.decisions import approvals
from agent.runtime.decisions.commands import check_background, how_it_ended, new_job
from agent.runtime.prompts import feedback
from agent.runtime.prompts.trimming import already_seen, masks_for_images
from agent.state import events as ev
from agent.state.apply import apply
from agent.state.attempt import Attempt, Exit, Idle, InJob, InTool, Job, Sleeping
from agent.state.describe import directions_as_notes
from agent.state.model import AgentState, Call, Request, Usage
from agent.state.queries import messages_of
from agent.state.task import Task
from agent.tools import workflow
from agent.tools.declare import Tool, tools_for
from agent.tools.toolbox import Cancel, Check, CommandRequest

WARN_AT_REPEATS = 2
MOST_REPEATS = 8
MOST_IDLE_REPLIES = 5
MOST_FILTERED_REPLIES = 3
NOTABLE_GAP = timedelta(hours=1)


def before_step(state: AgentState, task: Task, now: datetime, budget: int) -> Iterator[ev.Event]:
    """Notes are appended to the conversation, so that what was sent stays the same bytes."""
    is_repeating = task.conversation.repeats >= WARN_AT_REPEATS
    if is_repeating and messages_of(state, task.id)[-1].role == "tool":
        yield ev.Prompted(task_id=task.id, text=feedback.REPEATING)
    notes = [*task.conversation.notes, *state.notes]
    if (away := now - (state.briefed_at or now)) >= NOTABLE_GAP:
        notes.append(feedback.gap_note(away, now))
        yield ev.Noted(text=notes[-1])
    if notes:
        yield ev.NotesDelivered(task_id=task.id, text=directions_as_notes(notes, budget))


def after_reply_without_calls(
    state: AgentState, task: Task, prompt: Prompt, reply: Reply
) -> Record:
    """Nudge the model, or pause if it is stuck. `state` has the reply already."""
    is_a_call_as_text = looks_like_a_call(reply.text, prompt.tools)
    text, notice = feedback.WRITTEN_AS_TEXT if is_a_call_as_text else feedback.NO_CALL, ""
    if reply.cut_off:
        text = feedback.TOO_LONG
    if reply.malformed:
        text = feedback.MALFORMED.format(reply.malformed)
        notice = f"The server could not parse the model's tool call in task {task.id}."
    events: list[ev.Event] = [ev.Prompted(task_id=task.id, text=text)]
    if (idle := task.conversation.idle_replies) >= MOST_IDLE_REPLIES:
        stuck = Pause("stuck", f"The model gave {idle} replies in a row without a tool call.")
        return Record(events, notice, stuck)
    native_is_sure = state.connection and is_openai_itself(state.connection.base_url)
    may_switch = state.options.tool_calls == "auto" and not native_is_sure
    if may_switch and (is_a_call_as_text or idle >= 2):  # some servers drop the tools silently
        events += switch_to_schema(state, "The model is not making native tool calls")
    return Record(events, notice)


def after_filtered_reply(task: Task, usage: Usage) -> Record:
    """A filtered reply is not stored, so it does not count as one that made no call."""
    told = ev.Prompted(task_id=task.id, text=feedback.FILTERED, filtered=True)
    notice = f"A content filter stopped the model's reply in task {task.id}."
    count = task.conversation.filtered_replies + 1
    stuck = _stuck(f"A content filter stopped {count} replies in a row in task {task.id}.")
    is_stuck = count >= MOST_FILTERED_REPLIES
    return Record([ev.Spent(usage=usage), told], notice, stuck if is_stuck else None)


def after_filtered_prompt(
    state: AgentState, task: Task | None, error: interface.PromptFilteredError
) -> Record:
    looks = (one for one in messages_of(state, None) if one.call_id and not task)
    if ids := [str(one.call_id) for one in looks if one.content != feedback.LOOK_FILTERED]:
        masked = ev.Masked(task_id=None, results=dict.fromkeys(ids, feedback.LOOK_FILTERED))
        return Record([masked], "A content filter refused the planner's request.")
    name, what = state.identity.id, f"task {task.id}" if task else "the plan"
    redo = task and f"--redo {shlex.join((name, task.id))} restarts the task without its steps. "
    detail = (
        f"A content filter refused the request for {what} ({error.said}). A resume sends the same "
        f"text. {redo or ''}To reword a goal, a task, a result or a --tell, edit "
        f"{name}.json. Or resume with another --model or --provider."
    )
    return Record(pause=Pause("model", detail))


def after_rejected_reasoning(state: AgentState) -> Record:
    quirks = replace(state.quirks, reasoning_after=state.calls_made)
    note = "The server refuses the stored reasoning, as after a new key or prompt; leaving it out."
    return Record([ev.QuirksLearnt(quirks=quirks, note=note)])


def after_rejected_images(state: AgentState, task: Task, error: interface.RefusedError) -> Record:
    """Send the request again without its images, which shows whether they were the cause."""
    lacks_vision = isinstance(error, interface.ImagesRejectedError) and not state.quirks.vision
    why = feedback.NO_VISION if lacks_vision else feedback.IMAGE_REFUSED.format(error.said)
    messages = messages_of(state, task.id)
    results = masks_for_images(messages, why)
    if not lacks_vision:
        results |= masks_for_images(already_seen(messages), feedback.IMAGE_REMOVED)
    events: list[ev.Event] = [ev.Masked(task_id=task.id, results=results)]
    if lacks_vision:
        events.append(ev.QuirksLearnt(quirks=replace(state.quirks, vision=False)))
    return Record(events, f"A request with images was refused ({error.said}); leaving them out.")


def after_rejected_tools(state: AgentState) -> Record:
    why = "The model has no native tool calls"
    if state.options.tool_calls == "native":
        return Record(pause=Pause("model", f"{why}. Try --tool-calls auto."))
    return Record(switch_to_schema(state, why))


def too_large(state: AgentState) -> Record:
    """A learnt limit is forgotten, so that a resume finds out whether it has been raised."""
    forgotten = [ev.QuirksLearnt(quirks=replace(state.quirks, window=None))]
    detail = (
        "The request does not fit the model's context, however much is left out. Use a model with "
        "a larger window, or shorten the instructions or the list of tools."
    )
    return Record(forgotten if state.quirks.window else (), pause=Pause("model", detail))


def switch_to_schema(state: AgentState, why: str) -> list[ev.Event]:
    if state.quirks.schema_calls:
        return []
    quirks = replace(state.quirks, schema_calls=True)
    return [ev.QuirksLearnt(quirks=quirks, note=f"{why}; using JSON-schema tool calling.")]


def next_for_calls(
    state: AgentState, task: Task, calls: list[Call], now: datetime, tools: Mapping[str, Tool]
) -> Action:
    """Take a reply's calls in order. Each is requested, approved, started and finished in turn."""
    tools = tools_for(task, tools)
    call, tool = calls[0], tools.get(calls[0].name)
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
    return actions.CallTool(task, call)


def after_inline_call(
    state: AgentState, task: Task, call: Call, result: object, now: datetime
) -> Action:
    """An inline tool has no effect of its own: it returns what is to happen."""
    match result:
        case CommandRequest() if is_out_of_time(task):
            return FinishCall(task, call, feedback.OUT_OF_TIME, "error")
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
    """The job of a `run_command` call has ended. `output` is an excerpt already."""
    how, output = how_it_ended(exit, job), feedback.command_output(output)
    output = approvals.with_sandbox_note(state, job, exit, output)
    text = f"{how}\n{output}"
    outcome: CallOutcome = "ok" if exit.succeeded else "error"
    if exit.cut_off:
        text, outcome = f"{feedback.UNKNOWN.format('the command')} It {how}.\n{output}", "unknown"
    elif exit.ended_early:
        text, outcome = f"{text.rstrip()}\n{feedback.PARTLY_DONE}", "unknown"
    return after_result(state, FinishCall(task, call, text, outcome, exit.seconds))


def after_result(state: AgentState, result: FinishCall) -> Record:
    """A model that repeats itself is paused after the result, so a resume gives it another step."""
    finished = _finished(result)
    task, pause = result.task, None
    if task.conversation.repeats + 1 >= MOST_REPEATS:
        repeats = apply(state, finished).tasks[task.id].conversation.repeats
        if repeats >= MOST_REPEATS:
            pause = _stuck(f"The model has repeated itself for {repeats} calls in task {task.id}.")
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


def _stuck(why: str) -> Pause:
    return Pause("stuck", f"{why} Steer it with --tell, or resume with another --model.")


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
