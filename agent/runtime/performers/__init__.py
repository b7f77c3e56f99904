"""Carry out actions. A performer has the effect, and hands its result to a decision."""

from collections.abc import Awaitable
from dataclasses import dataclass
from typing import assert_never

from agent.runtime import actions
from agent.runtime.event_log import EventLog
from agent.runtime.performers.background import BackgroundPerformer
from agent.runtime.performers.commands import CommandPerformer
from agent.runtime.performers.files import FilePerformer
from agent.runtime.performers.planning import PlanPerformer
from agent.runtime.performers.protection import Protection
from agent.runtime.performers.snapshots import Snapshots
from agent.runtime.performers.steps import StepPerformer
from agent.runtime.performers.tools import ToolPerformer
from agent.state.events import CallFinished
from agent.state.model import Call
from agent.state.task import Task
from agent.tracing import span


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
                        "gen_ai.tool.call.result", lambda: self.log.cleaner.text(text)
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
                return await self.tools.look(call, self.steps.model.context.room)
            case actions.EndCycle(ending, event):
                await self.files.write_report(ending)
                return actions.Record([event])
            case _:
                assert_never(action)
