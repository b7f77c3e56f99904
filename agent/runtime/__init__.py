"""Open an agent, run its loop, and close it."""

from agent.runtime.event_log import EventLog
from agent.runtime.launch import Launch
from agent.runtime.opening import end_of_work, repairs
from agent.runtime.setup import Setup
from agent.runtime.workspace import sandbox_of

__all__ = ["EventLog", "Launch", "Setup", "end_of_work", "repairs", "sandbox_of"]
