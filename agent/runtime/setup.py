"""What a run is to work with, once it has been checked."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from agent.llm.providers import Choice
from agent.plan.changes import Revision
from agent.state.context_files import ContextFiles
from agent.state.model import AgentState
from agent.state.options import Options
from agent.tools.mcp.entry import Entry


@dataclass(frozen=True)
class Setup:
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
    no_wait: bool
    accept_changes: bool  # to protected files and the checks' scripts
