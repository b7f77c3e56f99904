"""An agent's whole state. It grows with tasks and findings, and not with steps."""

from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from pydantic import (
    AwareDatetime,
    BeforeValidator,
    Field,
    JsonValue,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    WrapSerializer,
)

from agent.state.base import Frozen
from agent.state.options import Connection, Options, Quirks
from agent.state.resources import Executor, Resources
from agent.state.usage import Usage

TaskStatus = Literal["pending", "in_progress", "completed", "failed", "skipped"]


@dataclass(frozen=True, kw_only=True, slots=True)
class Identity(Frozen):
    id: str
    user: str
    created_at: AwareDatetime
    nonce: str  # keeps idempotency keys apart when two agents have one id


@dataclass(frozen=True, kw_only=True, slots=True)
class Call(Frozen):
    id: str
    name: str
    arguments: dict[str, JsonValue]
    fault: str | None = None  # why the arguments cannot be used
    stored: str | None = None  # the file with the whole arguments, when these are an excerpt


@dataclass(frozen=True, kw_only=True, slots=True)
class Native(Frozen):
    """Parts of a reply, such as reasoning, that only the model that made them gets back."""

    origin: str
    items: tuple[dict[str, JsonValue], ...]


@dataclass(frozen=True, kw_only=True, slots=True)
class Message(Frozen):
    task_id: str | None  # None while planning
    role: Literal["user", "assistant", "tool"]
    content: str
    calls: tuple[Call, ...] = ()
    call_id: str | None = None
    native: Native | None = None

    @property
    def size(self) -> int:
        extras = sum(len(str(call.arguments)) + 80 for call in self.calls)
        return len(self.content) + extras + (len(str(self.native.items)) if self.native else 0) + 40


@dataclass(frozen=True, kw_only=True, slots=True)
class Job(Frozen):
    name: Annotated[str, Field(pattern=r"^[\w-]+$")]
    command: str
    timeout: PositiveFloat | None = None
    claimed: bool = False  # a supervisor was seen to take it
    executor: Executor = "local"
    resources: Resources | None = None
    native_id: str | None = None  # the scheduler's


@dataclass(frozen=True, kw_only=True, slots=True)
class Ending(Frozen):
    status: Literal["completed", "failed"]
    result: str


@dataclass(frozen=True, kw_only=True, slots=True)
class Work(Frozen):
    """Where the current attempt at a task stands."""

    call: Literal["new", "started", "abandoned", "again"] = "new"  # the first unanswered one
    job: Job | None = None
    wake_at: AwareDatetime | None = None  # of the `wait` at hand
    waited: NonNegativeFloat = 0  # its length, in seconds
    crashes: NonNegativeInt = 0  # of the step at hand
    ending: Ending | None = None  # proposed, and awaiting its checks
    checks_passed: tuple[str, ...] = ()
    checks_failed: NonNegativeInt = 0
    call_failed: bool = False  # one of the latest reply's
    idle_replies: NonNegativeInt = 0  # in a row, without a call
    recent_calls: tuple[int, ...] = ()  # fingerprints of calls with their results
    repeats: NonNegativeInt = 0  # calls in a row that were among those
    seconds: NonNegativeFloat = 0  # in replies and tools, and not in stops or outages
    summary: str = ""  # of the messages that were compacted away
    notes: tuple[str, ...] = ()  # that another task was given first
    unheard: bool = False  # among them is something that the person said
    sweep: Literal["listed", "released"] | None = None  # its members may start once released

    @property
    def is_completing(self) -> bool:
        return self.ending is not None and self.ending.status == "completed"


@dataclass(frozen=True, kw_only=True, slots=True)
class Task(Frozen):
    id: str
    description: str
    status: TaskStatus = "pending"
    result: str | None = None
    attempts: NonNegativeInt = 0
    after: tuple[str, ...] = ()
    before: tuple[str, ...] = ()  # tasks that were planned earlier, and wait for this one too
    run: str | None = None
    foreach: str | tuple[JsonValue, ...] | None = None  # a file, or the items
    parent: str | None = None  # the sweep that it is a member of
    item: JsonValue = None
    inputs: tuple[str, ...] = ()
    check: str | None = None
    timeout: PositiveFloat | None = None
    retries: NonNegativeInt = 0
    retries_used: NonNegativeInt = 0
    once: bool = False
    executor: Executor | None = None  # in place of --executor
    resources: Resources | None = None
    approval: bool = False
    allow_failure: bool = False
    source: Literal["plan", "model", "person"] = "person"
    added_by: str | None = None
    turn: NonNegativeInt = 0  # its place among all the starts of tasks
    read: tuple[str, ...] = ()  # a digest of each input as it started, or of a sweep's file
    stale: str | None = None  # why its result is out of date
    outcome_unknown: tuple[str, ...] = ()  # what was cut off, in this attempt or an earlier one
    work: Work | None = None
    # What the plan file has made of it since it began.
    revised: "Task | Literal['removed'] | None" = None

    @property
    def done(self) -> bool:
        if self.status == "failed":  # a sweep allows the failure of its members, and not its own
            now = self.revised if isinstance(self.revised, Task) else self
            return now.allow_failure and self.foreach is None
        return self.status in ("completed", "skipped")

    @property
    def shown(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in (*_ALWAYS_STORED, "parent", "stale")}


