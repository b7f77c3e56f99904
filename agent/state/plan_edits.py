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
    """Return whether the task or a member has failed. A skipped item leaves its sweep pending."""
    return tasks[name].status == "failed" or tasks.statuses(name)["failed"] > 0


def edited(tasks: Tasks, new: Definition) -> Tasks:
    """Make the task pending, with a sweep's failed members. The others keep their results."""

    def again(task: Task) -> Task:
        return replace(reopened(task), ask_before=task.called)

    old = tasks[new.id]
    task = again(replace(old, definition=new))
    if new.run and new.run == old.definition.run and old.failed_a_check:
        task = replace(task, needs_rerun_approval=True)
    failed = (one for one in tasks.members_of(new.id) if one.status == "failed")
    return tasks.with_tasks([task, *map(again, failed)])


def skipped(tasks: Tasks, task: Task, reason: str, by: str | None) -> Tasks:
    """Skip a task with its members and repairs. One in progress is marked, for the run to end."""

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
    changed = [skip(one) for one in (task, *members, *repairs)]
    if (sweep := tasks.get(task.parent)) and sweep.status == "failed":  # it may now succeed
        changed.append(reopened(sweep))
    return tasks.with_tasks(changed)


def after_a_models_redo(before: Tasks, tasks: Tasks, reset: tuple[str, ...], reason: str) -> Tasks:
    """Keep what guards the reset tasks against repeats, and tell the first why it is redone."""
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
    return tasks.with_tasks(changed.values())


def _may_have_run(task: Task) -> bool:
    """Return whether it may have run to its end. One that has plainly failed may be retried."""
    is_unsettled = task.outcome_unknown or task.failed_a_check or task.needs_rerun_approval
    return task.status == "completed" or bool(is_unsettled)
