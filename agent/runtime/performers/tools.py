"""Call a tool. Its start is on disk before it runs, so a crash never repeats it silently."""

import asyncio
import hashlib
import json
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import ValidationError

from agent.common import threads
from agent.common.errors import ToolError, explain
from agent.common.text import as_text, shorten
from agent.runtime.actions import Action, CallOutcome, FinishCall, Record
from agent.runtime.decisions import approvals
from agent.runtime.decisions.calls import after_inline_call, after_result, time_left
from agent.runtime.decisions.planning import refusal_to_look
from agent.runtime.event_log import EventLog
from agent.runtime.performers.protection import Protection
from agent.runtime.performers.snapshots import Snapshots
from agent.runtime.prompts import feedback
from agent.runtime.waiting import Waiter
from agent.state import events as ev
from agent.state.model import Call, Request
from agent.state.queries import WRITING
from agent.state.stopping import Interrupted, OutOfTimeError
from agent.state.task import Definition, Task
from agent.tools.context import EXCERPT, BuiltinContext, Excerpt, Outputs, OutputType
from agent.tools.declare import CutOffError, Tool, ToolContext, error_text, invoke, result_text
from agent.tools.file_text import file_to_change
from agent.tools.images import Illustrated, stored_images
from agent.workspace.access import Workspace


class _Result(NamedTuple):
    text: str
    outcome: CallOutcome = "ok"
    images: tuple[str, ...] = ()
    is_excerpt: bool = False


