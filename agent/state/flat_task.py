"""A task as one flat object, which is its form in checkpoints and events."""

from dataclasses import dataclass, fields
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, JsonValue, NonNegativeInt, PositiveFloat

from agent.state.attempt import Attempt
from agent.state.base import Frozen
from agent.state.format_1 import upgrade_attempt
from agent.state.recovery import Evidence
from agent.state.resources import Executor, Resources
from agent.state.task import Command, Definition, ForModel, Role, Source, Sweep, Task, TaskStatus

_ALWAYS_STORED = ("id", "description", "status", "result", "attempts")


@dataclass(frozen=True, kw_only=True, slots=True)
class FlatTask(Frozen):
    id: str
    description: str
    status: TaskStatus = "pending"
    result: str | None = None
    attempts: NonNegativeInt = 0
    after: tuple[str, ...] = ()
    before: tuple[str, ...] = ()
    run: str | None = None
    foreach: str | tuple[JsonValue, ...] | None = None
    parent: str | None = None
    item: JsonValue = None
    inputs: tuple[str, ...] = ()
    check: str | None = None
    shell: str | None = None
    timeout: PositiveFloat | None = None
    retries: NonNegativeInt = 0
    retries_used: NonNegativeInt = 0
    once: bool = False
    executor: Executor | None = None
    resources: Resources | None = None
    approval: bool = False
    allow_failure: bool = False
    repeatable: bool = False
    sandbox: bool | None = None
    source: Source = "person"
    added_by: str | None = None
    role: Role | None = None
    lineage: tuple[int, ...] = ()
    turn: NonNegativeInt = 0
    read: tuple[str, ...] = ()
    stale: str | None = None
    outcome_unknown: tuple[str, ...] = ()
    failed_a_check: bool = False
    needs_rerun_approval: bool = False
    denied: bool = False
    called: tuple[str, ...] = ()
    ask_before: tuple[str, ...] = ()
    skip_reason: str | None = None
    skipped_by: str | None = None
    evidence: tuple[Evidence, ...] = ()
    unchecked: str = ""
    work: Annotated[Attempt | None, BeforeValidator(upgrade_attempt)] = None
    revised: "FlatTask | Literal['removed'] | None" = None

    def to_definition(self) -> Definition:
        work = Command(self.run, self.once) if self.run else ForModel()
        kind = work if self.foreach is None else Sweep(self.foreach, work)
        return Definition(kind=kind, **{name: getattr(self, name) for name in _COMMON})

    def to_task(self) -> Task:
        revised = self.revised
        return Task(
            self.to_definition(),
            attempt=self.work,
            revised=revised.to_definition() if isinstance(revised, FlatTask) else revised,
            **{name: getattr(self, name) for name in _PROGRESS},
        )


_DEFAULTS = {field.name: field.default for field in fields(FlatTask)}
_COMMON = [field.name for field in fields(Definition) if field.name in _DEFAULTS]
_PROGRESS = [field.name for field in fields(Task) if field.name in _DEFAULTS.keys() - {"revised"}]
_OPTIONAL_DEFINED = [
    (name, _DEFAULTS[name])
    for name in (*_COMMON, "run", "foreach", "once")
    if name not in _ALWAYS_STORED
]
_OPTIONAL_PROGRESS = [(name, _DEFAULTS[name]) for name in _PROGRESS if name not in _ALWAYS_STORED]


def flattened(task: Task) -> dict[str, Any]:
    """Without the fields that are not set, which would be most of a large sweep's checkpoint."""
    flat = {name: getattr(task, name) for name in _ALWAYS_STORED}
    for part, optional in ((task.definition, _OPTIONAL_DEFINED), (task, _OPTIONAL_PROGRESS)):
        for name, default in optional:
            if (value := getattr(part, name)) != default:
                flat[name] = value
    if task.attempt:
        flat["work"] = task.attempt
    if task.revised:
        flat["revised"] = (
            task.revised if task.revised == "removed" else flattened(Task(task.latest))
        )
    return flat
