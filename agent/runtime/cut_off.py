"""A task's command that never ended: it runs again, or a person rules on it."""

from typing import Any

from agent.runtime.approvals import MOST_CRASHES, asking
from agent.runtime.commands import how_it_ended
from agent.runtime.session import Session
from agent.state import events as ev
from agent.state.clean import one_line
from agent.state.exits import Exit
from agent.state.model import AgentState, Job, Task, Work
from agent.state.revision import anew


def record_cut_off(session: Session, task: Task, work: Work, job: Job, exit: Exit) -> None:
    is_check, is_elsewhere = work.ending is not None, exit.ended == "elsewhere"
    crashed, new = exit.ended == "lost", anew(task)
    held = work.crashes + crashed >= MOST_CRASHES
    batch = None if held else task.parent
    scope = _scope(batch, "beside another copy's" if is_elsewhere else "again")
    once = (task.once or new.once) and not is_check
    is_wanted = is_check or task.revised != "removed"
    is_safe = not (once or is_elsewhere) or scope in session.state.always_allowed
    asks, repeating = is_wanted and (held or not is_safe), is_wanted and is_safe and not held
    what = f"`{one_line(job.command, 80)}`"
    session.record(ev.CutOff(task_id=task.id, what=what, crashed=crashed, repeating=repeating))
    if not asks:
        return
    times = f" {MOST_CRASHES} times, and is held" if held else ""
    question = (
        f"Task {task.id} was cut off{times}: outcome unknown. Its command "
        f"{how_it_ended(exit, job)}. Denying skips the task. Run it again?\n"
        + (job.command if is_check or new.run == task.run else new.run or new.description)
    )
    fields = {"task_id": task.id, "question": question, "batch": batch, "scope": scope}
    session.record(asking(session.state, kind="rerun", **fields))


def record_early_end(session: Session, task: Task, job: Job, exit: Exit) -> None:
    """A command, or its check, has failed in a way that leaves the command's effect unknown."""
    what = f"`{one_line(job.command, 80)}` ({how_it_ended(exit, job)})"
    session.record(ev.CutOff(task_id=task.id, what=what, crashed=False, repeating=False))


def rerun_request(state: AgentState, task: Task) -> dict[str, Any] | None:
    """Before a further attempt at a `once` command whose outcome is unknown."""
    scope = _scope(task.parent, "again")
    if not (task.once and task.outcome_unknown) or scope in state.always_allowed:
        return None
    question = (
        f"Task {task.id} was cut off in {task.outcome_unknown[-1]}: outcome unknown. "
        f"Denying skips the task. Run it again?\n{task.run}"
    )
    return {"question": question, "batch": task.parent, "scope": scope}


def _scope(sweep: str | None, when: str) -> str | None:
    return sweep and f"running the commands of {sweep} {when}"
