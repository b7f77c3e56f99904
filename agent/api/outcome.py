"""How a run ended."""

from dataclasses import dataclass, field, replace
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, cast, get_args

from typing_extensions import TypeVar

from agent.errors import Pause, PauseReason, UsageError
from agent.state.answer import answer_of, warnings_of
from agent.state.model import AgentState, Stop
from agent.state.queries import is_finished, last_result, unanswered, wake_at
from agent.store.layout import Home

if TYPE_CHECKING:
    from agent.tools.output_type import OutputType

Output = TypeVar("Output", default=Any, covariant=True)


@dataclass(frozen=True)
class Outcome(Generic[Output]):
    status: str  # completed, failed, paused, sleeping, interrupted or crashed
    reason: str  # one word, such as approval, budget or SIGINT
    detail: str
    exit_code: int
    id: str | None = None
    result: str | None = None  # of the last task that has one
    tasks: list[dict[str, Any]] = field(default_factory=list)
    findings: dict[str, Any] = field(default_factory=dict)
    requests: list[dict[str, Any]] = field(default_factory=list)  # those that await an answer
    report: Path | None = None
    wake_at: datetime | None = None
    warnings: list[str] = field(default_factory=list)  # of skipped work, or a changed check
    answer: str | None = None  # the review's, or that of the last task for a model, or `result`
    output: Output | None = None  # the typed result, once the work is done


def not_queued(outcome: Outcome) -> Exception:
    """For `submit`, which returns an id and so has to raise every other ending."""
    if outcome.reason in get_args(PauseReason):
        return Pause(cast(PauseReason, outcome.reason), outcome.detail)
    if outcome.id is None and outcome.status != "interrupted":
        return UsageError(outcome.detail)
    return Pause(
        "stopped",
        f"It was not queued: {outcome.status} ({outcome.reason}). {outcome.detail}".strip(),
    )


def outcome_of(
    stop: Stop, home: Home, state: AgentState | None, output_type: "OutputType | None"
) -> Outcome:
    """The outcome has an id only if the agent was stored, and details only with its `state`."""
    id = home.id if state or (home.id and home.checkpoint.exists()) else None
    outcome: Outcome = Outcome(stop.status, stop.reason, stop.detail, stop.exit_code, id)
    if state is None:
        return outcome
    output, warnings = None, warnings_of(state)
    if output_type and state.recovery.output and is_finished(state):
        try:
            output = output_type.parse(state.recovery.output)
        except ValueError as error:
            warnings.append(f"The stored result no longer fits the output's type: {error}.")
    return replace(
        outcome,
        result=last_result(state),
        tasks=[task.shown for task in state.tasks.values()],
        findings={key: finding.value for key, finding in state.findings.items()},
        requests=[request.shown for request in unanswered(state)],
        report=home.folder / "report.md" if stop.has_a_report else None,
        wake_at=wake_at(state),
        warnings=warnings,
        output=output,
        answer=answer_of(state),
    )
