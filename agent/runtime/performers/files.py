"""The actions that read or write plain files: a task's inputs, a sweep's items, and the report."""

from dataclasses import dataclass

from agent import threads
from agent.errors import ToolError, UsageError
from agent.plan import inputs
from agent.plan.changes import revise
from agent.plan.sweeps import outdated_members, read_items
from agent.runtime.actions import Record
from agent.runtime.decisions.endings import finished
from agent.runtime.decisions.tasks import after_reading_inputs
from agent.runtime.event_log import EventLog
from agent.runtime.performers.snapshots import Snapshots
from agent.runtime.waiter import Waiter
from agent.state import events as ev
from agent.state.dependencies import withdrawn_with
from agent.state.model import Stop
from agent.state.task import Task
from agent.tools.workspace import Workspace
from agent.views.changes import reported
from agent.views.markdown import write_report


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
            hashing = threads.run(lambda: tuple(inputs.digest(root, n, confined) for n in names))
            read = await self.waiter.wait(hashing)
        for name, digest in zip(names, read, strict=True):
            if digest == inputs.MISSING:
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
        changes = await threads.run(lambda: reported(writer.home, state, log.cleaner, history))
        await log.before_effect()
        await log.write(lambda: write_report(writer.home, writer.disk, state, stop, changes))

    def _listing(self, sweep: Task) -> ev.Swept:
        state, defined, root = self.log.state, sweep.definition, self.workspace.root
        files = [defined.foreach] if isinstance(defined.foreach, str) else []
        for name in files if defined.source == "model" else ():
            self.workspace.to_read(name)
        items = read_items(defined, state.tasks, root, self.log.cleaner)
        for name in items:
            if (other := state.tasks.get(name)) and other.parent != sweep.id:
                raise ValueError(f"another task has the id {name!r}")
        # A model may write each round to the same file, and that leaves the earlier rounds good.
        read = tuple(inputs.digest(root, name) for name in files if defined.source == "plan")
        changed = outdated_members(state.tasks, sweep.id, items)
        withdrawn = withdrawn_with(state, set(changed), self.log.past)
        return ev.Swept(
            task_id=sweep.id, items=items, read=read, changed=changed, withdrawn=withdrawn
        )
