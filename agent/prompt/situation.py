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
    state: AgentState, known: Iterable[str], room: int, count: int | None = None
) -> list[str]:
    """What the user wants, with the first `count` of their directions."""
    further_goals, said = directions.for_a_prompt(state, room, count)
    standing = sections(state.options.system, state.instructions)
    return [
        section("Background, from the person's chats", known),
        f"Goal: {state.goals[0]}",
        further_goals,
        *_context_files(state.context_files, room),
        standing and f"The person's instructions:\n{standing}",
        said,
    ]


def is_context_whole(state: AgentState, room: int) -> bool:
    files = state.context_files
    return _context_files(files, room) == _context_files(files, sys.maxsize)


def _context_files(files: ContextFiles, room: int) -> list[str]:
    text, most = files.instructions, _rounded_down(room // 4)
    if len(text) > most:
        text = f"{text[:most]}\n[Read the rest in {AGENTS_FILE}.]"
    skills = (f"- {one.name} ({one.path}): {one.description}" for one in files.skills)
    listed = fitting(skills, _rounded_down(room // 6), f"(there are more in {SKILLS_FOLDER})")
    return [
        text and f"The workspace's {AGENTS_FILE}, which is to be followed:\n{text}",
        section("Skills. When one fits the work, read its file and follow it", listed),
    ]


def _rounded_down(size: int) -> int:
    """To a power of two: the room varies, and the prompt's bytes should not."""
    return 1 << max(size.bit_length() - 1, 0)


def situation(
    state: AgentState, files: Sequence[str], now: datetime, room: int, needed: Iterable[str] = ()
) -> list[str]:
    """The date, the files, the results of the `needed` and the latest tasks, and the findings."""
    listing = ", ".join(files[:SHOWN_FILES]) + (", and more" if len(files) > SHOWN_FILES else "")
    tasks = state.tasks
    shown = (*filter(None, map(tasks.get, needed)), *tasks.latest_done())
    results = (_result(task, room // 12) for task in {one.id: one for one in shown}.values())
    findings = (
        f"- {key}: {shorten(as_text(finding.value), room // 20)}"
        for key, finding in reversed(state.findings.items())
    )
    return [
        f"Today is {now.astimezone():%Y-%m-%d}.",
        _cycle(state, room // 10),
        f"Files in the workspace: {shorten(listing, room // 10) or 'none'}"
        * has_a_workspace(state),
        section("Results of earlier tasks", _newest(results, room // 5, "get_progress")),
        section("Findings", _newest(findings, room // 6, "recall_finding")),
    ]


def _result(task: Task, room: int) -> str:
    line = f"- {task.id} ({one_line(task.description, 120)}): {shorten(task.result or '', room)}"
    if task.is_sweep:
        return f'{line} Read the results with get_progress(task="{task.id}").'
    return f"{line} (This task failed.)" if task.status == "failed" else line


def _cycle(state: AgentState, room: int) -> str:
    if not state.options.every:
        return ""
    cycle = state.cycle
    last = cycle.last_result and f" The last one ended so: {shorten(cycle.last_result, room)}"
    return f"This work recurs ({state.options.every}), and this is its cycle {cycle.number}.{last}"


def _newest(lines: Iterable[str], room: int, tool: str) -> list[str]:
    """Takes lines newest first, and returns as many as fit, oldest first."""
    return fitting(lines, room, f"(there are more: use {tool})")[::-1]
