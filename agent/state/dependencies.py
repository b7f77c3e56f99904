"""Which tasks depend on which, and what is reset or withdrawn with a task that is redone."""

from collections.abc import Callable, Container, Iterable, Iterator, Sequence, Set

from agent.state import events as ev
from agent.state.model import AgentState, Finding
from agent.state.tasks import Tasks

# Yields the journal's events, newest first. It may leave out records whose text fails the test.
Past = Callable[[Callable[[str], bool]], Iterator[ev.Event]]
_MARKS = ('"finding_stored"', '"finding_forgotten"', '"redone"', '"swept"', '"cycle_started"')


def downstream(tasks: Tasks, names: Iterable[str], relisted: Container[str] = ()) -> dict[str, str]:
    """Return what depends on these tasks, each with the task through which it does.

    What depends on a sweep depends on each of its members. The sweep itself does not.
    The members of a sweep that is only to be `relisted` are not affected.
    """
    graph, queue = tasks.graph, list(names)
    found: dict[str, str] = {}
    followed, listed = set[str](), set[str]()
    for name in queue:
        whole, dependants = tasks.get(tasks[name].parent) or tasks[name], list[str]()
        if whole.id not in followed:
            followed.add(whole.id)
            dependants += whole.definition.before
            dependants += graph.followers.get(whole.id) or ()
            dependants += graph.added.get(whole.id) or ()
        if name not in listed and (name not in relisted or name in found):
            listed.add(name)
            dependants += graph.members.get(name, ())
        for dependant in dependants:
            if dependant in tasks and dependant not in found:
                found[dependant] = whole.id
                queue.append(dependant)
    return found


def reset_with(
    tasks: Tasks, names: Sequence[str], relisted: Container[str] = (), unlisted: Sequence[str] = ()
) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Return the tasks that redoing these resets, and those that it removes."""
    void = {*unlisted, *names, *downstream(tasks, names, relisted)}
    # A task that is redone adds its tasks anew, and one that has left the plan does not come back.
    added = {task.id for task in tasks.values() if task.definition.added_by in void}
    gone = {*added, *unlisted} | {name for name in void if tasks[name].revised == "removed"}
    gone |= {task.id for task in tasks.values() if task.parent in gone}
    begun = (task for task in tasks.values() if task.status != "pending" or task.result)
    reset = tuple(task.id for task in begun if task.id in void and task.id not in gone)
    return reset, tuple(name for name in tasks.ids if name in gone)


def withdrawn_with(state: AgentState, tasks: Set[str], past: Past) -> dict[str, Finding | None]:
    """Return these tasks' findings of this cycle, each with the one that it replaced, if any."""
    began = state.cycle.began_at
    withdrawn: dict[str, Finding | None] = {
        key: None
        for key, finding in state.findings.items()
        if finding.task_id in tasks and not (began and finding.at < began)
    }
    left_the_plan = (task.id for task in state.tasks.values() if task.revised == "removed")
    void, wanted = {*tasks, *left_the_plan}, set(withdrawn)
    events = past(lambda line: any(mark in line for mark in _MARKS))
    while wanted and (event := next(events, None)):
        match event:
            case ev.CycleStarted():  # ids are used again in each cycle
                void = set()
            case ev.Redone():
                void |= {*event.reset, *event.dropped}
            case ev.Swept():
                void |= set(event.changed)
            case ev.FindingForgotten(key=key):  # what it held before was found to be wrong
                wanted.discard(key)
            case ev.FindingStored(key=key) if key in wanted and event.task_id not in void:
                withdrawn[key] = event.finding
                wanted.remove(key)
    return withdrawn
