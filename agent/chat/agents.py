"""The status and results of a user's agents, for a chat to quote."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from agent.llm.interface import Quote
from agent.search.index import best_matches
from agent.state.clean import as_text, one_line
from agent.state.model import AgentState
from agent.store.catalog import Summary, readable_state, summaries
from agent.store.layout import Home

NAMED, MOST_SEARCHED = 5, 20_000


@dataclass(frozen=True)
class UserAgents:
    agents: list[tuple[Summary, AgentState]]  # newest first

    @classmethod
    def of(cls, dir: Path, user: str) -> "UserAgents":
        own = (one for one in summaries(dir, user) if one.user)
        return cls([(one, state) for one in own if (state := readable_state(Home(dir, one.id)))])

    @property
    def unfinished(self) -> list[Summary]:
        return [agent for agent, _ in self.agents if agent.status != "completed"]

    def unfinished_quotes(self) -> list[Quote]:
        quotes = []
        for one in self.unfinished[:NAMED]:
            progress = f"{one.status}, {one.tasks_done} of {one.tasks_total} tasks done"
            quotes.append(Quote(f"Unfinished agent {one.id} ({progress})", one.goal, whole=True))
        return quotes

    def found(self, query: str) -> list[Quote]:
        """The best matches, then the latest results, since "what did it find?" matches nothing."""
        every = list(islice(self._results(), MOST_SEARCHED))
        best = best_matches((f"{quote.source} {quote.text}" for quote in every), query, NAMED)
        return list(dict.fromkeys([*(every[place] for place in best), *every[:NAMED]]))

    def _results(self) -> Iterator[Quote]:
        for agent, state in self.agents:
            source = f"Agent {agent.id} ({one_line(agent.goal, 80)}) found"
            done = (one for one in reversed(state.tasks.values()) if one.done and not one.parent)
            if result := next((task.result for task in done if task.result), None):
                yield Quote(source, result[:2000], whole=True)
            for key, finding in reversed(state.findings.items()):
                yield Quote(source, f"{key}: {as_text(finding.value)[:2000]}", whole=True)
