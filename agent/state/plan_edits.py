"""How the tasks change when a model or the user edits, skips or redoes one."""

from dataclasses import replace
from datetime import UTC, datetime

from agent.state.attempt import Sleeping
from agent.state.revision import reopened
from agent.state.task import Definition, Task
from agent.state.tasks import Tasks

EPOCH = datetime.fromtimestamp(0, UTC)


def has_failures(tasks: Tasks, name: str) -> bool:
    """A sweep is pending again once an item is skipped, though others may still be failed."""
    return tasks[name].status == "failed" or tasks.statuses(name)["failed"] > 0


def edited(tasks: Tasks, new: Definition) -> Tasks:
    """Pending, and so are a sweep's failed members. The others keep their results."""
    failed = (one for one in tasks.members_of(new.id) if one.status == "failed")
    old = tasks[new.id]
    changed = {task.id: reopened(task) for task in (replace(old, definition=new), *failed)}
    return Tasks(changed.get(task.id, task) for task in tasks.values())


def skipped(tasks: Tasks, task: Task, reason: str, by: str | None) -> Tasks:
    """One in progress is only marked: its worker ends its command, and then the task."""

    def skip(one: Task) -> Task:
        if one.status != "in_progress":
            return replace(one, status="skipped", result=reason, skipped_by=by, outcome_unknown=())
        attempt = one.attempt
        if attempt and isinstance(sleep := attempt.phase, Sleeping) and sleep.job:
            attempt = replace(attempt, phase=replace(sleep, wake_at=EPOCH))
        return replace(one, to_skip=reason, attempt=attempt)

    members = (one for one in tasks.members_of(task.id) if not one.done)
    repairs = (one for one in tasks.values() if one.repairs == task.id and not (one.done or by))
    changed = {one.id: skip(one) for one in (task, *members, *repairs)}
    if (sweep := tasks.get(task.parent)) and sweep.status == "failed":  # it may now succeed
        changed[sweep.id] = reopened(sweep)
    return Tasks(changed.get(one.id, one) for one in tasks.values())


def after_a_models_redo(before: Tasks, tasks: Tasks, reset: tuple[str, ...], reason: str) -> Tasks:
    """`reset` begins with the task that was named, whose next attempt is told why."""
    changed = {}
    for task in (tasks[name] for name in reset if name in tasks):
        old = before[task.id]
        has_run = old.status == "completed" or bool(old.outcome_unknown)
        is_asked_for = task.parent not in reset  # a sweep asks once for all its members
        result = f"{old.result or ''}\nIt is being redone, because: {reason}".strip()
        changed[task.id] = replace(
            task,
            result=result if task.id == reset[0] and not task.definition.command else None,
            repeats_once=task.definition.once and is_asked_for and (has_run or task.is_sweep),
        )
    return Tasks(changed.get(task.id, task) for task in tasks.values())
