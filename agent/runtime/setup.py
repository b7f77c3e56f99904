"""What a run is to work with, once what it was given has been checked."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from agent.llm.providers import Choice
from agent.memory.reranking import Reranker
from agent.plan.changes import Revision
from agent.state.context_files import ContextFiles
from agent.state.model import AgentState
from agent.state.options import Options
from agent.tools.mcp.entry import ServerConfig
from agent.tools.output_type import OutputType

if TYPE_CHECKING:
    from agent.api.config import Config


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
