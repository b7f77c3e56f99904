"""Record where an attempt at a task stands, with its commands and its recovery."""

import re
import signal
from dataclasses import field, fields
from typing import Annotated, Any, Literal

import pydantic
from pydantic import AwareDatetime, Field, NonNegativeFloat, NonNegativeInt, PositiveInt

from agent.common.times import Duration
from agent.state.base import Frozen
from agent.state.options import Executor

TIMED_OUT = 124  # the exit code of timeout(1)


def _one_word(text: str) -> str:
    # PSI/J writes these into a script, and its quoting breaks on anything else.
    if not re.fullmatch(r"[\w@%+=:,./-]+", text, re.ASCII):
        raise ValueError(f"{text[:40]!r} may hold only letters, digits and _@%+=:,./-")
    return text


def _in_bytes(given: object) -> object:
    if given is None or (isinstance(given, int) and given >= 1024**2):  # bytes, as it is stored
        return given
    text = str(given).strip()
    if not (size := re.fullmatch(r"(\d+(?:\.\d+)?) *([MGT])I?B?", text.upper())):
        raise ValueError(f"{text[:40]!r} is not a size with a unit, such as 500M or 4G")
    return max(int(float(size[1]) * 1024 ** ("MGT".index(size[2]) + 2)), 1024**2)


Word = Annotated[str, pydantic.AfterValidator(_one_word)]


class Resources(Frozen):
    queue: Word | None = None
    account: Word | None = None
    nodes: PositiveInt | None = None
    cpus: PositiveInt | None = None  # on each node
    gpus: PositiveInt | None = None
    memory: Annotated[PositiveInt, pydantic.BeforeValidator(_in_bytes)] | None = None
    time: Duration | None = None
    options: dict[Word, Word] | None = None  # the scheduler's own


class Job(Frozen):
    name: Annotated[str, Field(pattern=r"^[\w-]+$")]
    command: str
    timeout: pydantic.PositiveFloat | None = None
    shell: str | None = None  # from the plan file, in place of bash
    by_model: bool = False  # a model wrote the command
    background: bool = False  # its task goes on once it has started
    sandboxed: bool = False
    outside: bool = False  # the user has let it leave the sandbox
    claimed: bool = False  # a supervisor or a scheduler has accepted it
    executor: Executor = "local"
    resources: Resources | None = None
    native_id: str | None = None  # the scheduler's


class Background(Frozen):
    """A background command runs while its task goes on."""

    job: Job
    task_id: str
    turn: NonNegativeInt  # of the attempt that started it, with which it ends
    read: NonNegativeInt = 0  # bytes of its output that the model has been given
    ended: bool = False  # and the model has been told


def handle_of(job: Job) -> str:
    """Return the name by which the model and the user know a job."""
    return f"job-{job.name.partition('-')[0]}"


class Exit(pydantic.BaseModel):
    """An exit record says how a command ended."""

    ended: Literal["exited", "timeout", "cancelled", "lost", "scheduler", "elsewhere"]
    detail: str = ""  # what the scheduler did
    code: int | None = None
    seconds: float = 0
    output_crc: int | None = None
    started: bool = True  # a cluster job can end in the queue
    left_behind: str = ""  # describes the processes that outlived the command
    sandbox_note: str = ""  # what the sandbox could not do, or did afterwards
    network_note: str = ""  # the hosts that the command could not reach

    @property
    def remark(self) -> str:
        return " ".join(filter(None, (self.left_behind, self.sandbox_note, self.network_note)))

    @property
    def cut_off(self) -> bool:
        return self.ended in ("cancelled", "lost", "elsewhere")

    @property
    def ended_early(self) -> bool:
        """Return whether a timeout, scheduler or signal ended the command before it was done."""
        if self.ended == "exited":  # a shell gives 128+n for a child that signal n killed
            code = self.code or 0
            by_signal = code < 0 or 128 < code < 128 + signal.NSIG
            return code == TIMED_OUT or (by_signal and code != 128 + signal.SIGPIPE)
        return self.started

    @property
    def succeeded(self) -> bool:
        return self.ended == "exited" and self.code == 0


class Evidence(Frozen):
    """An excerpt of a tool's output supports a finding or a review."""

    step: str  # the call's id
    call: str  # as text, shortened
    excerpt: str
    has_value: bool = False  # the excerpt has the finding's value; or else it is only the latest


class Ending(Frozen):
    status: Literal["completed", "failed"]
    result: str
    evidence: tuple[Evidence, ...] = ()  # as in Task
    unchecked: str = ""
    output: str | None = None  # the typed result, as JSON; `result` may be only an excerpt


class Idle(Frozen):
    """Nothing is in flight."""

    type: Literal["idle"] = "idle"
    repeating: bool = False  # the first open call was cut off, and is to run again


class InTool(Frozen):
    """The first open call has started."""

    type: Literal["tool"] = "tool"
    abandoned: bool = False  # the run was stopped, and did not crash


class InJob(Frozen):
    type: Literal["job"] = "job"
    job: Job


class Sleeping(Frozen):
    type: Literal["sleeping"] = "sleeping"
    wake_at: AwareDatetime
    seconds: NonNegativeFloat  # the length that was asked for
    job: str | None = None  # the name of a background job, whose end also ends the wait


class Listed(Frozen):
    """A sweep has its members."""

    type: Literal["listed"] = "listed"
    released: bool = False  # they may start


Phase = Idle | InTool | InJob | Sleeping | Listed


class ConversationState(Frozen):
    """A model's task keeps these counts and notes beside its messages."""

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


class Recovery(Frozen):
    """Repairs, reviews and changes to the plan are tracked here, for one goal or cycle."""

    repairs: NonNegativeInt = 0
    reviews: NonNegativeInt = 0
    tasks: NonNegativeInt = 0  # that a model has planned or added; 0 for a plan file
    first_turn: NonNegativeInt = 0  # of its tasks; earlier ones were for another goal
    to_repair: tuple[str, ...] = ()  # the tasks whose failure has had no repair
    warnings: tuple[str, ...] = ()  # of changes to the plan that may hide a failure
    masked: tuple[str, ...] = ()  # failed commands that a model has changed so that they pass
    accepted: tuple[str, ...] = ()  # doubts about the work, by the person
    unreviewed: bool = False  # a task has run since the last review
    repeats: dict[str, int] = field(default_factory=dict)  # by a task's id, or TaskEdited.key
    ran_once: tuple[str, ...] = ()  # `once` commands that had run, and that a redo has removed
    output: str | None = None  # the typed result, as JSON, until more work begins
    output_asked: bool = False  # a task was added to give it
    earlier_answer: str | None = None  # to the goal before this one


class CycleAnswer(Frozen):
    cycle: int
    at: AwareDatetime
    answer: str
    fault: str = ""
    warnings: tuple[str, ...] = ()
