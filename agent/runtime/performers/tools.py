"""Call a tool. Its start is on disk before it runs, so a crash never repeats it silently.

`next_action` chooses the call, from a reply that `steps.py` has recorded. `call_tool` runs it, and
`finish_call` hands the result to `after_result`.
"""

import asyncio
import hashlib
import inspect
import json
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from agent.common import threads
from agent.common.containment import call_back
from agent.common.errors import NotCalledError, ToolError, explain
from agent.common.text import as_text, shorten
from agent.common.tracing import span
from agent.runtime.actions import Action, FinishCall, Record
from agent.runtime.decisions import after_inline_call, after_result, approvals, time_left
from agent.runtime.decisions.goals import refusal_to_look
from agent.runtime.performers import RunContext
from agent.runtime.prompts import feedback
from agent.state import events as ev
from agent.state.model import Call, Request
from agent.state.queries import WRITING
from agent.state.stopping import Interrupted, OutOfTimeError
from agent.state.task import Definition, Task
from agent.tools.context import EXCERPT, BuiltinContext, Excerpt
from agent.tools.declare import CutOffError, ToolContext, cut_off, error_text, result_text
from agent.tools.documents import MissingExtraError
from agent.tools.file_text import file_to_change
from agent.tools.images import Illustrated, stored_images
from agent.tools.web import fetch_url


async def call_tool(run: RunContext, task: Task, call: Call) -> Action:
    invocation = _Invocation(run, task, call)
    return await invocation.prepare() or await invocation.perform()


async def finish_call(run: RunContext, result: FinishCall) -> Record:
    changes = [await _with_excerpts(run, event) for event in result.changes]
    text = result.text if result.is_excerpt else await _clip(run, result.text)
    return after_result(run.state, replace(result, text=text, changes=changes))


async def look(run: RunContext, call: Call) -> Record:
    """Run a call that is made before planning. It only reads, so its start needs no record."""
    state = run.state
    if not (text := refusal_to_look(state, call, run.tools, run.model.context.budget)):
        goal = shorten(state.goals[state.goals_planned], 100)
        invocation = _Invocation(run, Task(Definition(id="plan", description=goal)), call)
        text = (await invocation.prepare() or await run.waiter.wait(invocation.result())).text
    return Record([ev.Looked(call_id=call.id, name=call.name, content=await _clip(run, text))])


async def traced(run: RunContext, call: Call, running: Awaitable[Action]) -> Action:
    names = {"gen_ai.tool.name": call.name, "gen_ai.tool.call.id": call.id}
    with span("execute_tool", call.name, names) as current:
        current.set_content("gen_ai.tool.call.arguments", lambda: call.arguments)
        match result := await running:
            case (
                FinishCall(text=text, outcome=outcome)
                | Record(events=[*_, ev.CallFinished(content=text, outcome=outcome)])
            ):
                current.set_content("gen_ai.tool.call.result", lambda: run.log.redactor.text(text))
                if outcome != "ok":
                    current.fail(outcome)
        return result


