"""Memory as lines of a prompt, each with its date."""

from agent.memory.history import USER, Fact, Turn
from agent.memory.reranking import Reranker, Search
from agent.memory.store import UserStore
from agent.search.index import excerpt
from agent.search.words import statements
from agent.state.clean import one_line
from agent.state.prose import fitting

WITHOUT_MEMORY = (
    "A content filter refused the request; asking again without the user's memory, which is "
    "unchanged. --memory shows it, and --forget TEXT removes a part."
)


def fact_line(fact: Fact) -> str:
    source = f' they said "{one_line(fact.quote, 160)}"' if fact.quote else ""
    return f"- {fact.key}: {fact.value} ({fact.at:%Y-%m-%d}{source})"


def turn_line(turn: Turn, query: str, longest: int) -> str:
    text = one_line(excerpt(turn.text, query, longest), longest)
    return f"- {turn.at:%Y-%m-%d %H:%M}, {speaker_of(turn, 'the user')}: {text}"


def speaker_of(turn: Turn, user: str) -> str:
    return user if turn.speaker == USER else turn.speaker


def for_an_agent(
    store: UserStore, goal: str, budget: int, url: str, reranker: Reranker | None
) -> list[str]:
    """List the facts and what the user said about the goal; with no facts, their latest words."""
    notes = store.notes()
    may_send = notes.may_send(url)
    notes = notes.only(may_send)
    facts = fitting(map(fact_line, reversed(notes.facts)), budget * 2 // 3)[::-1]
    latest = (t for t in reversed(notes.recent) if t.speaker == USER and statements(t.text))
    found = Search(store, reranker, goal, 3, statements_only=True).best()
    hits = (hit for hit in found if may_send(hit.text))
    turns = [*hits, *(() if facts else latest)]
    lines = {turn_line(turn, goal, 300): turn.at.timestamp() for turn in turns}
    return [*facts, *sorted(fitting(lines, budget - sum(map(len, facts))), key=lines.__getitem__)]
