"""What to do next, as pure functions of the state. Nothing here reads a disk, clock or model."""

from agent.runtime.decisions.agent import next_agent_action
from agent.runtime.decisions.tasks import next_action, use_answer

__all__ = ["next_action", "next_agent_action", "use_answer"]
