"""An agent's tasks, in the plan's order. Changing one costs the same however many there are."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from copy import copy
from dataclasses import dataclass
from typing import get_args

from rpds import HashTrieMap, HashTrieSet

from agent.state.task import Definition, Task, TaskStatus

Ids = tuple[str, ...]
LATEST_DONE = 20


class Tasks:
    """An immutable list of tasks. Its counts and its graph are derived, and never stored."""

    def __init__(self, tasks: Iterable[Task] = ()) -> None:
        by_id = {task.id: task for task in tasks}
        every = by_id.values()
        self.ids: Ids = tuple(by_id)
        self.count_done = sum(task.done for task in every)
        self._by_id = HashTrieMap(by_id)
        counts = Counter((task.parent, task.status) for task in every)
        self._counts: HashTrieMap[tuple[str | None, str], int] = HashTrieMap(list(counts.items()))
        self._in_progress = HashTrieSet(task.id for task in every if task.status == "in_progress")
        self._graph: Graph | None = None
        self._latest_done = _latest(task for task in every if task.done and not task.parent)

    def __getitem__(self, name: str) -> Task:
        return self._by_id[name]

    def __contains__(self, name: object) -> bool:
        return name in self._by_id

    def __len__(self) -> int:
        return len(self.ids)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Tasks) and self.values() == other.values()

    def __repr__(self) -> str:
        return f"Tasks({self.values()})"

    def get(self, name: str | None) -> Task | None:
        return None if name is None else self._by_id.get(name)

    def values(self) -> list[Task]:
        return list(self.named(self.ids))

    def named(self, names: Iterable[str]) -> Iterator[Task]:
        return map(self._by_id.__getitem__, names)

    def in_progress(self) -> list[Task]:
        """Return the tasks in progress, in the order in which they started."""
        return sorted(self.named(self._in_progress), key=lambda task: (task.turn, task.id))

    def latest_done(self) -> list[Task]:
        """Return a few top-level tasks that are done, from the one that started last."""
        return [task for task in self.named(reversed(self._latest_done)) if task.done]

    def members_of(self, sweep: str) -> list[Task]:
        return list(self.named(self.graph.members.get(sweep, ())))

    def statuses(self, sweep: str | None) -> Counter[str]:
        """Count a sweep's members by status or, given None, the top-level tasks."""
        counts = ((one, self._counts.get((sweep, one)) or 0) for one in get_args(TaskStatus))
        return Counter({status: count for status, count in counts if count})

    def count(self, status: TaskStatus) -> int:
        return sum(count for (_, one), count in self._counts.items() if one == status)

    @property
    def graph(self) -> "Graph":
        if self._graph is None:
            self._graph = Graph.of(task.definition for task in self.values())
        return self._graph

    def with_task(self, task: Task) -> "Tasks":
        """Put the task in place of the one with its id, or else at the end."""
        old, new, name = self.get(task.id), copy(self), task.id
        new._by_id = self._by_id.insert(name, task)
        new.count_done += task.done - bool(old and old.done)
        if task.done and not task.parent:
            earlier = (one for one in self._latest_done if one != name)
            new._latest_done = _latest([*self.named(earlier), task])
        if old is None:
            new.ids = (*self.ids, name)
            new._graph = self._graph.with_last(task.definition) if self._graph else None
        elif old.definition is not task.definition:
            new._graph = None
        elif old.status == task.status:
            return new
        for one, change in ((old, -1), (task, 1)):
            if one:
                key = (one.parent, one.status)
                new._counts = new._counts.insert(key, (new._counts.get(key) or 0) + change)
        others = self._in_progress.discard(name)
        new._in_progress = others.insert(name) if task.status == "in_progress" else others
        return new

    def with_tasks(self, changed: Iterable[Task]) -> "Tasks":
        """Do as `with_task` does for each, at a cost that grows with the whole plan."""
        return Tasks([*self.values(), *changed])

    def without(self, names: Iterable[str]) -> "Tasks":
        gone = set(names)
        return Tasks(task for task in self.values() if task.id not in gone)


@dataclass(frozen=True)
class Graph:
    """How the definitions refer to each other, by id."""

    top_level: Ids
    members: dict[str, Ids]
    added: "HashTrieMap[str, Ids]"  # by the task that added them
    last_added: "HashTrieMap[str, Ids]"  # those of them that no other one of them follows
    followers: "HashTrieMap[str, Ids]"  # have it in `after`, and were not added by it

    @staticmethod
    def of(definitions: Iterable[Definition]) -> "Graph":
        members, added, followers = (defaultdict[str, list[str]](list) for _ in range(3))
        top_level, followed = list[str](), set()
        for one in definitions:
            (members[one.parent] if one.parent else top_level).append(one.id)
            if one.added_by:
                added[one.added_by].append(one.id)
                followed |= {(one.added_by, name) for name in one.after}
            for name in set(one.after) - {one.added_by}:
                followers[name].append(one.id)
        last = {k: [one for one in ids if (k, one) not in followed] for k, ids in added.items()}
        persistent = (HashTrieMap(_frozen(index)) for index in (added, last, followers))
        return Graph(tuple(top_level), _frozen(members), *persistent)

    def with_last(self, new: Definition) -> "Graph | None":
        """Extend the graph by one task, or return None if it must be built anew."""
        if new.parent:
            return None
        added, last, followers = self.added, self.last_added, self.followers
        if adder := new.added_by:
            added = added.insert(adder, (*(added.get(adder) or ()), new.id))
            still_last = (name for name in last.get(adder) or () if name not in new.after)
            last = last.insert(adder, (*still_last, new.id))
        for name in set(new.after) - {adder}:
            followers = followers.insert(name, (*(followers.get(name) or ()), new.id))
        return Graph((*self.top_level, new.id), self.members, added, last, followers)


def _latest(tasks: Iterable[Task]) -> Ids:
    return tuple(task.id for task in sorted(tasks, key=lambda task: task.turn)[-LATEST_DONE:])


def _frozen(index: dict[str, list[str]]) -> dict[str, Ids]:
    return {name: tuple(ids) for name, ids in index.items()}
