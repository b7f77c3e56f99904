"""A task has a definition, which a plan or a model gives, and progress. `Tasks` is a plan."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from copy import copy
from dataclasses import dataclass, fields
from datetime import datetime
from typing import Annotated, Any, Literal, get_args

import pydantic
from pydantic import BeforeValidator, Field, JsonValue, NonNegativeInt
from rpds import HashTrieMap, HashTrieSet

from agent.common.times import Duration
from agent.state.attempt import (
    Attempt,
    ConversationState,
    Evidence,
    InJob,
    Job,
    Listed,
    Phase,
    Resources,
    Sleeping,
    upgrade_attempt,
)
from agent.state.base import Frozen
from agent.state.options import Executor

TaskStatus = Literal["pending", "in_progress", "completed", "failed", "skipped"]
Source = Literal["plan", "model", "person"]
TaskRole = Literal["repair", "review", "output", "chat", "delegate"]
Ids = tuple[str, ...]
LATEST_DONE = 20


class Definition(Frozen):
    id: str
    description: str
    run: str | None = None  # its command, or that of its members; without one, a model does it
    once: bool = False  # the command is not safe to repeat
    foreach: str | tuple[JsonValue, ...] | None = None  # a sweep's items, or their file
    after: tuple[str, ...] = ()
    before: tuple[str, ...] = ()  # tasks that were planned earlier, and wait for this one too
    parent: str | None = None  # the sweep that it is a member of
    item: JsonValue = None
    inputs: tuple[str, ...] = ()
    check: str | None = None
    shell: str | None = None  # in place of bash
    timeout: Duration | None = None
    retries: NonNegativeInt = 0
    executor: Executor | None = None  # in place of --executor
    resources: Resources | None = None
    approval: bool = False
    allow_failure: bool = False
    repeatable: bool = False  # its command may run again after it was lost with its machine
    sandbox: bool | None = None  # in place of the agent's setting
    source: Source = "person"
    added_by: str | None = None
    role: TaskRole | None = None  # a repair's task is the first of `before`
    lineage: tuple[int, ...] = ()  # of the chain of tasks that added it; see tools/planning.py


def _without_progress(stored: object) -> object:
    if not isinstance(stored, dict):
        return stored
    return {name: value for name, value in stored.items() if name not in _STORED_PROGRESS}


# A definition is stored as a task that has not begun. An event has all of its fields.
StoredDefinition = Annotated[
    Definition,
    BeforeValidator(_without_progress),
    pydantic.PlainSerializer(lambda definition: flattened(Task(definition), with_defaults=True)),
]


class Task(Frozen, kw_only=False):
    definition: Definition
    status: TaskStatus = "pending"
    result: str | None = None
    attempts: NonNegativeInt = 0
    retries_used: NonNegativeInt = 0
    turn: NonNegativeInt = 0  # its place among all the starts of tasks
    read: tuple[str, ...] = ()  # a digest of each input as it started, or of a sweep's file
    stale: str | None = None  # why its result is out of date
    outcome_unknown: tuple[str, ...] = ()  # what was cut off, in this attempt or an earlier one
    failed_a_check: bool = False  # after its own work had succeeded
    needs_rerun_approval: bool = False  # a model has reset this `once` command, which had run
    denied: bool = False  # by the person, who is asked again before it runs
    called: tuple[str, ...] = ()  # the user's tools that it has called, in any attempt
    ask_before: tuple[str, ...] = ()  # those that it had called when it was made to start over
    skip_reason: str | None = None  # the result that the user has given it while it was in progress
    skipped_by: str | None = None  # a model's task
    evidence: tuple[Evidence, ...] = ()  # what a review has looked at
    unchecked: str = ""  # why its result may not rest on what its tools showed
    attempt: Annotated[Attempt | None, BeforeValidator(upgrade_attempt), Field(alias="work")] = None
    revised: StoredDefinition | Literal["removed"] | None = None  # by the plan, since it began

    @property
    def id(self) -> str:
        return self.definition.id

    @property
    def description(self) -> str:
        return self.definition.description

    @property
    def parent(self) -> str | None:
        return self.definition.parent

    @property
    def recorded_as(self) -> str:
        """Return the task's name in the file history, where a sweep of commands is one task."""
        return self.parent if self.parent and self.definition.run else self.id

    @property
    def kind(self) -> Literal["sweep", "command", "model"]:
        if self.is_sweep:
            return "sweep"
        return "command" if self.definition.run else "model"

    @property
    def repair_of(self) -> str | None:
        defined = self.definition
        return defined.before[0] if defined.role == "repair" and defined.before else None

    @property
    def is_delegate(self) -> bool:
        """Return whether this task's result is that of the `add_task` call that added it."""
        return self.definition.role == "delegate"

    @property
    def can_be_repaired(self) -> bool:
        is_own = self.definition.source == "model" and not (self.definition.role or self.parent)
        return is_own and self.blocks

    @property
    def is_sweep(self) -> bool:
        return self.definition.foreach is not None

    @property
    def latest(self) -> Definition:
        """Return the definition as the plan file has it now."""
        return self.revised if isinstance(self.revised, Definition) else self.definition

    @property
    def done(self) -> bool:
        if self.is_delegate:  # its failure is a result, for the task that waits for it
            return self.status not in ("pending", "in_progress")
        if self.status == "failed":  # a sweep allows the failure of its members, and not its own
            return self.latest.allow_failure and not (self.is_sweep or self.denied)
        return self.status in ("completed", "skipped")

    @property
    def blocks(self) -> bool:
        """Return whether the task has failed, and the plan does not allow that."""
        return self.status == "failed" and not self.done

    @property
    def phase(self) -> Phase | None:
        return self.attempt.phase if self.attempt else None

    @property
    def job(self) -> Job | None:
        return phase.job if isinstance(phase := self.phase, InJob) else None

    @property
    def wake_at(self) -> datetime | None:
        return phase.wake_at if isinstance(phase := self.phase, Sleeping) else None

    @property
    def is_released(self) -> bool:
        """Return whether this sweep's members may start."""
        return self.done or (isinstance(phase := self.phase, Listed) and phase.released)

    @property
    def conversation(self) -> ConversationState:
        return (self.attempt or _NEW).conversation

    @property
    def shown(self) -> dict[str, Any]:
        names = ("id", "description", "status", "result", "attempts", "parent", "stale")
        more = {"role": self.definition.role, "blocks": self.blocks}
        return {name: getattr(self, name) for name in names} | more


