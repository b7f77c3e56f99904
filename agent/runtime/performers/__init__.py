"""Carry out actions. A performer has the effect, and hands its result to a decision."""

from collections.abc import Awaitable
from dataclasses import dataclass
from typing import assert_never

from agent.common import threads
from agent.common.errors import ToolError, UsageError
from agent.common.tracing import span
from agent.runtime import actions
from agent.runtime.actions import Record
from agent.runtime.decisions import after_reading_inputs, finished
from agent.runtime.event_log import EventLog
from agent.runtime.performers.commands import BackgroundPerformer, CommandPerformer
from agent.runtime.performers.protection import Protection
from agent.runtime.performers.snapshots import Snapshots
from agent.runtime.performers.steps import PlanPerformer, StepPerformer
from agent.runtime.performers.tools import ToolPerformer
from agent.runtime.plan_changes import MISSING, input_digest, revise
from agent.runtime.plan_file import outdated_members, read_items
from agent.runtime.waiting import Waiter
from agent.state import events as ev
from agent.state.events import CallFinished
from agent.state.model import Call, Stop
from agent.state.queries import withdrawn_with
from agent.state.task import Task
from agent.views.report import reported, write_report
from agent.workspace.access import Workspace

# MERGED: The actions that read or write plain files: a task's inputs, a sweep's items, and the
# report.


@dataclass(frozen=True)
class FilePerformer:
    log: EventLog
    waiter: Waiter
    workspace: Workspace
    snapshots: Snapshots

    async def start(self, task: Task) -> Record:
        names, root = () if task.is_sweep else task.definition.inputs, self.workspace.root
        confined, read = task.definition.source == "model", tuple[str, ...]()
        if names:
            hashing = threads.run(lambda: tuple(input_digest(root, n, confined) for n in names))
            read = await self.waiter.wait(hashing)
        for name, digest in zip(names, read, strict=True):
            if digest == MISSING:
                file = "file in the workspace" if confined else "file"
                text = f"Warning: no {file} matches {name}, an input of {task.parent or task.id}."
                self.log.notice_once(task.parent or text, text)
        return after_reading_inputs(self.log.state, task, read)

    async def check_inputs(self) -> Record:
        state = self.log.state
        revising = threads.run(lambda: revise(state, None, self.workspace.root))
        return Record((await self.waiter.wait(revising)).events)

    async def list_items(self, sweep: Task) -> Record:
        await self.log.sync()  # withdrawn findings are looked up in the journal
        try:
            return Record([await threads.run(lambda: self._listing(sweep))])
        except (UsageError, ToolError, ValueError) as error:
            cause = f"`foreach` cannot be used: {error}".rstrip(".")
            return Record([finished(sweep, "failed", f"{cause}.")])

    async def write_report(self, stop: Stop) -> None:
        log, writer, state = self.log, self.log.writer, self.log.state
        history = self.snapshots.current
        changes = await threads.run(lambda: reported(writer.home, state, log.redactor, history))
        await log.before_effect()
        await log.write(lambda: write_report(writer.home, writer.disk, state, stop, changes))

    def _listing(self, sweep: Task) -> ev.Swept:
        state, defined, root = self.log.state, sweep.definition, self.workspace.root
        files = [defined.foreach] if isinstance(defined.foreach, str) else []
        for name in files if defined.source == "model" else ():
            self.workspace.to_read(name)
        items = read_items(defined, state.tasks, root, self.log.redactor)
        for name in items:
            if (other := state.tasks.get(name)) and other.parent != sweep.id:
                raise ValueError(f"another task has the id {name!r}")
        # A model may write each round to the same file, and that leaves the earlier rounds good.
        read = tuple(input_digest(root, name) for name in files if defined.source == "plan")
        changed = outdated_members(state.tasks, sweep.id, items)
        withdrawn = withdrawn_with(state, set(changed), self.log.past)
        return ev.Swept(
            task_id=sweep.id, items=items, read=read, changed=changed, withdrawn=withdrawn
        )


# MERGED: Carry out actions. A performer has the effect, and hands its result to a decision.


@dataclass(frozen=True)
class Performers:
    log: EventLog
    steps: StepPerformer
    plans: PlanPerformer
    tools: ToolPerformer
    commands: CommandPerformer
    background: BackgroundPerformer
    files: FilePerformer
    protection: Protection
    snapshots: Snapshots

    async def perform(self, action: actions.Action) -> None:
        """Every action leads to a `Record` of its result. Raises that record's pause."""
        while not isinstance(action, actions.Record):
            action = await self._effect(action)
        if action.events:
            self.log.record(*action.events)
        if action.notice:
            self.log.notice(action.notice)
        if action.pause:
            raise action.pause

    async def _start(self, task: Task) -> actions.Record:
        revisions_made = self.log.state.revisions_made
        if task.job:  # a hand edit has reset the task
            await self.commands.cancel(task.job, ())
        await self.snapshots.before_task(task)
        started = await self.files.start(task)
        # Meanwhile it may have been edited or skipped, or be no longer ready.
        return started if self.log.state.revisions_made == revisions_made else actions.Record()

    async def _traced(self, call: Call, running: Awaitable[actions.Action]) -> actions.Action:
        names = {"gen_ai.tool.name": call.name, "gen_ai.tool.call.id": call.id}
        with span("execute_tool", call.name, names) as current:
            current.set_content("gen_ai.tool.call.arguments", lambda: call.arguments)
            match result := await running:
                case (
                    actions.FinishCall(text=text, outcome=outcome)
                    | actions.Record(events=[*_, CallFinished(content=text, outcome=outcome)])
                ):
                    current.set_content(
                        "gen_ai.tool.call.result", lambda: self.log.redactor.text(text)
                    )
                    if outcome != "ok":
                        current.fail(outcome)
            return result

    async def _effect(self, action: actions.Effect) -> actions.Action:
        match action:
            case actions.AskModel(task):
                await self.snapshots.after_calls()
                return await self.steps.ask_model(task)
            case actions.CallTool(task, call) if call.name == "run_command":  # its job has the span
                return await self.tools.call(task, call)
            case actions.CallTool(task, call):
                return await self._traced(call, self.tools.call(task, call))
            case actions.FinishCall():
                return await self.tools.finish(action)
            case actions.RunCommand(task, job, call):
                running = self.commands.run(task, job, call)
                return await (self._traced(call, running) if call else running)
            case actions.CheckCode():
                return await self.protection.check_code(action)
            case actions.CheckInputs():
                return await self.files.check_inputs()
            case actions.CheckCommand(task):
                result = await self.background.check(action)
                await self.protection.scan(task)
                return result
            case actions.CloseCommands(commands):
                closed = await self.background.close(commands)
                await self.protection.scan(self.log.state.tasks.get(commands[0].task_id))
                return closed
            case actions.CancelCommand(job, events):
                return await self.commands.cancel(job, events)
            case actions.Start(task):
                return await self._start(task)
            case actions.ListItems(sweep):
                return await self.files.list_items(sweep)
            case actions.PlanGoal():
                return await self.plans.plan_goal()
            case actions.Look(call):
                return await self.tools.look(call, self.steps.model.context.budget)
            case actions.EndCycle(ending, event):
                await self.files.write_report(ending)
                return actions.Record([event])
            case _:
                assert_never(action)
