"""What a prompt needs beyond the state: the workspace's file names, and the user's memory."""

import re
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from agent import threads
from agent.errors import UsageError
from agent.fs import Disk
from agent.memory.briefing import WITHOUT_MEMORY, for_an_agent
from agent.memory.reranking import Reranker
from agent.memory.store import UserStore
from agent.prompt.choices import MOST_PATHS
from agent.prompt.situation import SHOWN_FILES
from agent.runtime.event_log import EventLog
from agent.state.outline import outline
from agent.state.queries import has_a_workspace
from agent.state.task import Task
from agent.tools.workspace import Workspace

MOST_MEMORY = 4000  # characters


@dataclass
class StableParts:
    """Read once for an attempt at a task, so that its system prompt stays the same bytes."""

    plan: list[str]
    memory: list[str]  # never journaled, so that --forget reaches it


class PromptSources:
    def __init__(
        self, log: EventLog, workspace: Workspace, dir: Path, disk: Disk, reranker: Reranker | None
    ) -> None:
        self._reranker = reranker
        self._log, self._workspace, self._dir, self._disk = log, workspace, dir, disk
        self._parts: dict[object, StableParts] = {}

    async def files(self) -> list[str]:
        return await threads.run(lambda: self._names(SHOWN_FILES + 1))

    async def paths(self, said: str) -> list[str]:
        """The files that a call could name: those that are listed, and hidden ones in `said`."""

        def find() -> list[str]:
            hidden = set(re.findall(r"(?<![\w.])\.\w[\w./-]*\w", said))
            there = (name for name in hidden if (self._workspace.root / name[:200]).is_file())
            return [*self._names(MOST_PATHS + 1), *sorted(there)]

        return await threads.run(find)

    async def stable_parts(self, task: Task | None, room: int) -> StableParts:
        """For a task or, given None, for planning."""
        state = self._log.state
        name = (task.id, task.turn) if task else (state.cycle.number, state.goals_planned)
        if task and task.definition.role == "chat":  # its opening has the memory
            return StableParts([], [])
        if name not in self._parts:
            notices: list[str] = []
            memory = await threads.run(lambda: self._memory(room, notices))
            for text in notices:
                self._log.notice(text)
            tasks = self._log.state.tasks
            live = {(one.id, one.turn) for one in tasks.in_progress()}
            self._parts = {key: parts for key, parts in self._parts.items() if key in live}
            self._parts[name] = StableParts(outline(tasks, task) if task else [], memory)
        return self._parts[name]

    def drop_memory(self, parts: StableParts) -> bool:
        """Leave the memory out after a content filter's refusal. Return False if there was none."""
        if not parts.memory:
            return False
        parts.memory = []
        self._log.notice(WITHOUT_MEMORY)
        return True

    def _names(self, most: int) -> list[str]:
        if not has_a_workspace(self._log.state):
            return []
        workspace = self._workspace
        return list(map(workspace.name_of, islice(workspace.files(workspace.root), most)))

    def _memory(self, room: int, notices: list[str]) -> list[str]:
        state, cleaner = self._log.state, self._log.cleaner
        url = state.connection.base_url if state.connection else ""
        try:
            store = UserStore(self._dir, state.identity.user, self._disk, cleaner, notices.append)
            lines = for_an_agent(
                store, state.goals[-1], min(room // 10, MOST_MEMORY), url, self._reranker
            )
        except (UsageError, OSError) as error:
            notices.append(f"Going on without the user's memory: {error}")
            return []
        return list(map(cleaner.text, lines))
