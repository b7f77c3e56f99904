"""The parts that the prompts for a task and for planning share."""

import sys
from collections.abc import Iterable, Sequence
from datetime import datetime

from agent.state import directions
from agent.state.clean import as_text, one_line, shorten
from agent.state.context_files import AGENTS_FILE, SKILLS_FOLDER, ContextFiles
from agent.state.model import AgentState
from agent.state.prose import fitting, section, sections
from agent.state.queries import has_a_workspace
from agent.state.task import Task

SHOWN_FILES = 30


def instructions(
    state: AgentState, known: Iterable[str], budget: int, count: int | None = None
) -> list[str]:
    """Say what the user wants, with the first `count` of their directions."""
    further_goals, said = directions.for_a_prompt(state, budget, count)
    standing = sections(state.options.system, state.instructions)
    return [
        section("Background, from the person's chats", known),
        f"Goal: {state.goals[0]}",
        further_goals,
        *_context_files(state.context_files, budget),
        standing and f"The person's instructions:\n{standing}",
        said,
    ]


def is_context_whole(state: AgentState, budget: int) -> bool:
    files = state.context_files
    return _context_files(files, budget) == _context_files(files, sys.maxsize)


def _context_files(files: ContextFiles, budget: int) -> list[str]:
    text, most = files.instructions, _rounded_down(budget // 4)
    if len(text) > most:
        text = f"{text[:most]}\n[Read the rest in {AGENTS_FILE}.]"
    skills = (f"- {one.name} ({one.path}): {one.description}" for one in files.skills)
    listed = fitting(skills, _rounded_down(budget // 6), f"(there are more in {SKILLS_FOLDER})")
    return [
        text and f"The workspace's {AGENTS_FILE}, which is to be followed:\n{text}",
        section("Skills. When one fits the work, read its file and follow it", listed),
    ]


def _rounded_down(size: int) -> int:
    """Round down to a power of two: the budget varies, and the prompt's bytes should not."""
    return 1 << max(size.bit_length() - 1, 0)


def situation(
    state: AgentState, files: Sequence[str], now: datetime, budget: int, needed: Iterable[str] = ()
) -> list[str]:
    """Give the date, the files, the results of the `needed` and latest tasks, and the findings."""
    listing = ", ".join(files[:SHOWN_FILES]) + (", and more" if len(files) > SHOWN_FILES else "")
    listing, tasks = shorten(listing, budget // 10) or "none", state.tasks
    shown = (*filter(None, map(tasks.get, needed)), *tasks.latest_done())
    results = (_result(task, budget // 12) for task in {one.id: one for one in shown}.values())
    findings = (
        f"- {key}: {shorten(as_text(finding.value), budget // 20)}"
        for key, finding in reversed(state.findings.items())
    )
    return [
        f"Today is {now.astimezone():%Y-%m-%d}.",
        _cycle(state, budget // 10),
        f"Files in the workspace: {listing}" if has_a_workspace(state) else "",
        section("Results of earlier tasks", _newest(results, budget // 5, "get_progress")),
        section("Findings", _newest(findings, budget // 6, "recall_finding")),
    ]


def _result(task: Task, budget: int) -> str:
    line = f"- {task.id} ({one_line(task.description, 120)}): {shorten(task.result or '', budget)}"
    if task.is_sweep:
        return f'{line} Read the results with get_progress(task="{task.id}").'
    return f"{line} (This task failed.)" if task.status == "failed" else line


def _cycle(state: AgentState, budget: int) -> str:
    if not state.options.every:
        return ""
    cycle = state.cycle
    last = cycle.last_result and f" The last one ended so: {shorten(cycle.last_result, budget)}"
    return f"This work recurs ({state.options.every}), and this is its cycle {cycle.number}.{last}"


def _newest(lines: Iterable[str], budget: int, tool: str) -> list[str]:
    """Takes lines newest first, and returns as many as fit, oldest first."""
    return fitting(lines, budget, f"(there are more: use {tool})")[::-1]
