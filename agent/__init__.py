"""Stayer runs an LLM agent for days or months and survives being stopped at any instant."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from agent.api.agent import Agent as Agent
    from agent.api.callbacks import Answer as Answer
    from agent.api.conversation import Conversation as Conversation
    from agent.api.memory import Memory as Memory
    from agent.api.results import Outcome as Outcome
    from agent.api.results import Progress as Progress
    from agent.api.worker import Worker as Worker
    from agent.common.errors import Pause as Pause
    from agent.common.errors import UsageError as UsageError
    from agent.llm.providers import Model as Model
    from agent.state.events import Event as Event
    from agent.tools.declare import ToolContext as ToolContext
    from agent.tools.declare import tool as tool

__version__ = "0.1.0"
_MODULES = {
    "Agent": "api.agent",
    "Answer": "api.callbacks",
    "Conversation": "api.conversation",
    "Memory": "api.memory",
    "Event": "state.events",
    "Model": "llm.providers",
    "Outcome": "api.results",
    "Pause": "common.errors",
    "Progress": "api.results",
    "ToolContext": "tools.declare",
    "UsageError": "common.errors",
    "Worker": "api.worker",
    "tool": "tools.declare",
}


def _exported(name: str) -> object:
    # Lazy, so that the command line has its signal handlers in place before the slow imports.
    if name not in _MODULES:
        raise AttributeError(f"module 'agent' has no attribute {name!r}")
    return getattr(import_module(f"agent.{_MODULES[name]}"), name)


if not TYPE_CHECKING:  # or a type checker would accept any name
    __getattr__ = _exported
    __all__ = sorted(_MODULES)
