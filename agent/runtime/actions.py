"""A decision returns one of these actions, and a performer carries it out."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from agent.common.errors import Pause
from agent.state.attempt import Background, Job
from agent.state.events import CycleEnded, Event
from agent.state.model import Call, Stop
from agent.state.task import Task

CallOutcome = Literal["ok", "error", "unknown"]


@dataclass(frozen=True)
class Record:
    """Change the state with no other effect: to ask the user, sleep, retry or finish, say.

    With no events, the state is left as it is, and the next action is decided again.
    """

    events: Sequence[Event] = ()
    notice: str = ""
    pause: Pause | None = None  # the task pauses once the events are recorded


@dataclass(frozen=True)
class Start:
    """Hash the task's inputs, and begin an attempt."""

    task: Task


@dataclass(frozen=True)
class ListItems:
    sweep: Task


@dataclass(frozen=True)
class AskModel:
    """Ask for the task's next step. If the request would not fit, compact the task first."""

    task: Task


@dataclass(frozen=True)
class CallTool:
    task: Task
    call: Call


@dataclass(frozen=True)
class FinishCall:
    """Store a call's result. A long one goes to a file, and the model gets an excerpt."""

    task: Task
    call: Call
    text: str
    outcome: CallOutcome = "ok"
    seconds: float = 0
    changes: Sequence[Event] = ()  # the call's changes are stored with it or not at all
    images: tuple[str, ...] = ()  # references to stored files
    is_excerpt: bool = False  # the text is cut already, so it is not cut again


@dataclass(frozen=True)
class RunCommand:
    """Start the job or find it again, and wait for its end unless it is a background job."""

    task: Task
    job: Job
    call: Call | None = None  # None for a task's own command, or a check


@dataclass(frozen=True)
class CheckCode:
    """Before the person's own command runs unconfined, see whether a model has changed code."""

    task: Task
    job: Job  # it starts if no model has changed code
    is_check: bool


@dataclass(frozen=True)
class CheckInputs:
    """Before the work counts as done, see whether any task's inputs have changed since it ran."""


@dataclass(frozen=True)
class CheckCommand:
    """Read a background command's status and new output, once any wait for it is over."""

    task: Task
    call: Call
    command: Background
    stop: bool = False  # end it first


@dataclass(frozen=True)
class CloseCommands:
    """End the background commands of tasks that have ended."""

    commands: list[Background]


@dataclass(frozen=True)
class CancelCommand:
    job: Job
    events: Sequence[Event]  # stored first


@dataclass(frozen=True)
class PlanGoal:
    """Ask the model for the tasks of the first goal that has none."""


@dataclass(frozen=True)
class Look:
    """Run a call that the model has made before it plans. Such calls only read."""

    call: Call


@dataclass(frozen=True)
class EndCycle:
    """Write the cycle's report."""

    ending: Stop
    event: CycleEnded


Effect = (
    Start
    | ListItems
    | AskModel
    | CallTool
    | FinishCall
    | RunCommand
    | CheckCode
    | CheckInputs
    | CheckCommand
    | CloseCommands
    | CancelCommand
    | PlanGoal
    | Look
    | EndCycle
)
Action = Effect | Record