_NEW = Attempt()
_ALWAYS_STORED = ("id", "description", "status", "result", "attempts")
_DEFINED = {one.name: one.default for one in fields(Definition)}
_PROGRESS = {one.name: one.default for one in fields(Task) if one.name != "definition"}
_STORED_PROGRESS = _PROGRESS.keys() - {"attempt"} | {"work"}


def flattened(task: Task, *, with_defaults: bool = False) -> dict[str, Any]:
    """Return the task as it is stored: one flat object.

    Fields that are not set are left out, since they would be most of a large sweep's checkpoint.
    """
    flat = {name: getattr(task, name) for name in _ALWAYS_STORED}
    for part, defaults in ((task.definition, _DEFINED), (task, _PROGRESS)):
        for name, default in defaults.items():
            if (value := getattr(part, name)) != default or with_defaults:
                flat["work" if name == "attempt" else name] = value
    if isinstance(task.revised, Definition):
        flat["revised"] = flattened(Task(task.revised))
    return flat


def _from_flat(stored: Any) -> Task:
    definition = Definition.model_validate(_without_progress(stored))
    progress = {name: value for name, value in stored.items() if name in _STORED_PROGRESS}
    return Task.model_validate({"definition": definition, **progress})


StoredTask = Annotated[Any, pydantic.PlainValidator(_from_flat)]


class Tasks:
    """This immutable list holds an agent's tasks, in the plan's order.

    Changing one costs the same however many there are. The counts and graph are never stored.
    """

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

    def whole(self, task: Task) -> Task:
        """Return the sweep that the task is a member of, or else the task itself."""
        return self.get(task.parent) or task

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
    """These indexes say how the definitions refer to each other, by id."""

    top_level: Ids
    members: dict[str, Ids]
    added: "HashTrieMap[str, Ids]"  # by the task that added them, to run after it
    delegates: "HashTrieMap[str, Ids]"  # by the task that waits for them
    last_added: "HashTrieMap[str, Ids]"  # those of them that no other one of them follows
    followers: "HashTrieMap[str, Ids]"  # have it in `after`, and were not added by it

    @staticmethod
    def of(definitions: Iterable[Definition]) -> "Graph":
        members, added, delegates, followers = (defaultdict[str, list[str]](list) for _ in range(4))
        top_level, followed = list[str](), set()
        for one in definitions:
            (members[one.parent] if one.parent else top_level).append(one.id)
            if one.added_by:
                (delegates if one.role == "delegate" else added)[one.added_by].append(one.id)
                followed |= {(one.added_by, name) for name in one.after}
            for name in set(one.after) - {one.added_by}:
                followers[name].append(one.id)
        last = {k: [one for one in ids if (k, one) not in followed] for k, ids in added.items()}
        persistent = (HashTrieMap(_frozen(index)) for index in (added, delegates, last, followers))
        return Graph(tuple(top_level), _frozen(members), *persistent)

    def with_last(self, new: Definition) -> "Graph | None":
        """Extend the graph by one task, or return None if it must be built anew."""
        if new.parent:
            return None
        added, delegates = self.added, self.delegates
        last, followers = self.last_added, self.followers
        if (adder := new.added_by) and new.role == "delegate":
            delegates = delegates.insert(adder, (*(delegates.get(adder) or ()), new.id))
        elif adder:
            added = added.insert(adder, (*(added.get(adder) or ()), new.id))
            still_last = (name for name in last.get(adder) or () if name not in new.after)
            last = last.insert(adder, (*still_last, new.id))
        for name in set(new.after) - {adder}:
            followers = followers.insert(name, (*(followers.get(name) or ()), new.id))
        return Graph((*self.top_level, new.id), self.members, added, delegates, last, followers)


def _latest(tasks: Iterable[Task]) -> Ids:
    return tuple(task.id for task in sorted(tasks, key=lambda task: task.turn)[-LATEST_DONE:])


def _frozen(index: dict[str, list[str]]) -> dict[str, Ids]:
    return {name: tuple(ids) for name, ids in index.items()}
