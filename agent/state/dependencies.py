"""Which tasks depend on which."""

from collections.abc import Container, Iterable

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
