"""Further goals, directions and answers have no limit in number, so a prompt may hold only part."""

from collections.abc import Sequence

from agent.state.model import AgentState
from agent.state.prose import section, sections

PATH = "stayer:directions.txt"  # read_file serves `in_full` under this name
READ_ON = f'read_file(path="{PATH}") has the whole'
SHORTEST_EXCERPT = 200


def in_full(state: AgentState) -> str:
    return sections(*_sections(state.goals[1:], state.directions))


def for_a_prompt(state: AgentState, budget: int, count: int | None) -> list[str]:
    """Return the further goals and `count` directions, cut to fit two fifths of the budget."""
    goals, directions, share = state.goals[1:], state.directions[:count], _share(budget)
    if _size(goals) + _size(directions) > share:
        goals = _fitted(goals, max(share - _size(directions), share // 2))
        directions = _fitted(directions, share - _size(goals))
    return _sections(goals, directions)


def as_notes(texts: Sequence[str], budget: int) -> tuple[str, ...]:
    """Fit what the user says during a task into the same share of the budget."""
    return _fitted(texts, _share(budget))


def is_whole(state: AgentState, budget: int) -> bool:
    return _size(state.goals[1:]) + _size(state.directions) <= _share(budget)


def excerpt(text: str, most: int) -> str:
    if len(text) <= most:
        return text
    half = max(most - 100, 100) // 2
    return f"{text[:half]} [… shortened: {READ_ON}] {text[-half:]}"


def _fitted(texts: Sequence[str], budget: int) -> tuple[str, ...]:
    """Fit the texts into the budget by shortening or dropping the oldest first."""
    kept: list[str] = []
    for text in reversed(texts):
        if len(text) > budget:
            text = excerpt(text, SHORTEST_EXCERPT if kept else budget * 3 // 4)
        if kept and len(text) > budget:
            kept.append(f"({len(texts) - len(kept):,} earlier ones are left out: {READ_ON})")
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
