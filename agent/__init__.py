"""Stayer runs an LLM agent for days or months and survives being stopped at any instant."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from agent.api.agent import Agent
    from agent.api.answer import Answer
    from agent.api.conversation import Conversation
    from agent.api.outcome import Outcome
    from agent.errors import Pause, UsageError
    from agent.memory.memory import Memory
    from agent.tools.declare import ToolContext, tool
    from agent.views.progress import Progress

__all__ = [
    "Agent",
    "Answer",
    "Conversation",
    "Memory",
    "Outcome",
    "Pause",
    "Progress",
    "ToolContext",
    "UsageError",
    "tool",
]

_MODULES = {
    "Agent": "api.agent",
    "Answer": "api.answer",
    "Conversation": "api.conversation",
    "Memory": "memory.memory",
    "Outcome": "api.outcome",
    "Pause": "errors",
    "Progress": "views.progress",
    "ToolContext": "tools.declare",
    "UsageError": "errors",
    "tool": "tools.declare",
}


def __getattr__(name: str) -> object:
    # Lazy, so that the command line has its signal handlers in place before the slow imports.
    if name not in _MODULES:
        raise AttributeError(f"module 'agent' has no attribute {name!r}")
    return getattr(import_module(f"agent.{_MODULES[name]}"), name)
