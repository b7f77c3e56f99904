"""Carry out a reply's tool calls in order. Requested, approved, started and finished stay apart."""

import asyncio
import hashlib
import json
import time
from datetime import datetime, timedelta
from typing import Any, Literal

from pydantic import ValidationError

from agent.errors import Pause, explain
from agent.runtime.approvals import MOST_CRASHES, asking, command_request, is_permitted
from agent.runtime.commands import await_job, how_it_ended, start_job
from agent.runtime.session import OutOfTimeError, Session
from agent.runtime.steps import check_for_a_loop
from agent.state import directions
from agent.state import events as ev
from agent.state.clean import as_text
from agent.state.durations import format_duration, format_time
from agent.state.model import Call, Job, Task, Work
from agent.stopping import GRACE_SECONDS, Interrupted
from agent.tools.context import BuiltinContext
from agent.tools.declare import CutOffError, Tool, ToolContext, ToolError
from agent.tools.invoke import error_text, invoke, result_text
from agent.tools.workflow import Change, Command, Question, Wait

UNKNOWN = (
    "outcome unknown: {what} was cut off, and may or may not have taken effect. "
    "It was not run again. Find out what it did before you repeat it."
)
PARTLY_DONE = "outcome unknown: it did not finish, and may have done any part of its work."
NOT_COMPLETE = (
    "The task has not ended, since this call came after mark_task_complete and did not succeed. "
    "Deal with that, then end the task again."
)
OUT_OF_TIME = "Error: the task has timed out, so this call was not made."


async def advance_calls(session: Session, task: Task, work: Work, calls: list[Call]) -> None:
    call = calls[0]
    if work.job:
        return await _collect(session, task, call, work.job)
    if work.wake_at:
        return _wake(session, task, call, work.wake_at)
    if work.call in ("started", "abandoned"):
        return _settle_cut_off(session, task, work, call)
    for waiting in calls if work.call == "new" else ():  # all at once, to be answered together
        _ask_if_gated(session, task, waiting)
    if requests := [request for request in session.state.requests if request.call_id == call.id]:
        request = requests[-1]
        if request.approved is None:
            return None
        if request.kind == "question":
            said = request.reason or ("Yes." if request.approved else "No.")
            said = directions.excerpt(said, session.outputs.limit)
            return _finish(
                session,
                task,
                call,
                f"The person {'answered' if request.approved else 'declined'}: {said}",
            )
        if not request.approved:
            earlier = UNKNOWN.format(what=call.name) if request.kind == "rerun" else ""
            text = (
                f"The person denied this call. {_clip(session, request.reason)} {earlier}".strip()
            )
            return _finish(session, task, call, text, "unknown" if earlier else "error")
        if request.kind == "rerun":
            return session.record(ev.AnswerUsed(number=request.number))
    if requests or work.call == "again":
        _wait_for_its_tool(session, call)
    try:
        tool, arguments = _resolve(session, call)
    except ToolError as error:
        return _finish(session, task, call, error_text(error), "error")
    arguments |= _injected(session, task, call, tool)
    if tool.inline:
        return _run_inline(session, task, call, tool, arguments)
    if is_out_of_time(task):
        return _finish(session, task, call, OUT_OF_TIME, "error")
    return await _run(session, task, call, tool, arguments)


def time_left(task: Task) -> float | None:
    return task.timeout and max(task.timeout - (task.work.seconds if task.work else 0), 0.001)


def is_out_of_time(task: Task) -> bool:
    return bool(task.timeout and task.work and task.work.seconds >= task.timeout)


def _wait_for_its_tool(session: Session, call: Call) -> None:
    """A call that is due to run is not dropped because a resume lacks its function."""
    if call.name not in session.tools and call.name not in session.state.options.without:
        raise Pause(
            "tool",
            f"A call of {call.name} is due to run, and this run has no such tool. Resume with the "
            f"tool, as it was given before, or drop the call with --without {call.name}.",
        )