_ALWAYS_STORED = ("id", "description", "status", "result", "attempts")


@dataclass(frozen=True, kw_only=True, slots=True)
class Finding(Frozen):
    value: JsonValue
    task_id: str | None
    at: AwareDatetime


@dataclass(frozen=True, kw_only=True, slots=True)
class Request(Frozen):
    """Something that waits for a person's yes or no, or for a question's answer."""

    number: int
    kind: Literal["call", "command", "rerun", "unrecorded", "question"]
    task_id: str | None
    question: str
    subject: str = ""  # what it is about, without the words that ask
    call_id: str | None = None
    scope: str | None = None  # what "always" would allow
    batch: str | None = None  # the sweep whose cut-off members can be ruled on together
    approved: bool | None = None
    reason: str = ""

    @property
    def shown(self) -> dict[str, Any]:
        fields = {"number", "kind", "question", "subject", "task_id", "batch"}
        return self.model_dump(include=fields)


@dataclass(frozen=True, kw_only=True, slots=True)
class Stop(Frozen):
    status: Literal["completed", "failed", "paused", "sleeping", "interrupted", "crashed"]
    reason: str
    detail: str = ""
    exit_code: int


@dataclass(frozen=True, kw_only=True, slots=True)
class Incident(Frozen):
    at: AwareDatetime
    text: str


@dataclass(frozen=True, kw_only=True, slots=True)
class Cycle(Frozen):
    number: NonNegativeInt = 1
    began_at: AwareDatetime | None = None  # the first began with the agent
    next_at: AwareDatetime | None = None  # set once this one has ended
    failed_before: NonNegativeInt = 0  # cycles in a row
    last_result: str = ""  # of the cycle before


@dataclass(frozen=True, kw_only=True, slots=True)
class PlanSource(Frozen):
    digest: str
    goal: str


def _by_id(tasks: object) -> object:
    if not isinstance(tasks, list):
        raise ValueError("should be a list")
    indexed: dict[str, object] = {}
    for place, task in enumerate(tasks):
        name = str(task.get("id", place) if isinstance(task, dict) else getattr(task, "id", place))
        if name in indexed:
            raise ValueError(f"two tasks have the id {name!r}")
        indexed[name] = task
    return indexed


def _as_list(tasks: dict[str, Task], dump: Any) -> Any:
    """Without the fields that are not set, which would be most of a large sweep's checkpoint."""
    unset = {name: field.default for name, field in Task.__dataclass_fields__.items()}
    return [
        {
            name: value
            for name, value in dump({task.id: task})[task.id].items()
            if name in _ALWAYS_STORED or getattr(task, name) != unset[name]
        }
        for task in tasks.values()
    ]


Tasks = Annotated[dict[str, Task], BeforeValidator(_by_id), WrapSerializer(_as_list)]


@dataclass(frozen=True, kw_only=True, slots=True)
class AgentState(Frozen):
    identity: Identity
    updated_at: AwareDatetime
    stop: Stop | None = None  # None while running, and so after a crash
    goals: Annotated[tuple[str, ...], Field(min_length=1)]
    goals_planned: NonNegativeInt = 0
    goal_checked: str | None = None  # the --check command that has passed
    instructions: str = ""
    directions: tuple[str, ...] = ()  # from --tell
    unheard: tuple[str, ...] = ()  # those of them that no model has been shown
    tasks: Tasks  # a list on disk
    findings: dict[str, Finding]
    requests: tuple[Request, ...] = ()
    always_allowed: tuple[str, ...] = ()
    usage: Usage = field(default_factory=Usage)
    cycle: Cycle = field(default_factory=Cycle)
    options: Options
    connection: Connection | None = None
    quirks: Quirks = field(default_factory=Quirks)
    tool_names: tuple[str, ...] = ()
    plan_source: PlanSource | None = None
    incidents: tuple[Incident, ...] = ()  # the latest stops and recoveries
    notes: tuple[str, ...] = ()  # for the model, before its next call
    briefed_at: AwareDatetime | None = None  # when the model last replied, or was told the time
    calls_made: NonNegativeInt = 0
    tasks_started: NonNegativeInt = 0
    jobs_made: NonNegativeInt = 0
    commands_run: NonNegativeInt = 0  # the jobs that were no checks
    requests_made: NonNegativeInt = 0
    mail_read: tuple[str, ...] = ()
    transcript: tuple[Message, ...]

    @property
    def has_unheard(self) -> bool:
        """Format 1 let an agent complete with some left. They start no new work."""
        return bool(self.unheard) and not (self.stop and self.stop.status == "completed")
