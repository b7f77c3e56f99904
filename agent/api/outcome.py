"""How a run ended."""

from dataclasses import dataclass, field, replace
from datetime import datetime
from pathlib import Path
from typing import Any

from agent.state.answer import answer_of, warnings_of
from agent.state.model import AgentState, Stop
from agent.state.queries import last_result, unanswered, wake_at
from agent.store.layout import Home


@dataclass(frozen=True)
class Outcome:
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


def outcome_of(stop: Stop, home: Home | None = None, state: AgentState | None = None) -> Outcome:
    outcome = Outcome(
        stop.status, stop.reason, stop.detail, stop.exit_code, home.id if home else None
    )
    if home is None or state is None:
        return outcome
    return replace(
        outcome,
        result=last_result(state),
        tasks=[task.shown for task in state.tasks.values()],
        findings={key: finding.value for key, finding in state.findings.items()},
        requests=[request.shown for request in unanswered(state)],
        report=home.folder / "report.md" if stop.status in ("completed", "failed") else None,
        wake_at=wake_at(state),
        warnings=warnings_of(state),
        answer=answer_of(state),
    )