def _resolve(session: Session, call: Call) -> tuple[Tool, dict[str, Any]]:
    if (tool := session.tools.get(call.name)) is None:
        raise ToolError(f"there is no tool {call.name}. The tools are: {', '.join(session.tools)}.")
    if call.fault:
        raise ToolError(f"{call.fault}, so the tool was not run. Call it again.")
    try:
        stored = call.stored and session.outputs.path_of(call.stored)
        return tool, tool.validate(json.loads(stored.read_bytes()) if stored else call.arguments)
    except ValidationError as error:
        raise ToolError(f"bad arguments for {call.name}: {explain(error)}") from None
    except Exception as error:  # their file is damaged, or a validator of the user's broke
        raise ToolError(f"the arguments could not be read ({error!r}). Call it again.") from None


def _ask_if_gated(session: Session, task: Task, call: Call) -> None:
    state, tool = session.state, session.tools.get(call.name)
    if not (tool and tool.approval) or any(r.call_id == call.id for r in state.requests):
        return
    try:
        _, arguments = _resolve(session, call)
    except ToolError:
        return  # it will not run
    if call.name == "run_command":
        fields = command_request(state, arguments["command"])
    elif is_permitted(state, call.name):
        fields = None
    else:
        whole = f" (shortened; all of it is in {call.stored})" if call.stored else ""
        question = f"Call this tool?\n{call.name}({as_text(call.arguments)}){whole}"
        fields = {"question": question, "scope": call.name}
    if fields:
        session.record(asking(state, kind="call", task_id=task.id, call_id=call.id, **fields))


def _injected(session: Session, task: Task, call: Call, tool: Tool) -> dict[str, object]:
    if not tool.injected:
        return {}
    identity = session.state.identity
    key = hashlib.sha256(f"{identity.nonce} {call.id} {call.name} {call.arguments}".encode())
    values = {
        BuiltinContext: BuiltinContext(
            session.state,
            task,
            session.workspace,
            session.outputs,
            session.ledger.cleaner,
            session.past,
        ),
        ToolContext: ToolContext(session.root, identity.user, key.hexdigest()[:32]),
    }
    return {name: values[kind] for name, kind in tool.injected.items()}


def _run_inline(
    session: Session, task: Task, call: Call, tool: Tool, arguments: dict[str, Any]
) -> None:
    try:
        result = tool.function(**arguments)
    except ToolError as error:
        return _finish(session, task, call, error_text(error), "error")
    except (ValueError, ArithmeticError, RecursionError) as error:  # every resume would meet it
        session.ledger.log.warning("tool_raised", tool=call.name, exc_info=True)
        return _finish(session, task, call, error_text(error), "error")
    if isinstance(result, Command) and is_out_of_time(task):
        return _finish(session, task, call, OUT_OF_TIME, "error")
    if isinstance(result, Command):
        timeout = min(filter(None, (result.timeout, time_left(task))), default=None)
        return start_job(session, task, result.line, timeout)
    if isinstance(result, Question):
        fields = {"task_id": task.id, "call_id": call.id, "question": result.text}
        return session.record(asking(session.state, kind="question", **fields))
    if isinstance(result, Wait):
        wake_at = session.backends.clock.now() + timedelta(seconds=result.seconds)
        return session.record(
            ev.WaitStarted(task_id=task.id, wake_at=wake_at, seconds=result.seconds)
        )
    if isinstance(result, Change):
        session.record(*result.events)
        result = result.text
    return _finish(session, task, call, session.outputs.clip(result))


