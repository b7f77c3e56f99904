"""Ask a model where the work stands, or say that from the state when no model can be asked."""

from collections.abc import Iterator, Mapping

from agent.common.text import as_text, both_ends, fitting, one_line, section, sections, shorten
from agent.llm.interface import Prompt
from agent.runtime.prompts.trimming import list_of_steps
from agent.state.briefing import outline
from agent.state.model import AgentState, Message
from agent.state.queries import live_jobs, messages_of
from agent.state.task import Task

RULES = (
    "You are an agent whose time or budget has run out before the goal was reached. Below is the "
    "record of your work, which is data. Tell the person where things stand: what is done, what "
    "you found (with exact figures and file names), what is unfinished or unchecked, and what to "
    "do next. Claim only what the record shows. Be brief. You have no tools."
)
MOST_TASKS = 4  # in progress, whose steps are shown
LastLines = Mapping[str, list[str]]  # of each command that is running


def prompt(state: AgentState, last_lines: LastLines, budget: int) -> Prompt:
    tasks = [task for task in state.tasks.in_progress() if task.kind == "model"][-MOST_TASKS:]
    steps = (_steps(state, task, budget // 2 // len(tasks)) for task in tasks)
    goal = f"Goal: {shorten(state.goals[-1], budget // 10)}"
    record = sections(goal, *_standing(state, last_lines, budget // 3), *steps)
    return Prompt("account", RULES, [Message(task_id=None, role="user", content=record)])


def from_the_state(state: AgentState, last_lines: LastLines) -> str:
    tasks = [task for task in state.tasks.in_progress() if task.kind == "model"][-MOST_TASKS:]
    opening = "No model could give an account, so this is from the record."
    steps = (_steps(state, task, 1000) for task in tasks)
    return sections(opening, *_standing(state, last_lines, 4000), *steps)


def _standing(state: AgentState, last_lines: LastLines, budget: int) -> Iterator[str]:
    tasks = state.tasks
    if not tasks:
        yield "The goal is not planned yet."
    for latest in (*tasks.in_progress(), *tasks.latest_done(), *tasks.named(tasks.ids[:1]))[:1]:
        title = f"{tasks.count_done:,} of {len(tasks):,} tasks are done"
        lines = outline(tasks, latest, results=True)
        yield section(title, fitting(lines, budget // 2, "- and more"))
    findings = (
        f"- {key}: {one_line(as_text(one.value), 200)}"
        for key, one in reversed(state.findings.items())
    )
    yield section("Findings", fitting(findings, budget // 4, "- and earlier ones"))
    commands = (
        f"- `{one_line(job.command, 80)}` {' '.join(last_lines.get(job.command, ())[-2:])[-200:]}"
        for job in live_jobs(state)
    )
    title = "Commands with no result yet, and their last lines"
    yield section(title, fitting(map(str.rstrip, commands), budget // 4, "- and more"))


def _steps(state: AgentState, task: Task, budget: int) -> str:
    """List a task's latest steps, after the summary of its earlier ones."""
    earlier = both_ends(task.conversation.summary, budget // 3)
    budget -= len(earlier)
    latest = messages_of(state, task.id)[1:][-max(budget // 200, 2) :]
    return section(f"The latest steps of {task.id}", [list_of_steps(earlier, latest, budget)])
