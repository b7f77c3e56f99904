"""How the tasks change when a plan is reread, a sweep is listed, or work is to be redone."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from pydantic import JsonValue

from agent.state.items import member
from agent.state.model import AgentState, Task, Work
from agent.state.order import is_released

_AS_IF_NEW: dict[str, Any] = {
    name: Task.__dataclass_fields__[name].default
    for name in (
        "status result attempts retries_used turn read stale outcome_unknown work revised".split()
    )
}


def anew(task: Task) -> Task:
    """As the plan file has it now, and as if it had never run."""
    return task.revised if isinstance(task.revised, Task) else replace(task, **_AS_IF_NEW)


def reopened(task: Task) -> Task:
    """`anew`, with what the next attempt must know of the earlier ones."""
    past: dict[str, Any] = {
        name: getattr(task, name) for name in ("result", "attempts", "outcome_unknown")
    }
    return replace(anew(task), **past)


def following(state: AgentState, plan: Sequence[Task]) -> dict[str, Task]:
    """The tasks once the plan file has been read. What has begun only notes the change."""
    members = defaultdict(list)
    for task in state.tasks.values():
        members[task.parent].append(task)
    gated = {request.task_id for request in state.requests if request.kind == "command"}
    tasks = {}
    for new in plan:
        old = state.tasks.get(new.id)
        tasks[new.id] = new if old is None else _revised(old, new, gated=old.id in gated)
        for one in members[new.id] if new.foreach is not None else ():
            now = member(new, one.id, anew(one).item)
            tasks[one.id] = one if one.revised == "removed" else _revised(one, now)
    for task in state.tasks.values():
        if task.id in tasks:
            continue
        if task.source != "plan":
            tasks[task.id] = task
        elif task.status not in ("pending", "failed") and task.id not in gated:
            tasks[task.id] = replace(task, revised="removed")
    return tasks


def _revised(old: Task, new: Task, *, gated: bool = False) -> Task:
    if old.revised == "removed" and (old.status == "skipped" or new.foreach is not None):
        return replace(new, attempts=old.attempts)  # it is back, with work that it had let go
    if replace(old, **_AS_IF_NEW) == new:
        return replace(old, revised=None)
    past: dict[str, Any] = {"status": old.status, "result": old.result, "attempts": old.attempts}
    new_attempt = replace(new, outcome_unknown=old.outcome_unknown)
    if gated:  # an approval is for what was shown
        return replace(new_attempt, attempts=old.attempts)
    if old.status in ("pending", "failed") and not old.done:
        return replace(new_attempt, **past)
    if old.foreach is None or new.foreach is None or (old.work and old.work.ending):
        return replace(old, revised=new)
    if old.foreach != new.foreach:  # it is listed again, and its finished members stay finished
        return replace(new, attempts=old.attempts)
    work = replace(old.work, sweep="listed") if old.work and is_released(old) else old.work
    return replace(new, **past, turn=old.turn, read=old.read, work=work)


def listed(state: AgentState, sweep: Task, items: Mapping[str, JsonValue]) -> dict[str, Task]:
    """The tasks with a sweep's members behind it. One that has left the list stays if it ran."""
    earlier = {task.id: task for task in state.tasks.values() if task.parent == sweep.id}

    def members() -> Iterator[Task]:
        for name, item in items.items():
            new, old = member(sweep, name, item), earlier.get(name)
            yield _revised(old, new) if old and (old.item == item or old.work) else new
        for task in earlier.values():
            if task.id not in items and task.status not in ("pending", "failed"):
                yield replace(task, revised="removed")

    tasks = {}
    for task in state.tasks.values():
        if task.id == sweep.id:
            tasks[task.id] = replace(sweep, work=Work(sweep="listed"))
            tasks |= {one.id: one for one in members()}
        elif task.id not in earlier:
            tasks[task.id] = task
    return tasks


def redone(state: AgentState, reset: Sequence[str], dropped: Sequence[str]) -> dict[str, Task]:
    gone = set(dropped)
    tasks = {name: task for name, task in state.tasks.items() if name not in gone}
    for task in (tasks[name] for name in reset if name in tasks):
        tasks[task.id] = replace(anew(task), attempts=task.attempts)
    for name in {tasks[name].parent for name in reset if name in tasks}:
        if (sweep := tasks.get(name or "")) and sweep.status != "pending":  # it keeps its list
            again: dict[str, Any] = {
                "status": "in_progress",
                "result": None,
                "work": Work(sweep="listed"),
            }
            tasks[sweep.id] = replace(sweep, **again)
    return tasks