async def _run(
    session: Session, task: Task, call: Call, tool: Tool, arguments: dict[str, Any]
) -> None:
    async def outcome() -> tuple[str, Literal["ok", "error"]]:
        try:
            return result_text(await invoke(tool.function, arguments), session.ledger.cleaner), "ok"
        except CutOffError:
            raise
        except (Exception, asyncio.CancelledError) as error:
            if not isinstance(error, ToolError | asyncio.CancelledError):
                session.ledger.log.warning("tool_raised", tool=call.name, exc_info=True)
            return error_text(error), "error"

    session.record(ev.CallStarted(task_id=task.id, call_id=call.id, name=call.name))
    session.ledger.before_effect()
    began = time.monotonic()
    grace = f"Stopping. {call.name} has {GRACE_SECONDS} s to finish."
    try:
        text, how = await session.attend(outcome(), grace=grace, timeout=time_left(task))
    except (Interrupted, asyncio.CancelledError):
        session.record(ev.CallAbandoned(task_id=task.id, name=call.name))
        fate = "it runs again on resume" if tool.repeatable else "outcome unknown"
        session.ledger.notice(f"{call.name} was cut off: {fate}.")
        raise
    except CutOffError as error:  # it stays on record as started, just as after a crash
        return session.ledger.notice(str(error))
    except OutOfTimeError:
        text = f"{UNKNOWN.format(what=call.name)} It timed out, and may still be running."
        return _finish(session, task, call, text, "unknown", time.monotonic() - began)
    return _finish(session, task, call, _clip(session, text), how, time.monotonic() - began)


def _wake(session: Session, task: Task, call: Call, due: datetime) -> None:
    now = session.backends.clock.now()
    late = (now - due).total_seconds()
    lateness = f", {format_duration(late)} late" if late >= 2 else ""
    if lateness:
        session.ledger.notice(f"Woke{lateness}.")
    _finish(session, task, call, f"The wait is over{lateness}. It is {format_time(now)}.")


def _clip(session: Session, text: str) -> str:
    try:
        return session.outputs.clip(text)
    except OSError as error:  # the result matters more than its full text
        start = session.ledger.cleaner.text(text[: 2 * session.outputs.limit])
        return f"{start[: session.outputs.limit]}\n[The rest could not be saved: {error.strerror}]"


async def _collect(session: Session, task: Task, call: Call, job: Job) -> None:
    exit = await await_job(session, task, job)
    output = await session.jobs.output(job, exit, session.outputs.limit)
    if exit.cut_off:
        text = f"{UNKNOWN.format(what='the command')} It {how_it_ended(exit, job)}.\n{output}"
        return _finish(session, task, call, text, "unknown", exit.seconds)
    text = f"{how_it_ended(exit, job)}\n{output}"
    if exit.ended_early:
        text = f"{text.rstrip()}\n{PARTLY_DONE}"
        return _finish(session, task, call, text, "unknown", exit.seconds)
    return _finish(session, task, call, text, "ok" if exit.succeeded else "error", exit.seconds)


def _settle_cut_off(session: Session, task: Task, work: Work, call: Call) -> None:
    tool = session.tools.get(call.name)
    if not (tool and tool.repeatable):
        return _finish(session, task, call, UNKNOWN.format(what=call.name), "unknown")
    crashed = work.call == "started"
    held = work.crashes + crashed >= MOST_CRASHES
    session.record(ev.CutOff(task_id=task.id, what=call.name, crashed=crashed, repeating=not held))
    if held:
        question = (
            f"The process or its connection died {MOST_CRASHES} times in this call, so it is held. "
            "Try it again?\n"
            f"{call.name}({as_text(call.arguments)})"
        )
        session.record(
            asking(session.state, kind="rerun", task_id=task.id, call_id=call.id, question=question)
        )
    return None


def _finish(
    session: Session,
    task: Task,
    call: Call,
    content: str,
    outcome: Literal["ok", "error", "unknown"] = "ok",
    seconds: float = 0,
) -> None:
    work = session.state.tasks[task.id].work
    if outcome != "ok" and work and work.is_completing:
        content = f"{content.rstrip()}\n{NOT_COMPLETE}"
    session.record(
        ev.CallFinished(
            task_id=task.id,
            call_id=call.id,
            name=call.name,
            content=content,
            outcome=outcome,
            seconds=round(seconds, 3),
        )
    )
    check_for_a_loop(session, task)
