"""A task: its definition, which a plan or a model gives, and its progress."""

from dataclasses import dataclass
from datetime import datetime
from typing import Any, Literal

from pydantic import JsonValue

from agent.state.attempt import Attempt, Conversation, InJob, Job, Listed, Phase, Sleeping
from agent.state.recovery import Evidence
from agent.state.resources import Executor, Resources

TaskStatus = Literal["pending", "in_progress", "completed", "failed", "skipped"]
Source = Literal["plan", "model", "person"]
Role = Literal["repair", "review", "output", "chat"]


@dataclass(frozen=True, slots=True)
class ForModel:
    """The model works on it, with tools."""


@dataclass(frozen=True, slots=True)
class Command:
    line: str
    once: bool = False  # it is not safe to repeat


@dataclass(frozen=True, slots=True)
class Sweep:
    """One member task for each item."""

    items: str | tuple[JsonValue, ...]  # a file, or the items
    each: ForModel | Command


@dataclass(frozen=True, kw_only=True, slots=True)
class Definition:
    id: str
    description: str
    kind: ForModel | Command | Sweep
    after: tuple[str, ...] = ()
    before: tuple[str, ...] = ()  # tasks that were planned earlier, and wait for this one too
    parent: str | None = None  # the sweep that it is a member of
    item: JsonValue = None
    inputs: tuple[str, ...] = ()
    check: str | None = None
    shell: str | None = None  # in place of bash
    timeout: float | None = None
    retries: int = 0
    executor: Executor | None = None  # in place of --executor
    resources: Resources | None = None
    approval: bool = False
    allow_failure: bool = False
    repeatable: bool = False  # its command may run again after it was lost with its machine
    sandbox: bool | None = None  # in place of the agent's setting
    source: Source = "person"
    added_by: str | None = None
    role: Role | None = None  # a repair's task is the first of `before`
    lineage: tuple[int, ...] = ()  # of the chain of tasks that added it; see tools/loops.py

    @property
    def command(self) -> Command | None:
        """Its own, or that of its members. None if a model does the work."""
        kind = self.kind.each if isinstance(self.kind, Sweep) else self.kind
        return kind if isinstance(kind, Command) else None

    @property
    def run(self) -> str | None:
        return command.line if (command := self.command) else None

    @property
    def foreach(self) -> str | tuple[JsonValue, ...] | None:
        return self.kind.items if isinstance(self.kind, Sweep) else None

    @property
    def once(self) -> bool:
        return command.once if (command := self.command) else False


@dataclass(frozen=True, slots=True)
class Task:
    definition: Definition
    status: TaskStatus = "pending"
    result: str | None = None
    attempts: int = 0
    retries_used: int = 0
    turn: int = 0  # its place among all the starts of tasks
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
    attempt: Attempt | None = None
    revised: Definition | Literal["removed"] | None = None  # by the plan file, since it began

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
        return self.parent if self.parent and self.definition.command else self.id

    @property
    def kind(self) -> ForModel | Command | Sweep:
        return self.definition.kind

    @property
    def repair_of(self) -> str | None:
        return (
            next(iter(self.definition.before), None) if self.definition.role == "repair" else None
        )

    @property
    def can_be_repaired(self) -> bool:
        is_own = self.definition.source == "model" and not (self.definition.role or self.parent)
        return is_own and self.blocks

    @property
    def is_sweep(self) -> bool:
        return isinstance(self.definition.kind, Sweep)

    @property
    def latest(self) -> Definition:
        """As the plan file has it now."""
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
    def conversation(self) -> Conversation:
        return (self.attempt or _NEW).conversation

    @property
    def shown(self) -> dict[str, Any]:
        names = ("id", "description", "status", "result", "attempts", "parent", "stale")
        more = {"role": self.definition.role, "blocks": self.blocks}
        return {name: getattr(self, name) for name in names} | more


_NEW = Attempt()