@dataclass(frozen=True)
class ToolPerformer:
    log: EventLog
    waiter: Waiter
    tools: Mapping[str, Tool]
    workspace: Workspace
    outputs: Outputs
    protection: Protection
    snapshots: Snapshots
    deps: object
    output_type: OutputType | None

    async def call(self, task: Task, call: Call) -> Action:
        tool = self.tools[call.name]
        if isinstance(arguments := await self._valid_arguments(task, call, tool), str):
            return FinishCall(task, call, arguments, "error")
        if tool.inline:
            return self._call_inline(task, call, tool, arguments)
        if tool.is_built_in and tool.name not in WRITING:
            return await self._call(task, call, tool, arguments)
        try:
            file = await self._file_to_change(arguments["path"]) if tool.is_built_in else None
            if file and (request := await self._before_writing(task, call, file)):
                trial = arguments | {"context": replace(arguments["context"], dry_run=True)}
                tried = await self._invoke(tool, trial)  # nobody is asked about a failing call
                if tried.outcome == "error":
                    return FinishCall(task, call, tried.text, "error")
                return Record(approvals.request_events(self.log.state, request))
            if not tool.is_built_in:
                await self.snapshots.before_any_change(task)
            result = await self._call(task, call, tool, arguments)
        finally:
            self.snapshots.has_written(task)
        await (self.protection.scan_scripts if tool.is_built_in else self.protection.scan)(task)
        return result

    async def look(self, call: Call, budget: int) -> Record:
        """It only reads, so its start needs no record."""
        state = self.log.state
        if not (text := refusal_to_look(state, call, self.tools, budget)):
            tool, goal = self.tools[call.name], state.goals[state.goals_planned]
            planning = Task(Definition(id="plan", description=shorten(goal, 100)))
            if isinstance(arguments := await self._valid_arguments(planning, call, tool), str):
                text = arguments
            else:
                text = (await self.waiter.wait(self._invoke(tool, arguments))).text
        return Record([ev.Looked(call_id=call.id, name=call.name, content=await self._clip(text))])

    async def _valid_arguments(self, task: Task, call: Call, tool: Tool) -> dict[str, Any] | str:
        """Or what is wrong with them."""
        try:
            arguments = tool.validate(await self._arguments(call))
        except ValidationError as error:
            return feedback.BAD_ARGUMENTS.format(call.name, explain(error))
        except Exception as error:  # the arguments' file is damaged, or a user's validator broke
            return feedback.UNREADABLE_ARGUMENTS.format(error)
        contexts = {name: self._context(kind, task, call) for name, kind in tool.injected.items()}
        return arguments | contexts

    async def finish(self, result: FinishCall) -> Record:
        changes = [await self._with_excerpts(event) for event in result.changes]
        text = result.text if result.is_excerpt else await self._clip(result.text)
        return after_result(self.log.state, replace(result, text=text, changes=changes))

    async def _file_to_change(self, given: str) -> Path | None:
        return await threads.run(lambda: file_to_change(self.workspace, given))

    async def _before_writing(self, task: Task, call: Call, file: Path) -> Request | None:
        """Store the file's content. Where that cannot be done, return the request for approval."""
        path, name = str(file.relative_to(self.workspace.root)), self.workspace.name_of(file)
        cause = await self.snapshots.before_writing(task, path)
        if task.definition.role == "chat":
            cause = "a chat keeps no file history"
        if not (cause and _has_content(file)):
            return None
        state, scope = self.log.state, f"changing {name}"
        if scope in state.always_allowed or any(one.call_id == call.id for one in state.requests):
            return None
        loss = f"What {name} holds now cannot be restored afterwards ({cause})."
        if state.options.yes:
            self.log.notice_once(scope, f"{loss} --yes lets {call.name} change it.")
            return None
        question, subject = f"{loss} Change it?", f"{call.name}({as_text(call.arguments)})"
        return approvals.request("call", task, question, subject, call=call, scope=scope)

    async def _call(self, task: Task, call: Call, tool: Tool, arguments: dict[str, Any]) -> Action:
        log = self.log
        log.record(ev.CallStarted(task_id=task.id, call_id=call.id, name=call.name))
        try:
            await log.before_effect()
            self.waiter.stop.check()
        except (Interrupted, asyncio.CancelledError):
            log.record(ev.CallAbandoned(task_id=task.id, name=call.name, began=False))
            raise
        began, running = time.monotonic(), self._invoke(tool, arguments)
        grace = f"Stopping. {call.name} has {{seconds}} s to finish."
        try:
            result = await self.waiter.wait(running, grace=grace, timeout=time_left(task))
        except (Interrupted, asyncio.CancelledError):
            log.record(ev.CallAbandoned(task_id=task.id, name=call.name))
            fate = "it runs again on resume" if tool.repeatable else "outcome unknown"
            log.notice(f"{call.name} was cut off: {fate}.")
            raise
        except CutOffError as error:  # it stays on record as started, just as after a crash
            return Record(notice=str(error))
        except OutOfTimeError:
            result = _Result(feedback.TIMED_OUT.format(call.name), "unknown")
        seconds = time.monotonic() - began
        text, outcome, images, is_excerpt = result
        return FinishCall(task, call, text, outcome, seconds, images=images, is_excerpt=is_excerpt)

    async def _invoke(self, tool: Tool, arguments: dict[str, Any]) -> _Result:
        try:
            if isinstance(returned := await invoke(tool.function, arguments), Illustrated):
                return await threads.run_to_end(
                    lambda: self._with_images(returned), keep_result=True
                )
            text = result_text(returned, self.log.redactor)
            return _Result(text, is_excerpt=isinstance(returned, Excerpt))
        except CutOffError:
            raise
        except (Exception, asyncio.CancelledError) as error:
            if not isinstance(error, ToolError | asyncio.CancelledError):
                self.log.logger.warning("tool_raised", tool=tool.name, exc_info=True)
            return _Result(error_text(error), "error")

    def _with_images(self, returned: Illustrated) -> _Result:
        if self.log.state.quirks.vision is False:
            return _Result(f"{returned.text}\n{feedback.NO_VISION}".lstrip())
        text, references = stored_images(self.outputs, returned)
        return _Result(text, images=references)

    def _call_inline(self, task: Task, call: Call, tool: Tool, arguments: dict[str, Any]) -> Action:
        try:
            result = tool.function(**arguments)
        except (ToolError, ValueError, ArithmeticError, RecursionError) as error:
            if not isinstance(error, ToolError):  # a bug, which every resume would meet again
                self.log.logger.warning("tool_raised", tool=call.name, exc_info=True)
            return FinishCall(task, call, error_text(error), "error")
        return after_inline_call(self.log.state, task, call, result, self.waiter.clock.now())

    async def _arguments(self, call: Call) -> dict[str, Any]:
        if path := call.stored and self.outputs.path_of(call.stored):
            stored: dict[str, Any] = await threads.run(lambda: json.loads(path.read_bytes()))
            return stored
        return call.arguments

    def _context(self, kind: type, task: Task, call: Call) -> object:
        state, redactor = self.log.state, self.log.redactor
        if kind is BuiltinContext:
            task = state.tasks.get(task.id) or task
            return BuiltinContext(
                state, task, self.workspace, self.outputs, redactor, self.output_type, self.log.past
            )
        identity = state.identity
        key = hashlib.sha256(f"{identity.nonce} {call.id} {call.name} {call.arguments}".encode())
        return ToolContext(self.workspace.root, identity.user, key.hexdigest()[:32], self.deps)

    async def _with_excerpts(self, event: ev.Event) -> ev.Event:
        match event:
            case ev.FindingStored(value=value) if len(text := as_text(value)) > EXCERPT:
                return event.model_copy(update={"value": await self._clip(text)})
            case ev.EndingProposed(ending=ending):
                ending = replace(ending, result=await self._clip(ending.result))
                return ev.EndingProposed(task_id=event.task_id, ending=ending)
        return event

    async def _clip(self, text: str) -> str:
        limit = self.outputs.limit
        if len(text) <= limit:
            return text
        try:
            return await threads.run_to_end(lambda: self.outputs.clip(text), keep_result=True)
        except OSError as error:  # the result matters more than its full text
            start = self.log.redactor.text(text[: 2 * limit])[:limit]
            return f"{start}\n[The rest could not be saved: {error.strerror}]"


def _has_content(file: Path) -> bool:
    with suppress(OSError):
        return file.stat().st_size > 0
    return False
