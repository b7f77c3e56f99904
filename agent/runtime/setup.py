"""What a run is to work with, once it has been checked."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from agent.llm.providers import Choice
from agent.memory.reranking import Reranker
from agent.plan.changes import Revision
from agent.prompt.chat import ChatOpening
from agent.state.context_files import ContextFiles
from agent.state.model import AgentState
from agent.state.next_run import Role
from agent.state.options import Options
from agent.tools.mcp.entry import Entry
from agent.tools.output_type import OutputType


@dataclass(frozen=True)
class Setup:
    dir: Path  # where agents and users are kept
    state: AgentState  # as it was stored, or as a new agent begins
    options: Options
    choice: Choice | None  # None when no task needs a model
    instructions: str
    context_files: ContextFiles
    revision: Revision
    remarks: list[str]
    tool_files: list[Path]
    functions: Sequence[Callable[..., Any]]
    servers: dict[str, Entry]
    newly_left_out: list[str]  # tools that --without has just named, and that must exist
    role: Role
    no_wait: bool
    accept_changes: bool  # to protected files, and whatever leaves the work unverified
    ask_ahead: bool
    deps: object
    reranker: Reranker | None
    output_type: OutputType | None
    chat: ChatOpening | None  # if the run is a turn of a chat
