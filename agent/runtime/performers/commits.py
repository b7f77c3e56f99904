"""Commit the work of the tasks that have ended to the agent's branch."""

from functools import partial

from agent.common import threads
from agent.common.text import one_line, shorten, some_of
from agent.runtime.performers import RunContext
from agent.state import events as ev
from agent.state.model import AgentState
from agent.state.task import Task
from agent.workspace.worktree import Worktree


async def commit(run: RunContext, message: str, step: str) -> list[str]:
    """Commit the worktree, once for each `step` of the agent's life, and return any warnings."""
    assert run.state.options.branch
    await run.log.before_effect()
    worktree, key = Worktree(run.state.options.branch), f"{run.state.identity.nonce} {step}"
    work = partial(worktree.commit, message, key, run.log.redactor)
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


def _message(state: AgentState, tasks: list[Task]) -> str:
    parts = list[str]()
    for task in sorted(tasks, key=lambda task: task.status == "completed"):
        title = ("" if task.status == "completed" else "Unfinished: ") + task.description
        rest = task.description if len(title) > 72 else ""
        parts += one_line(title, 72), shorten(rest, 4000), shorten(task.result or "", 4000)
    if others := [task.id for task in state.tasks.in_progress() if not task.parent]:
        parts.append(f"It may hold unfinished work of tasks still running: {some_of(others)}.")
    return "\n\n".join(filter(None, parts))
