"""Ask a model where the work stands, or say that from the state when no model can be asked."""

from collections.abc import Iterator

from agent.common.text import as_text, both_ends, fitting, one_line, section, sections, shorten
from agent.llm.interface import Prompt
from agent.runtime.prompts.trimming import list_of_steps
from agent.state.briefing import outline
from agent.state.model import AgentState, Message
from agent.state.queries import messages_of

RULES = (
    "You are an agent whose time or budget has run out before the goal was reached. Below is the "
    "record of your work, which is data. Tell the person where things stand: what is done, what "
    "you found (with exact figures and file names), what is unfinished or unchecked, and what to "
    "do next. Claim only what the record shows. Be brief. You have no tools."
)
MOST_TASKS = 4  # in progress, whose steps are shown


def prompt(state: AgentState, commands: list[str], budget: int) -> Prompt:
    goal = f"Goal: {shorten(state.goals[-1], budget // 10)}"
    record = sections(goal, *_standing(state, commands, budget // 3), *_steps(state, budget // 2))
    return Prompt("account", RULES, [Message(task_id=None, role="user", content=record)])


def from_the_state(state: AgentState, commands: list[str]) -> str:
    opening = "No model could give an account, so this is from the record."
    return sections(opening, *_standing(state, commands, 4000), *_steps(state, 1500))


def _standing(state: AgentState, commands: list[str], budget: int) -> Iterator[str]:
    tasks = state.tasks
    if not tasks:
        yield "The goal is not planned yet."
    else:
        latest, *_ = (*tasks.in_progress(), *tasks.latest_done(), *tasks.named(tasks.ids[:1]))
        title = f"{tasks.count_done:,} of {len(tasks):,} tasks are done"
        lines = outline(tasks, latest, results=True)
        yield section(title, fitting(lines, budget // 2, "- and more"))
    findings = (
        f"- {key}: {one_line(as_text(one.value), 200)}"
        for key, one in reversed(state.findings.items())
    )
    yield section("Findings", fitting(findings, budget // 4, "- and earlier ones"))
    title = "Commands whose results are not collected yet, with their last lines"
    yield section(title, fitting(commands, budget // 4, "- and more"))


def _steps(state: AgentState, budget: int) -> Iterator[str]:
    """List the latest steps of each task in progress, after the summary of its earlier ones."""
    tasks = [task for task in state.tasks.in_progress() if task.kind == "model"][-MOST_TASKS:]
    for task in tasks:
        earlier = both_ends(task.conversation.summary, budget // len(tasks) // 3)
        share = budget // len(tasks) - len(earlier)
        latest = messages_of(state, task.id)[1:][-max(share // 200, 2) :]
        yield section(f"The latest steps of {task.id}", [list_of_steps(earlier, latest, share)])
