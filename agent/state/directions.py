"""Further goals, directions and answers have no limit in number, so a prompt may hold only part."""

from collections.abc import Sequence

from agent.state.model import AgentState
from agent.state.prose import section, sections

PATH = "stayer:directions.txt"  # read_file serves `in_full` under this name
READ_ON = f'read_file(path="{PATH}") has the whole'
SHORTEST_EXCERPT = 200


def in_full(state: AgentState) -> str:
    return sections(*_sections(state.goals[1:], state.directions))


def for_a_prompt(state: AgentState, room: int, count: int | None) -> list[str]:
    """With the first `count` directions. Word for word while they take two fifths of the room."""
    goals, directions, share = state.goals[1:], state.directions[:count], _share(room)
    if _size(goals) + _size(directions) > share:
        goals = _fitted(goals, max(share - _size(directions), share // 2))
        directions = _fitted(directions, share - _size(goals))
    return _sections(goals, directions)


def as_notes(texts: Sequence[str], room: int) -> tuple[str, ...]:
    """What is said during a task gets the same share of the room."""
    return _fitted(texts, _share(room))


def is_whole(state: AgentState, room: int) -> bool:
    return _size(state.goals[1:]) + _size(state.directions) <= _share(room)


def excerpt(text: str, most: int) -> str:
    if len(text) <= most:
        return text
    half = max(most - 100, 100) // 2
    return f"{text[:half]} [… shortened: {READ_ON}] {text[-half:]}"


def _fitted(texts: Sequence[str], room: int) -> tuple[str, ...]:
    """The newest are kept first."""
    kept: list[str] = []
    for text in reversed(texts):
        if len(text) > room:
            text = excerpt(text, SHORTEST_EXCERPT if kept else room * 3 // 4)
        if kept and len(text) > room:
            kept.append(f"({len(texts) - len(kept):,} earlier ones are left out: {READ_ON})")
            break
        kept.append(text)
        room -= _size([text])
    return tuple(reversed(kept))


def _share(room: int) -> int:
    # Rounded, since the room is an estimate that moves, and the prompt should stay the same bytes.
    return max(room * 2 // 5 // 500 * 500, 500)


def _size(texts: Sequence[str]) -> int:
    return sum(len(text) + 3 for text in texts)


def _sections(goals: Sequence[str], directions: Sequence[str]) -> list[str]:
    return [
        section("Further goals", (f"- {goal}" for goal in goals)),
        section("The person has also said", (f"- {text}" for text in directions)),
    ]
