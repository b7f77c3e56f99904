"""What is tracked of repairs, reviews and changes to the plan, and the answers of past cycles."""

from dataclasses import dataclass, field

from pydantic import AwareDatetime, NonNegativeInt

from agent.state.base import Frozen


@dataclass(frozen=True, kw_only=True, slots=True)
class Recovery(Frozen):
    """What is counted and remembered for the current goal or cycle, and reset for the next."""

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


@dataclass(frozen=True, kw_only=True, slots=True)
class Evidence(Frozen):
    """A tool's output, as evidence."""

    step: str  # the call's id
    call: str  # as text, shortened
    excerpt: str
    has_value: bool = False  # the excerpt has the finding's value; or else it is only the latest


@dataclass(frozen=True, kw_only=True, slots=True)
class CycleAnswer(Frozen):
    cycle: int
    at: AwareDatetime
    answer: str
    fault: str = ""
    warnings: tuple[str, ...] = ()
