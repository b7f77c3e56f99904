"""Where the current attempt at a task stands."""

from dataclasses import dataclass, field, fields
from typing import Annotated, Any, Literal

from pydantic import AwareDatetime, Field, NonNegativeFloat, NonNegativeInt, PositiveFloat

from agent.state.base import Frozen
from agent.state.options import Executor
from agent.state.recovery import Evidence
from agent.state.resources import Resources


@dataclass(frozen=True, kw_only=True, slots=True)
class Job(Frozen):
    name: Annotated[str, Field(pattern=r"^[\w-]+$")]
    command: str
    timeout: PositiveFloat | None = None
    shell: str | None = None  # from the plan file, in place of bash
    by_model: bool = False  # a model wrote the command
    background: bool = False  # its task goes on once it has started
    sandboxed: bool = False
    outside: bool = False  # the user has let it leave the sandbox
    claimed: bool = False  # a supervisor or a scheduler has accepted it
    executor: Executor = "local"
    resources: Resources | None = None
    native_id: str | None = None  # the scheduler's


@dataclass(frozen=True, kw_only=True, slots=True)
class Ending(Frozen):
    status: Literal["completed", "failed"]
    result: str
    evidence: tuple[Evidence, ...] = ()  # as in Task
    unchecked: str = ""
    output: str | None = None  # the typed result, as JSON; `result` may be only an excerpt


@dataclass(frozen=True, kw_only=True, slots=True)
class Idle(Frozen):
    """Nothing is in flight."""

    type: Literal["idle"] = "idle"
    repeating: bool = False  # the first open call was cut off, and is to run again


@dataclass(frozen=True, kw_only=True, slots=True)
class InTool(Frozen):
    """The first open call has started."""

    type: Literal["tool"] = "tool"
    abandoned: bool = False  # the run was stopped, and did not crash


@dataclass(frozen=True, kw_only=True, slots=True)
class InJob(Frozen):
    type: Literal["job"] = "job"
    job: Job


@dataclass(frozen=True, kw_only=True, slots=True)
class Sleeping(Frozen):
    type: Literal["sleeping"] = "sleeping"
    wake_at: AwareDatetime
    seconds: NonNegativeFloat  # the length that was asked for
    job: str | None = None  # the name of a background job, whose end also ends the wait


@dataclass(frozen=True, kw_only=True, slots=True)
class Listed(Frozen):
    """A sweep has its members."""

    type: Literal["listed"] = "listed"
    released: bool = False  # they may start


Phase = Idle | InTool | InJob | Sleeping | Listed


@dataclass(frozen=True, kw_only=True, slots=True)
class ConversationState(Frozen):
    """What is tracked beside the messages of a task for a model."""

    call_failed: bool = False  # one of the latest reply's
    idle_replies: NonNegativeInt = 0  # in a row, without a call
    filtered_replies: NonNegativeInt = 0  # in a row
    recent_calls: tuple[int, ...] = ()  # checksums of calls with their results
    repeats: NonNegativeInt = 0  # calls in a row that were among those
    seconds: NonNegativeFloat = 0  # in replies and tools, and not in stops or outages
    summary: str = ""  # of the messages that were compacted away
    notes: tuple[str, ...] = ()  # to be appended before the next request
    unheard: bool = False  # among them is something that the user said
    # How many directions the system prompt holds, once there are later ones. Those are appended.
    directions: NonNegativeInt | None = None


@dataclass(frozen=True, kw_only=True, slots=True)
class Attempt(Frozen):
    phase: Annotated[Phase, Field(discriminator="type")] = field(default_factory=Idle)
    crashes: NonNegativeInt = 0  # of the current call or command
    ending: Ending | None = None  # proposed, and awaiting its checks
    checks_passed: tuple[str, ...] = ()
    checks_failed: NonNegativeInt = 0
    sandboxed: bool = False  # as it began, which may be why it needed no approval
    conversation: ConversationState = field(default_factory=ConversationState)

    @property
    def is_completing(self) -> bool:
        return self.ending is not None and self.ending.status == "completed"


def upgrade_attempt(stored: Any) -> Any:
    """Convert an attempt of format 1, which was one wide object with no `phase`."""
    if not isinstance(stored, dict) or "phase" in stored:
        return stored
    rest = dict(stored)
    names = ("call", "job", "wake_at", "waited", "sweep")
    call, job, wake_at, waited, sweep = (rest.pop(name, None) for name in names)
    phase: dict[str, Any] = {"type": "idle", "repeating": call == "again"}
    if job:
        phase = {"type": "job", "job": job}
    elif wake_at:
        phase = {"type": "sleeping", "wake_at": wake_at, "seconds": waited or 0}
    elif call in ("started", "abandoned"):
        phase = {"type": "tool", "abandoned": call == "abandoned"}
    elif sweep and not rest.get("ending"):
        phase = {"type": "listed", "released": sweep == "released"}
    conversation = {
        one.name: rest.pop(one.name) for one in fields(ConversationState) if one.name in rest
    }
    return {"phase": phase, "conversation": conversation, **rest}
