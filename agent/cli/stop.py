"""--stop: stop an agent, and end its commands."""

from argparse import Namespace

from agent import Agent
from agent.cli.printing.steering import open_agent, show_result
from agent.state.words import counted, some_of

_IDLE = "It was not running."
_NOT_RUNNING = {
    "crashed": "It was not running: it had crashed.",
    "completed": "It had completed already.",
    "sleeping": "No process was running it.",
}


def main(args: Namespace) -> int:
    agent = open_agent(args.stop, args)
    detail, code = _stop(agent)
    show_result(agent, "stop", detail, args)
    return code


def _stop(agent: Agent) -> tuple[str, int]:
    before = agent.show()
    has_stopped = agent.stop()
    after = agent.show()
    if not has_stopped and after["reason"] is None:
        return "Asked to stop; its process has not answered yet.", 75
    if not (has_stopped or after["commands"] or after["status"] == "interrupted"):
        return "Asked to stop; no worker has carried that out yet.", 75
    detail = "Stopped." if before["reason"] is None else _NOT_RUNNING.get(before["status"], _IDLE)
    if after["reason"] == "stopped":
        detail += " It stays stopped until it is resumed."
    if (ended := len(before["commands"]) - len(after["commands"])) > 0:
        detail += f" Ended {counted(ended, 'command')}."
    if left := after["commands"]:
        return f"{detail} Asked to end, and has not ended yet: {some_of(left)}", 75
    return detail, 0
