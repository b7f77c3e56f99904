"""The sections that `report.md` and `report.html` share, as plain text for each to escape."""

import shlex
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from agent.state.answer import answering_task
from agent.state.clean import as_text, one_line
from agent.state.durations import format_time
from agent.state.model import AgentState
from agent.state.recovery import Evidence


class Citation(NamedTuple):
    step: str  # the page links to it
    text: str


class ReportItem(NamedTuple):
    title: str
    text: str = ""  # shown as it is, in a block
    note: str = ""
    citations: tuple[Citation, ...] = ()
    is_diff: bool = False


def sections(state: AgentState, changes: list[ReportItem]) -> dict[str, Iterable[ReportItem]]:
    return {
        "Failed or skipped": (
            ReportItem(f"{task.id} ({task.status}): {one_line((task.result or '')[-300:], 300)}")
            for task in state.tasks.values()
            if task.status in ("failed", "skipped")
        ),
        "Changed files": changes,
        "The latest messages from the model": (
            ReportItem(f"{format_time(one.at)}, {one.task_id}", one.text)
            for one in state.notifications
        ),
        "Findings": _findings(state),
        "The latest changes to the plan": (
            ReportItem(f"{format_time(one.at)}: {one.text}") for one in state.revisions
        ),
    }


def evidence_for_the_answer(state: AgentState) -> list[Citation]:
    task = answering_task(state)
    return [_cite("Checked in", one) for one in task.evidence] if task else []


def _findings(state: AgentState) -> Iterator[ReportItem]:
    for key, finding in state.findings.items():
        citations = []
        if (step := finding.step) and finding.task_id:
            show = shlex.join(("--show", state.identity.id, "--task", finding.task_id))
            citations.append(Citation(step, f"Recorded in step {step}; {show} has the steps."))
        if source := finding.source:
            lead = "From" if source.has_value else "No output has it word for word. The last was"
            citations.append(_cite(lead, source))
        yield ReportItem(key, as_text(finding.value), format_time(finding.at), tuple(citations))


def _cite(lead: str, source: Evidence) -> Citation:
    return Citation(source.step, f"{lead} step {source.step}, {source.call}: {source.excerpt}")
