"""Open an agent, run its loop, and close it."""

from agent.runtime.setup import Setup
from agent.runtime.workspace import sandbox_of

__all__ = ["Setup", "sandbox_of"]
