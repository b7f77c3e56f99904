"""Commit the work of tasks to the agent's branch."""

from functools import partial

from agent.common import threads
from agent.common.text import one_line, shorten, some_of
from agent.runtime.performers import RunContext
from agent.state import events as ev
from agent.state.model import AgentState
from agent.state.queries import live_jobs
from agent.state.task import Task
from agent.workspace.worktree import commit_work


async def commit(run: RunContext, message: str, step: str) -> list[str]:
    """Commit the worktree, once for each `step` of the agent's life, and return any warnings."""
    await run.log.before_effect()
    is_idle = not live_jobs(run.state)
    work = partial(commit_work, run.state, message, step, run.log.redactor, is_idle=is_idle)
    warnings = await threads.run_to_end(work, may_wait=True)
    for text in warnings:
        run.log.notice(f"Warning: {text}", ev.Alert)
    return warnings


async def commit_ended_tasks(run: RunContext) -> None:
    if not (names := (state := run.state).to_commit):
        return
    tasks, warnings = [state.tasks[name] for name in names if name in state.tasks], []
    if tasks:
        step = ",".join(str(task.turn) for task in tasks)
        warnings = await commit(run, _message(state, tasks), step)
    run.log.record(ev.Committed(task_ids=names, warnings=tuple(warnings)))


async def commit_unfinished_tasks(run: RunContext) -> None:
    """Put the work so far on the branch, since the person will now come to review it."""
    state = run.state
    tasks = [task for task in state.tasks.in_progress() if not (task.parent or task.is_delegate)]
    if state.options.branch and tasks:
        warnings = await commit(run, _message(state, tasks), state.updated_at.isoformat())
        run.log.record(ev.Committed(task_ids=(), warnings=tuple(warnings)))


def _message(state: AgentState, tasks: list[Task]) -> str:
    parts = list[str]()
    for task in sorted(tasks, key=lambda task: task.status == "completed"):
        title = ("" if task.status == "completed" else "Unfinished: ") + task.description
        rest = task.description if len(title) > 72 else ""
        parts += one_line(title, 72), shorten(rest, 4000), shorten(task.result or "", 4000)
    running = (task for task in state.tasks.in_progress() if not task.parent)
    if others := [task.id for task in running if task not in tasks]:
        parts.append(f"It may hold unfinished work of tasks still running: {some_of(others)}.")
    return "\n\n".join(filter(None, parts))
