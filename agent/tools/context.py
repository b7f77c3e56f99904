"""What the built-in tools see of the run."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from agent.state.clean import Cleaner
from agent.state.events import Event
from agent.state.model import AgentState
from agent.state.task import Task
from agent.tools.declare import Injected
from agent.tools.output_type import OutputType
from agent.tools.outputs import Outputs
from agent.tools.workspace import Workspace


@dataclass(frozen=True)
class BuiltinContext(Injected):
    state: AgentState
    task: Task
    workspace: Workspace
    outputs: Outputs
    cleaner: Cleaner
    output_type: OutputType | None
    past: Callable[[Callable[[str], bool]], Iterator[Event]]  # newest first, of records that pass
    dry_run: bool = False  # a file tool checks a change of an existing file, and does not make it
