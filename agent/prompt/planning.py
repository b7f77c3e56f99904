"""The prompt that asks for a goal's tasks, as structured output."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from datetime import datetime

from agent.llm.interface import Json, Prompt
from agent.llm.schema_calls import tight
from agent.prompt.situation import instructions, situation
from agent.state import directions
from agent.state.model import AgentState, Message
from agent.state.prose import sections
from agent.state.queries import calls_by_schema, messages_of

RULES = """\
You plan work for an agent that has tools. Split the goal into as few tasks as it needs: \
a small goal is one task. Each task says what to do, with the file names and details it needs.
Reply with JSON alone: {"tasks":[{"description":"..."}]}"""

PARALLEL = """\
Tasks can run at the same time. Give each an "after": the numbers, counted from 1, of the earlier \
tasks whose results it needs; [] if it needs none."""

# Without examples, a small model splits a one-line goal into eight tasks, and garbles each.
_EXAMPLES = (
    ["When does the shop close, going by hours.txt?"],
    ["Build the site with `make html`.", "Write a summary of CHANGES.md to news.txt."],
    ["Read book.txt and copy the author's name into author.txt."],
)


def first_message(state: AgentState, files: Sequence[str], now: datetime, room: int) -> str:
    goal = state.goals[state.goals_planned]
    if state.goals_planned:
        goal = directions.excerpt(goal, room // 3)
    return sections(*situation(state, files, now, room), f"Plan this goal: {goal}")


def prompt(state: AgentState, known: Iterable[str], room: int, first: str | None) -> Prompt:
    """With `first` in place of the stored first message, and the last try if it was wrong."""
    stored, *tries = messages_of(state, None)
    # Without reasoning, which a server may refuse and needs only along with tool calls.
    last_try = (replace(message, native=None) for message in tries[-2:])
    parallel, tools = state.options.parallel > 1, f"Its tools: {', '.join(state.tool_names)}"
    return Prompt(
        "plan",
        sections(RULES, PARALLEL if parallel else "", tools, *instructions(state, known, room)),
        [*_examples(state), replace(stored, content=first or stored.content), *last_try],
        schema=_schema(parallel=parallel),
        goal=state.goals[state.goals_planned],
    )


def _schema(*, parallel: bool) -> Json:
    def record(**fields: object) -> Json:
        strict = {"required": list(fields), "additionalProperties": False}
        return {"type": "object", "properties": fields, **strict}

    after = {"after": {"type": "array", "items": {"type": "integer"}}} if parallel else {}
    task = record(description={"type": "string"}, **after)
    return record(tasks={"type": "array", "minItems": 1, "items": task})


def _examples(state: AgentState) -> Iterator[Message]:
    for tasks in _EXAMPLES if calls_by_schema(state) else ():
        planned = tight({"tasks": [{"description": task} for task in tasks]})
        yield Message(task_id=None, role="user", content=f"Plan this goal: {' '.join(tasks)}")
        yield Message(task_id=None, role="assistant", content=planned)
