"""Fit the plan, and what the user has told an agent, into the space that a prompt has for them."""

from collections.abc import Sequence

from agent.common.text import one_line, section, sections, tally
from agent.state.model import AgentState
from agent.state.task import Task, Tasks

TASKS_ON_EACH_SIDE = 10  # of the current task, in an outline
DIRECTIONS_PATH = "stayer:directions.txt"  # read_file serves `directions_in_full` under this name
SHORTEST_EXCERPT = 200
_WHERE_TO_READ_ALL = f'read_file(path="{DIRECTIONS_PATH}") has the whole'


def outline(tasks: Tasks, around: Task, *, results: bool = False) -> list[str]:
    """List the tasks near this one, which is all that a model is shown of a long plan."""
    ids, name = tasks.graph.top_level, around.parent or around.id
    place = ids.index(name) if name in ids else 0
    nearby = ids[max(place - TASKS_ON_EACH_SIDE, 0) : place + TASKS_ON_EACH_SIDE + 1]
    lines = []
    for task in tasks.named(nearby):
        line = f"- [{task.status}] {task.id}: {one_line(task.description, 160)}"
        if task.is_sweep and (members := tasks.statuses(task.id)):
            line += f" ({tally(members)})"
        elif results and task.result:
            line += f" -> {one_line(task.result, 200)}"
        lines.append(line)
    if len(lines) < len(ids):
        lines.append(f"(and {len(ids) - len(lines)} more tasks)")
    return lines


def directions_in_full(state: AgentState) -> str:
    return sections(*_sections(state.goals[1:], state.directions))


def directions_for_a_prompt(state: AgentState, budget: int, count: int | None) -> list[str]:
    """Return the further goals and `count` directions, cut to fit two fifths of the budget."""
    goals, directions, share = state.goals[1:], state.directions[:count], _share(budget)
    if _size(goals) + _size(directions) > share:
        goals = _fitted(goals, max(share - _size(directions), share // 2))
        directions = _fitted(directions, share - _size(goals))
    return _sections(goals, directions)


def directions_as_notes(texts: Sequence[str], budget: int) -> str:
    """Fit what the user says during a task into two fifths of the budget."""
    return "\n\n".join(_fitted(texts, _share(budget)))


def directions_fit(state: AgentState, budget: int) -> bool:
    return _size(state.goals[1:]) + _size(state.directions) <= _share(budget)


def direction_excerpt(text: str, longest: int) -> str:
    if len(text) <= longest:
        return text
    half = max(longest - 100, 100) // 2
    return f"{text[:half]} [… shortened: {_WHERE_TO_READ_ALL}] {text[-half:]}"


def _fitted(texts: Sequence[str], budget: int) -> tuple[str, ...]:
    """Fit the texts into the budget by shortening or dropping the oldest first."""
    kept: list[str] = []
    for text in reversed(texts):
        if len(text) > budget:
            text = direction_excerpt(text, SHORTEST_EXCERPT if kept else budget * 3 // 4)
        if kept and len(text) > budget:
            count = len(texts) - len(kept)
            kept.append(f"({count:,} earlier ones are left out: {_WHERE_TO_READ_ALL})")
            break
        kept.append(text)
        budget -= _size([text])
    return tuple(reversed(kept))


def _share(budget: int) -> int:
    # Rounded, since the budget is a moving estimate, and the prompt should stay the same bytes.
    return max(budget * 2 // 5 // 500 * 500, 500)


def _size(texts: Sequence[str]) -> int:
    return sum(len(text) + 3 for text in texts)


def _sections(goals: Sequence[str], directions: Sequence[str]) -> list[str]:
    return [
        section("Further goals", (f"- {goal}" for goal in goals)),
        section("The person has also said", (f"- {text}" for text in directions)),
    ]
