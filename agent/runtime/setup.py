"""A run's checked set-up gives it a workspace, a sandbox and its tools."""

import asyncio
from collections.abc import Collection, Mapping, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from agent.common import threads
from agent.common.errors import Pause, ToolError, UsageError, missing_extra
from agent.common.fs import folders_from_checkout
from agent.common.network import Network
from agent.common.threads import Clock
from agent.jobs.sandbox import Sandbox
from agent.llm.providers import Choice
from agent.memory.recall import Reranker
from agent.runtime.event_log import EventLog
from agent.runtime.plan_changes import Revision
from agent.state.model import AGENTS_FILE, SKILLS_FOLDERS, AgentState, ContextFiles
from agent.state.options import Options
from agent.state.queries import open_calls
from agent.state.readiness import BY_A_WORKER
from agent.state.stopping import GRACE_SECONDS, OutOfTimeError, StopRequest
from agent.store.ownership import stored_names
from agent.tools.context import OutputType
from agent.tools.declare import Tool
from agent.tools.mcp_config import ServerConfig
from agent.tools.toolbox import MOST_TOOLS, toolbox
from agent.tools.user_files import load_tools, modules_of
from agent.tools.workflow import reject_work
from agent.workspace.access import Workspace
from agent.workspace.hiding import Hiding

if TYPE_CHECKING:
    from agent.api.config import Config
    from agent.tools.mcp_client import Server

IMPORT_SECONDS = 120


@dataclass(frozen=True)
class Setup:
    given: "Config"
    state: AgentState  # as it was stored, or as a new agent begins
    options: Options  # the given ones, over those that the agent remembers
    choice: Choice | None  # None when no task needs a model
    instructions: str
    context_files: ContextFiles
    revision: Revision
    remarks: list[str]
    tool_files: list[Path]
    servers: dict[str, ServerConfig]
    reranker: Reranker | None
    output_type: OutputType | None
    hiding: Hiding

    @property
    def retry_seconds(self) -> float:
        """Return how long a provider or a scheduler that fails is retried."""
        seconds = self.given.settings.stayer_retry_seconds
        return min(seconds, GRACE_SECONDS) if self.given.no_wait else seconds


class OfferedTools(dict[str, Tool]):
    """These are the tools of a run. An MCP server may change its own at any time.

    A withdrawn tool is no longer listed, but is found by name while a call of it is due.
    """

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
        """Offer the tools that the run starts with, which include those `listed` by servers."""
        self.update(tools)
        self._listed = {server: self._wanted(own) for server, own in listed.items()}

    def attach(self, log: EventLog) -> None:
        self._log = log
        while self._unsaid:
            self.announce(self._unsaid.pop(0))

    def announce(self, text: str) -> None:
        if self._log:
            self._log.notice(text)
        else:
            self._unsaid.append(text)

    def relist(self, server: str, tools: Sequence[Tool]) -> None:
        """Take a server's new list. Tools that are offered already keep their places."""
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
        """Offer the tools of any server that there is room for, and return their names."""
        added = []
        for tool in (one for tools in self._listed.values() for one in tools.values()):
            if tool.name not in self and self._count() < MOST_TOOLS:
                self[tool.name] = tool
                added.append(tool.name)
        return added

    def _count(self) -> int:
        """Count the tools that a task is offered. Only a review, with few, gets `reject_work`."""
        return sum(tool.function is not reject_work for tool in self.values())

    def _wanted(self, tools: Sequence[Tool]) -> dict[str, Tool]:
        return {tool.name: tool for tool in tools if tool.name not in self._without}

    def _due(self, name: str) -> set[str]:
        if not self._log:
            return set()
        state = self._log.state
        calls = (call for task in state.tasks.in_progress() for call in open_calls(state, task.id))
        return {call.id for call in calls if call.name == name}


def workspace_of(setup: Setup) -> Workspace:
    return Workspace.of(setup.options, setup.given.dir, _trusted(setup), setup.hiding)


def sandbox_of(setup: Setup) -> Sandbox:
    stores = stored_folders(setup.options, setup.given.dir)
    return Sandbox(setup.options, _trusted(setup), stores, setup.hiding)


