"""How the tasks change when a model or the user edits, skips or redoes one."""

from dataclasses import replace
from datetime import UTC, datetime

from agent.state.attempt import Sleeping
from agent.state.clean import one_line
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
    again = (replace(old, definition=new), *failed)
    changed = {task.id: replace(reopened(task), ask_before=task.called) for task in again}
    if new.run and new.run == old.definition.run and old.failed_a_check:
        changed[new.id] = replace(changed[new.id], needs_rerun_approval=True)
    return Tasks(changed.get(task.id, task) for task in tasks.values())


def skipped(tasks: Tasks, task: Task, reason: str, by: str | None) -> Tasks:
    """One in progress is only marked: the run ends its command, and then the task."""

    def skip(one: Task) -> Task:
        if one.status != "in_progress":
            cause = f"\nIt had failed: {one.result}" if one.status == "failed" else ""
            result = one_line(reason, 4000) + cause
            return replace(one, status="skipped", result=result, skipped_by=by, outcome_unknown=())
        attempt = one.attempt
        if attempt and isinstance(sleep := attempt.phase, Sleeping) and sleep.job:
            attempt = replace(attempt, phase=replace(sleep, wake_at=EPOCH))
        return replace(one, skip_reason=reason, attempt=attempt)

    members = (one for one in tasks.members_of(task.id) if not one.done)
    repairs = (one for one in tasks.values() if one.repair_of == task.id and not one.done)
    repairs = (one for one in repairs if one.status == "pending" or not by)
    changed = {one.id: skip(one) for one in (task, *members, *repairs)}
    if (sweep := tasks.get(task.parent)) and sweep.status == "failed":  # it may now succeed
        changed[sweep.id] = reopened(sweep)
    return Tasks(changed.get(one.id, one) for one in tasks.values())


def after_a_models_redo(before: Tasks, tasks: Tasks, reset: tuple[str, ...], reason: str) -> Tasks:
    """`reset` begins with the task that was named, whose next attempt is told why."""
    changed, names = {}, set(reset)
    dropped = (task for task in before.values() if task.id not in tasks)
    by_dropped = [name for task in dropped for name in task.called]  # which will be added anew
    for task in (tasks[name] for name in reset if name in tasks):
        old = before[task.id]
        has_run = any(map(_may_have_run, (old, *before.members_of(old.id))))
        is_asked_for = task.parent not in names  # a sweep asks once for all its members
        result = f"{old.result or ''}\nWhat it did still stands. It is redone because: {reason}"
        called = tuple(dict.fromkeys((*old.called, *by_dropped)))
        changed[task.id] = replace(
            task,
            result=result.strip() if task.id == reset[0] and not task.definition.run else None,
            needs_rerun_approval=task.definition.once and is_asked_for and has_run,
            denied=old.denied,
            called=called,
            ask_before=called,
        )
    return Tasks(changed.get(task.id, task) for task in tasks.values())


def _may_have_run(task: Task) -> bool:
    """To its end. One that has plainly failed may be retried, as on any resume."""
    is_unsettled = task.outcome_unknown or task.failed_a_check or task.needs_rerun_approval
    return task.status == "completed" or bool(is_unsettled)
