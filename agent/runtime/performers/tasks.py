"""Start a task, list a sweep's items and write the report. These only read or write plain files."""

import os

from agent.common import threads
from agent.common.errors import ToolError, UsageError
from agent.runtime.actions import Record
from agent.runtime.decisions.tasks import after_reading_inputs, finished
from agent.runtime.performers import RunContext, commands
from agent.runtime.plan_changes import MISSING, input_digest
from agent.runtime.plan_file import outdated_members, read_items
from agent.state import events as ev
from agent.state.model import Stop
from agent.state.queries import withdrawn_with
from agent.state.task import Task
from agent.views.report import reported, write_report


async def save_report(run: RunContext, stop: Stop) -> None:
    log, writer, state, history = run.log, run.log.writer, run.state, run.snapshots.current
    changes = await threads.run(lambda: reported(run.paths, state, log.redactor, history))
    await log.write(
        writer.check_ownership, lambda: write_report(run.paths, writer.disk, state, stop, changes)
    )


async def start(run: RunContext, task: Task) -> Record:
    revisions_made = run.state.revisions_made
    if task.job:  # a hand edit has reset the task
        await commands.cancel(run, task.job)
    await run.snapshots.before_task(task)
    names, root = () if task.is_sweep else task.definition.inputs, run.workspace.root
    confined, read = task.definition.source == "model", tuple[str, ...]()
    if names:
        hashing = threads.run(lambda: tuple(input_digest(root, n, confined) for n in names))
        read = await run.waiter.wait(hashing)
    for name, digest in zip(names, read, strict=True):
        if digest == MISSING:
            file = "file in the workspace" if confined else "file"
            text = f"Warning: no {file} matches {name}, an input of {task.parent or task.id}."
            run.log.notice_once(task.parent or text, text)
    if run.state.revisions_made != revisions_made:  # it may be edited, skipped or no longer ready
        return Record()
    return after_reading_inputs(run.state, task, read)


async def list_items(run: RunContext, sweep: Task) -> Record:
    await run.log.sync()  # withdrawn findings are looked up in the journal
    try:
        return Record([await threads.run(lambda: _read_sweep(run, sweep))])
    except (UsageError, ToolError, ValueError) as error:
        cause = f"`foreach` cannot be used: {error}".rstrip(".")
        return Record([finished(sweep, "failed", f"{cause}.")])


def _read_sweep(run: RunContext, sweep: Task) -> ev.Swept:
    state, defined, root = run.state, sweep.definition, run.workspace.root
    file = defined.foreach if isinstance(defined.foreach, str) else None
    if file is not None and defined.source == "model":
        run.workspace.to_read(file)
    if file is not None and run.setup.hiding.covers(os.path.realpath(root / file)):
        raise ValueError(f"--hide covers {file}, and a model would see its items")
    items = read_items(defined, state.tasks, root, run.log.redactor)
    for name in items:
        if (other := state.tasks.get(name)) and other.parent != sweep.id:
            raise ValueError(f"another task has the id {name!r}")
    # A model may write each round to the same file, and that leaves the earlier rounds good.
    read = (input_digest(root, file),) if file is not None and defined.source == "plan" else ()
    changed = outdated_members(state.tasks, sweep.id, items)
    withdrawn = withdrawn_with(state, set(changed), run.log.past)
    return ev.Swept(task_id=sweep.id, items=items, read=read, changed=changed, withdrawn=withdrawn)