def stored_folders(options: Options, dir: Path) -> list[Path]:
    """Return the folders that hold agents' records."""
    folders, usual, mirror = [dir], options.origin / "checkpoints", Path(options.mirror or "")
    if usual != dir and usual.is_dir() and stored_names(usual):
        folders.append(usual)
    if mirror.is_absolute():
        folders.append(mirror)
    return folders


async def tools_of(
    setup: Setup, held: AsyncExitStack, stop: StopRequest, clock: Clock
) -> OfferedTools:
    """Load a run's tools and start its MCP servers, which stay until `held` is closed."""
    own, offered = list[Tool](), OfferedTools(setup.options.without)
    for path in setup.tool_files:
        own += await _load_file(path, setup, held, stop)
    own += await threads.run(lambda: list(map(Tool.of, setup.given.functions)))
    is_served = setup.servers and setup.choice
    servers = await _start_servers(setup, held, stop, offered, clock) if is_served else {}
    listed = {name: server.tools for name, server in servers.items()}
    own += [tool for tools in listed.values() for tool in tools]
    left_out = _newly_left_out(setup)
    later = [n for n in left_out if any(s.may_add(n) for s in servers.values())]
    named_now = [name for name in left_out if name not in later]
    tools = await threads.run(partial(toolbox, own, setup.options, named_now))
    offered.begin(tools, listed)
    for name, server in servers.items():
        offered.relist(name, server.tools)  # it may have changed meanwhile
    for name in later:
        offered.announce(f"--without {name}: there is no such tool yet. It will be left out.")
    return offered


def _trusted(setup: Setup) -> tuple[Path, ...]:
    """Return the files that tell the agent what to do, which it therefore may not change."""
    options = setup.options
    ours = (options.plan, options.instructions, options.mcp, *options.tools)
    if options.context_files:  # or else a tool's result could become a lasting order
        skills = (skill.path for skill in setup.context_files.skills)  # one may be a link
        above = (str(folder / AGENTS_FILE) for folder in folders_from_checkout(options.root))
        ours = (*ours, *above, *setup.context_files.nested, *SKILLS_FOLDERS, *skills)
    return tuple(options.root / name for name in ours if name)


def _newly_left_out(setup: Setup) -> list[str]:
    """Return the tools just named in --without, but for any that was called and may have gone."""
    called = {call.name for one in setup.state.transcript for call in one.calls}
    return [name for name in setup.given.options.get("without", ()) if name not in called]


async def _load_file(
    path: Path, setup: Setup, held: AsyncExitStack, stop: StopRequest
) -> list[Tool]:
    modules = held.enter_context(modules_of(setup.state.identity.user, path.parent))
    if setup.given.role not in BY_A_WORKER:
        # It runs on the loop, as the file's module-level code may need one for its async tools.
        return load_tools(path, modules, reuse=False)
    # A worker uses a thread, so that a file that is slow or hangs holds up no other agent.
    loading = threads.run(partial(load_tools, path, modules, reuse=True))
    try:
        return await stop.wait(loading, timeout=IMPORT_SECONDS)
    except OutOfTimeError:
        raise UsageError(f"{path} was not imported within {IMPORT_SECONDS} s.") from None


async def _start_servers(
    setup: Setup, held: AsyncExitStack, stop: StopRequest, offered: OfferedTools, clock: Clock
) -> dict[str, "Server"]:
    def relist(name: str) -> None:
        offered.relist(name, servers[name].tools)

    try:
        client = await threads.run(partial(import_module, "agent.tools.mcp_client"))
    except ModuleNotFoundError:
        raise missing_extra("--mcp", "mcp") from None
    servers: dict[str, Server] = {}
    starts, root = [], setup.options.root
    network = await threads.run(partial(Network.of, setup.given.settings.variables))
    for name, entry in setup.servers.items():
        servers[name] = client.Server(name, entry, root, network, relist, offered.announce, clock)
        held.push_async_callback(servers[name].close)
        starts.append(asyncio.create_task(servers[name].start()))
        held.callback(starts[-1].cancel)
    await stop.wait(asyncio.gather(*starts, return_exceptions=True))
    try:
        for start in starts:
            start.result()
    except (ToolError, Pause) as error:
        if isinstance(error, Pause) and setup.state.tool_names:
            raise  # only for an agent that has run: a new one's file is more likely wrong
        raise UsageError(f"{setup.options.mcp}: {error}") from None
    return servers
