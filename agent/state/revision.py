"""How the tasks change when a plan is reread, a sweep is listed, or work is to be redone."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from pydantic import JsonValue

from agent.state.attempt import Attempt, Listed
from agent.state.items import member
from agent.state.model import AgentState
from agent.state.task import Definition, Task
from agent.state.tasks import Tasks

_LISTED = Attempt(phase=Listed())


def reopened(task: Task) -> Task:
    """Make the task pending as the plan file has it now, with what its next attempt must know."""
    return Task(
        task.latest,
        result=task.result,
        attempts=task.attempts,
        outcome_unknown=task.outcome_unknown,
        needs_rerun_approval=task.needs_rerun_approval,
        denied=task.denied,
        called=task.called,
        ask_before=task.ask_before,
    )


def following(state: AgentState, plan: Sequence[Definition]) -> Tasks:
    """Make the tasks follow the plan file. One that has begun only gets `revised`."""
    unapproved = {request.task_id for request in state.requests if request.kind == "command"}
    tasks = {}
    for new in plan:
        old = state.tasks.get(new.id)
        tasks[new.id] = (
            Task(new) if old is None else _revised(old, new, awaits_approval=old.id in unapproved)
        )
        for one in state.tasks.members_of(new.id) if new.foreach is not None else ():
            now = member(new, one.id, one.latest.item)
            tasks[one.id] = one if one.revised == "removed" else _revised(one, now)
    for task in state.tasks.values():
        if task.id in tasks:
            continue
        if task.definition.source != "plan":
            tasks[task.id] = task
        elif task.status not in ("pending", "failed") and task.id not in unapproved:
            tasks[task.id] = replace(task, revised="removed")
    return Tasks(tasks.values())


def _revised(old: Task, new: Definition, *, awaits_approval: bool = False) -> Task:
    pending = Task(new, attempts=old.attempts)
    if old.revised == "removed" and (old.status == "skipped" or new.foreach is not None):
        return pending  # it is back in the plan, and some of its work was skipped
    if old.definition == new:
        return replace(old, revised=None) if old.revised else old
    if awaits_approval:  # an approval is for what was shown
        return replace(pending, outcome_unknown=old.outcome_unknown)
    same_status = replace(pending, status=old.status, result=old.result)
    if old.status in ("pending", "failed") and not old.done:
        return replace(same_status, outcome_unknown=old.outcome_unknown, denied=old.denied)
    if not old.is_sweep or new.foreach is None or (old.attempt and old.attempt.ending):
        return replace(old, revised=new)
    if old.definition.foreach != new.foreach:
        return pending  # it is listed again, and its finished members stay finished
    attempt = _LISTED if isinstance(old.phase, Listed) else old.attempt
    return replace(same_status, turn=old.turn, read=old.read, attempt=attempt)


def listed(tasks: Tasks, sweep: Task, items: Mapping[str, JsonValue]) -> Tasks:
    """Put a sweep's members behind it. One that has left the list stays if it ran."""
    earlier = {task.id: task for task in tasks.members_of(sweep.id)}
    members = []
    for name, item in items.items():
        new, old = member(sweep.definition, name, item), earlier.get(name)
        is_kept = old and (old.definition.item == item or old.attempt)
        members.append(_revised(old, new) if old and is_kept else Task(new))
    for task in (task for task in earlier.values() if task.id not in items):
        if task.status not in ("pending", "failed"):
            members.append(replace(task, revised="removed"))
        elif task.attempts and sweep.definition.source == "model":
            # Or else leaving out what has failed would pass for success.
            result = f"It was left out of the list.\nIt had failed: {task.result}"
            members.append(replace(task, status="skipped", result=result, skipped_by=sweep.id))
    others = [task for task in tasks.values() if task.id not in earlier]
    place = [task.id for task in others].index(sweep.id)
    return Tasks([*others[:place], replace(sweep, attempt=_LISTED), *members, *others[place + 1 :]])


def redone(before: Tasks, reset: Sequence[str], dropped: Sequence[str]) -> Tasks:
    """Start the tasks in `reset` over, and remove those in `dropped`."""
    gone = set(dropped)
    tasks = {task.id: task for task in before.values() if task.id not in gone}
    for task in (tasks[name] for name in reset if name in tasks):
        tasks[task.id] = Task(task.latest, attempts=task.attempts)
    for name in {tasks[name].parent for name in reset if name in tasks}:
        if (sweep := tasks.get(name or "")) and sweep.status != "pending":  # it keeps its list
            tasks[sweep.id] = replace(sweep, status="in_progress", result=None, attempt=_LISTED)
    return Tasks(tasks.values())