class _Invocation:
    """An invocation takes one call of a tool from its arguments to its result."""

    def __init__(self, run: RunContext, task: Task, call: Call) -> None:
        self._run, self._task, self._call, self._tool = run, task, call, run.tools[call.name]
        self._arguments: dict[str, Any] = {}

    async def prepare(self) -> FinishCall | None:
        """Read and validate the arguments. If they cannot be used, return the call's failure."""
        call, tool, given = self._call, self._tool, self._call.arguments
        try:
            if path := call.stored and self._run.outputs.path_of(call.stored):
                given = await threads.run(lambda: json.loads(path.read_bytes()))
            valid = tool.validate(given)
        except ValidationError as error:
            return self._failure(feedback.BAD_ARGUMENTS.format(call.name, explain(error)))
        except Exception as error:  # the arguments' file is damaged, or a user's validator broke
            return self._failure(feedback.UNREADABLE_ARGUMENTS.format(error))
        contexts = {name: self._context(kind) for name, kind in tool.injected.items()}
        self._arguments = valid | contexts
        return None

    async def perform(self) -> Action:
        """Run the tool. The file history and the protected files follow what it may change."""
        run, task, tool = self._run, self._task, self._tool
        if tool.inline:
            return self._run_inline()
        if tool.is_built_in and tool.name not in WRITING:
            return await self._run_journaled()
        try:
            if not tool.is_built_in:
                await run.snapshots.before_any_change(task)
            elif request := await self._before_writing():
                # Nobody is asked about a call that would fail.
                tried = await self.result(context=replace(self._arguments["context"], dry_run=True))
                if tried.outcome == "error":
                    return tried
                return Record(approvals.request_events(run.state, request))
            result = await self._run_journaled()
        finally:
            run.snapshots.has_written(task)
        await (run.protection.scan_scripts if tool.is_built_in else run.protection.scan)(task)
        return result

    async def result(self, **overrides: object) -> FinishCall:
        """Call the tool's function, and turn what it returns or raises into text."""
        try:
            returned = await _invoke(self._tool.function, self._arguments | overrides)
            if isinstance(returned, Illustrated):
                return await threads.run_to_end(
                    lambda: self._with_images(returned), keep_result=True
                )
            text = result_text(returned, self._run.log.redactor)
            return FinishCall(
                self._task, self._call, text, is_excerpt=isinstance(returned, Excerpt)
            )
        except (CutOffError, NotCalledError):
            raise
        except (Exception, asyncio.CancelledError) as error:
            return self._raised(error)

    async def _run_journaled(self) -> Action:
        run, log, task, call = self._run, self._run.log, self._task, self._call
        writes = self._tool.function is not fetch_url
        log.record(
            ev.CallStarted(task_id=task.id, call_id=call.id, name=call.name, may_write=writes)
        )
        try:
            await log.before_effect()
            run.stop.check()
        except (Interrupted, asyncio.CancelledError):
            log.record(ev.CallAbandoned(task_id=task.id, name=call.name, began=False))
            raise
        began, grace = time.monotonic(), f"Stopping. {call.name} has {{seconds}} s to finish."
        try:
            result = await run.waiter.wait(self.result(), grace=grace, timeout=time_left(task))
        except (Interrupted, asyncio.CancelledError):
            log.record(ev.CallAbandoned(task_id=task.id, name=call.name))
            can_repeat = self._tool.can_repeat(call.arguments)
            fate = "it runs again on resume" if can_repeat else "outcome unknown"
            log.notice(f"{call.name} was cut off: {fate}.")
            raise
        except CutOffError as error:  # it stays on record as started, just as after a crash
            return Record(notice=str(error))
        except NotCalledError:
            log.record(ev.CallAbandoned(task_id=task.id, name=call.name, began=False))
            raise
        except OutOfTimeError:
            result = FinishCall(task, call, feedback.TIMED_OUT.format(call.name), "unknown")
        return replace(result, seconds=time.monotonic() - began)

    def _run_inline(self) -> Action:
        run = self._run
        try:
            returned = self._tool.function(**self._arguments)
        except (ToolError, ValueError, ArithmeticError, RecursionError) as error:
            return self._raised(error)  # even a bug, since every resume would meet it again
        return after_inline_call(run.state, self._task, self._call, returned, run.clock.now())

    async def _before_writing(self) -> Request | None:
        """Store the file's content. Where that cannot be done, return the request for approval."""
        run, task, call, workspace = self._run, self._task, self._call, self._run.workspace
        file = await threads.run(lambda: file_to_change(workspace, self._arguments["path"]))
        if not file:
            return None
        path, name = str(file.relative_to(workspace.root)), workspace.name_of(file)
        cause = await run.snapshots.before_writing(task, path)
        if task.definition.role == "chat":
            cause = "a chat keeps no file history"
        if not (cause and _has_content(file)):
            return None
        state, scope = run.state, f"changing {name}"
        if scope in state.always_allowed or any(one.call_id == call.id for one in state.requests):
            return None
        loss = f"What {name} holds now cannot be restored afterwards ({cause})."
        if state.options.yes:
            run.log.notice_once(scope, f"{loss} --yes lets {call.name} change it.")
            return None
        question, subject = f"{loss} Change it?", f"{call.name}({as_text(call.arguments)})"
        return approvals.request("call", task, question, subject, call=call, scope=scope)

    def _context(self, kind: type) -> object:
        run, log, state, call = self._run, self._run.log, self._run.state, self._call
        if kind is BuiltinContext:
            task, output_type = state.tasks.get(self._task.id) or self._task, run.setup.output_type
            return BuiltinContext(
                state,
                task,
                run.workspace,
                run.outputs,
                log.redactor,
                output_type,
                log.past,
                run.setup.given.settings.variables,
            )
        identity, deps = state.identity, run.setup.given.deps
        key = hashlib.sha256(f"{identity.nonce} {call.id} {call.name} {call.arguments}".encode())
        return ToolContext(run.workspace.root, identity.user, key.hexdigest()[:32], deps)

    def _with_images(self, returned: Illustrated) -> FinishCall:
        if self._run.state.quirks.vision is False:
            text, references = f"{returned.text}\n{feedback.NO_VISION}".lstrip(), tuple[str, ...]()
        else:
            text, references = stored_images(self._run.outputs, returned)
        return FinishCall(self._task, self._call, text, images=references)

    def _raised(self, error: BaseException) -> FinishCall:
        if isinstance(error, MissingExtraError):
            self._run.log.notice_once("extra", str(error))
        if not isinstance(error, ToolError | asyncio.CancelledError):
            self._run.log.logger.warning("tool_raised", tool=self._tool.name, exc_info=True)
        return self._failure(error_text(error))

    def _failure(self, text: str) -> FinishCall:
        return FinishCall(self._task, self._call, text, "error")


async def _invoke(function: Callable[..., Any], arguments: dict[str, Any]) -> object:
    """Call a tool's function, and note it in `cut_off` if a cancellation may leave it running."""
    returned: Future[None] = Future()

    def call() -> object:
        try:
            return function(**arguments)
        finally:
            returned.set_result(None)

    try:
        return await call_back(call, may_block=not inspect.iscoroutinefunction(function))
    except asyncio.CancelledError:
        if (task := asyncio.current_task()) and task.cancelling():
            # Nothing says when the threads or processes of an async tool have ended.
            cut_off.add(None if returned.done() else returned)
            returned.add_done_callback(cut_off.discard)
        raise


def _has_content(file: Path) -> bool:
    with suppress(OSError):
        return file.stat().st_size > 0
    return False


async def _with_excerpts(run: RunContext, event: ev.Event) -> ev.Event:
    match event:
        case ev.FindingStored(value=value) if len(text := as_text(value)) > EXCERPT:
            return event.model_copy(update={"value": await _clip(run, text)})
        case ev.EndingProposed(ending=ending):
            ending = replace(ending, result=await _clip(run, ending.result))
            return ev.EndingProposed(task_id=event.task_id, ending=ending)
    return event


async def _clip(run: RunContext, text: str) -> str:
    limit = run.outputs.limit
    if len(text) <= limit:
        return text
    try:
        return await threads.run_to_end(lambda: run.outputs.clip(text), keep_result=True)
    except OSError as error:  # the result matters more than its full text
        start = run.log.redactor.text(text[: 2 * limit])[:limit]
        return f"{start}\n[The rest could not be saved: {error.strerror}]"
