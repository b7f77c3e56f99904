"""Which tasks depend on which."""

from collections.abc import Container, Iterable, Sequence

from agent.state.tasks import Tasks


def downstream(tasks: Tasks, names: Iterable[str], relisted: Container[str] = ()) -> dict[str, str]:
    """What depends on these tasks, each with the task through which it does.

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
    """The tasks that redoing these resets, and those that it removes."""
    void = {*unlisted, *names, *downstream(tasks, names, relisted)}
    # A task that is redone adds its tasks anew, and one that has left the plan does not come back.
    added = {task.id for task in tasks.values() if task.definition.added_by in void}
    gone = {*added, *unlisted} | {name for name in void if tasks[name].revised == "removed"}
    gone |= {task.id for task in tasks.values() if task.parent in gone}
    begun = (task for task in tasks.values() if task.status != "pending" or task.result)
    reset = tuple(task.id for task in begun if task.id in void and task.id not in gone)
    return reset, tuple(name for name in tasks.ids if name in gone)
