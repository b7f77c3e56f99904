"""A task: its definition, which a plan or a model gives, its progress, and its stored form."""

from dataclasses import dataclass, fields
from datetime import datetime
from typing import Annotated, Any, Literal

from pydantic import (
    BeforeValidator,
    Field,
    JsonValue,
    NonNegativeInt,
    PlainSerializer,
    PlainValidator,
)

from agent.state.attempt import (
    Attempt,
    ConversationState,
    InJob,
    Job,
    Listed,
    Phase,
    Sleeping,
    upgrade_attempt,
)
from agent.state.base import Frozen
from agent.state.durations import Duration
from agent.state.options import Executor
from agent.state.recovery import Evidence
from agent.state.resources import Resources

TaskStatus = Literal["pending", "in_progress", "completed", "failed", "skipped"]
Source = Literal["plan", "model", "person"]
TaskRole = Literal["repair", "review", "output", "chat"]


@dataclass(frozen=True, kw_only=True, slots=True)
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
    lineage: tuple[int, ...] = ()  # of the chain of tasks that added it; see tools/loops.py


def _without_progress(stored: object) -> object:
    if not isinstance(stored, dict):
        return stored
    return {name: value for name, value in stored.items() if name not in _STORED_PROGRESS}


# A definition is stored as a task that has not begun. An event has all of its fields.
StoredDefinition = Annotated[
    Definition,
    BeforeValidator(_without_progress),
    PlainSerializer(lambda definition: flattened(Task(definition), with_defaults=True)),
]


@dataclass(frozen=True, slots=True)
class Task(Frozen):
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
        """In the file history, a sweep of commands is one task, to save a snapshot of each."""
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
    def can_be_repaired(self) -> bool:
        is_own = self.definition.source == "model" and not (self.definition.role or self.parent)
        return is_own and self.blocks

    @property
    def is_sweep(self) -> bool:
        return self.definition.foreach is not None

    @property
    def latest(self) -> Definition:
        """The definition as the plan file has it now."""
        return self.revised if isinstance(self.revised, Definition) else self.definition

    @property
    def done(self) -> bool:
        if self.status == "failed":  # a sweep allows the failure of its members, and not its own
            return self.latest.allow_failure and not (self.is_sweep or self.denied)
        return self.status in ("completed", "skipped")

    @property
    def blocks(self) -> bool:
        """Whether it has failed, and the plan does not allow that."""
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
        """Whether this sweep's members may start."""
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


StoredTask = Annotated[Any, PlainValidator(_from_flat)]
