"""Which tasks can go on, which wait, and which depend on which."""

from collections import defaultdict
from collections.abc import Container, Iterable, Iterator
from datetime import datetime

from agent.state.model import AgentState, Request, Task
from agent.state.queries import open_calls, unanswered


def runnable(state: AgentState, now: datetime) -> Iterator[Task]:
    """Those in progress that wait for nothing, and then those that are ready to start."""
    left = [task for task in state.tasks.values() if task.status not in ("completed", "skipped")]
    asking = {request.task_id for request in awaited(state)}
    for task in [task for task in left if task.status == "in_progress"]:
        work = task.work
        if task.id in asking or (work and work.wake_at and work.wake_at > now):
            continue
        members = (one for one in left if one.parent == task.id and one.status != "failed")
        if not (is_released(task) and any(members)):
            yield task
    held = {name for task in left if task.before and not task.done for name in task.before}
    for task in left:
        if task.status == "pending" and task.id not in held and _is_ready(state, task):
            yield task


def _is_ready(state: AgentState, task: Task) -> bool:
    if sweep := state.tasks.get(task.parent or ""):
        return is_released(sweep) or sweep.done
    return all(state.tasks[name].done for name in task.after if name in state.tasks)


def is_released(task: Task) -> bool:
    return task.work is not None and task.work.sweep == "released"


def awaited(state: AgentState) -> list[Request]:
    """The requests that hold a task up. One about a later call of its reply does not, yet."""
    return [
        request
        for request in unanswered(state)
        if request.call_id is None
        or request.call_id in (call.id for call in open_calls(state, request.task_id or "")[:1])
    ]


def downstream(
    state: AgentState, names: Iterable[str], relisted: Container[str] = ()
) -> dict[str, str]:
    """What depends on these tasks, each with the task through which it does.

    What depends on a sweep depends on each of its members. The sweep itself does not.
    The members of a sweep that is only to be `relisted` stand.
    """
    followers, members = defaultdict[str, list[str]](list), defaultdict(list)
    for task in state.tasks.values():
        followers[task.id] += task.before
        for name in task.after:
            followers[name].append(task.id)
        if task.parent:
            members[task.parent].append(task.id)
    found: dict[str, str] = {}
    queue = list(names)
    for name in queue:
        whole = state.tasks[name].parent or name
        own = () if name in relisted and name not in found else members.pop(name, ())
        for follower in (*followers.pop(whole, ()), *own):
            if follower in state.tasks and follower not in found:
                found[follower] = whole
                queue.append(follower)
    return found
