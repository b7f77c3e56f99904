"""The tools of a run. An MCP server may change its own at any time."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from agent.runtime.event_log import EventLog
from agent.state.queries import open_calls
from agent.tools.declare import Tool
from agent.tools.toolbox import MOST_TOOLS


class OfferedTools(dict[str, Tool]):
    """A withdrawn tool is no longer listed, but is found by name while a call of it is due."""

    def __init__(self, without: Collection[str]) -> None:
        self._without = without
        self._listed: dict[str, dict[str, Tool]] = {}  # by server, offered or not
        self._withdrawn: dict[str, tuple[Tool, set[str]]] = {}  # with the ids of its due calls
        self._log: EventLog | None = None
        self._unsaid: list[str] = []

    def __missing__(self, name: str) -> Tool:
        tool, due = self._withdrawn[name]
        if due.isdisjoint(self._due(name)):
            raise KeyError(name)
        return tool

    def get(self, name: str, default: Any = None, /) -> Any:
        try:
            return self[name]
        except KeyError:
            return default

    def begin(self, tools: Mapping[str, Tool], listed: Mapping[str, Sequence[Tool]]) -> None:
        """`tools` has all that the run starts with, the `listed` ones of each server included."""
        self.update(tools)
        self._listed = {server: self._wanted(own) for server, own in listed.items()}

    def attach(self, log: EventLog) -> None:
        self._log = log
        while self._unsaid:
            self.announce(self._unsaid.pop(0))

    def announce(self, text: str) -> None:
        self._log.notice(text) if self._log else self._unsaid.append(text)

    def relist(self, server: str, tools: Sequence[Tool]) -> None:
        """Tools that are offered already keep their places, and their order."""
        if server not in self._listed:  # the run has not begun
            return
        before, now = self._listed[server], self._wanted(tools)
        self._listed[server] = now
        own = [tool.name for tool in self.values() if before.get(tool.name) is tool]
        removed = [name for name in own if name not in now]
        changed = [name for name in own if name in now and now[name].spec != self[name].spec]
        for name in removed:
            self._withdrawn[name] = self.pop(name), self._due(name)
        self.update({name: now[name] for name in own if name in now})
        added = self._fill()
        refused = [name for name in now if name not in before and self.get(name) is not now[name]]
        changes = {
            "Added": added,
            "Removed": removed,
            "Changed": changed,
            "Left out, as another tool has the name": [n for n in refused if n in self],
            f"Left out, past the limit of {MOST_TOOLS}": [n for n in refused if n not in self],
        }
        if said := [f"{what}: {', '.join(names)}." for what, names in changes.items() if names]:
            self.announce(" ".join([f"The MCP server {server!r} has changed its tools.", *said]))

    def _fill(self) -> list[str]:
        """Offer what there is room for, of any server."""
        added = []
        for tool in (one for tools in self._listed.values() for one in tools.values()):
            if tool.name not in self and len(self) < MOST_TOOLS:
                self[tool.name] = tool
                added.append(tool.name)
        return added

    def _wanted(self, tools: Sequence[Tool]) -> dict[str, Tool]:
        return {tool.name: tool for tool in tools if tool.name not in self._without}

    def _due(self, name: str) -> set[str]:
        if not self._log:
            return set()
        state = self._log.state
        calls = (call for task in state.tasks.in_progress() for call in open_calls(state, task.id))
        return {call.id for call in calls if call.name == name}
