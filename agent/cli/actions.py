"""List the actions and write `--help`, which must not wait for slow imports."""

import sys
from typing import NamedTuple


class Action(NamedTuple):
    operands: str
    help: str
    short: str | None = None


ACTIONS = {
    "goal": Action("TEXT", "plan this goal into tasks, and run them", "-g"),
    "plan": Action("FILE", "run the tasks of a YAML or JSON file; --goal is optional"),
    "resume": Action("[ID]", "carry on where it stopped", "-r"),
    "worker": Action("", "run the agents in --dir; add --queue to a run to queue it"),
    "list": Action("", "list the agents", "-l"),
    "show": Action("[ID]", "show its answer, progress, cost and requests"),
    "diff": Action("[ID]", "show its changes to the workspace"),
    "follow": Action("[ID]", "watch a running agent"),
    "report": Action("[ID]", "write an HTML report, and print its path"),
    "health": Action("", "find corruption, crashes and stalls"),
    "tell": Action("ID TEXT", "send an instruction, an answer or a new goal"),
    "untell": Action("ID TEXT", "withdraw a --tell containing TEXT"),
    "skip": Action("ID TASK", "continue without this task"),
    "approve": Action("ID", "approve its pending request"),
    "deny": Action("ID [REASON]", "deny its pending request"),
    "stop": Action("ID", "stop it, and end its commands"),
    "chat": Action("", "chat, with long-term memory"),
    "memory": Action("", "show what is remembered, with dates"),
    "forget": Action("[TEXT]", "forget this text, or everything"),
    "redo": Action("ID GLOB", "reset these tasks, or @stale or @failed"),
    "undo": Action("ID", "restore the files, and reset the tasks"),
    "fork": Action("ID", "make a new agent from this one; --id names it"),
    "delete": Action("ID", "delete an agent's records"),
    "prune": Action("", "delete the completed agents"),
}


_OVERVIEW = """\
usage: {program} --goal "Fix the failing tests" --check pytest
       {program} --list
       {program} --resume --max-cost 50

Stayer runs an LLM agent for days or months. Ctrl+C at any moment loses nothing.

actions (an ID may be shortened; [ID] defaults to the latest):
{actions}

common options:
  --id NAME           the agent's name; a run continues it if it exists
  --check CMD         the goal is reached when this exits 0
  --model NAME        the model's name
  --max-cost USD      pause after spending this much
  --yes               auto-approve commands, and skip confirmations
  --dir DIR           checkpoints (default: STAYER_DIR, or ./checkpoints)
  --json              print the result as JSON
  --version           print the version

--help beside an action, as in --undo --help, lists all of its options.
exit codes: 0 completed, 1 failed, 2 bad usage, 3 needs a person, 70 a bug,
75 try again later, 128+n stopped by signal n"""


def program() -> str:
    """Return how the person started Stayer, for the commands that it suggests."""
    script = sys.argv[0]
    return f"python {script}" if script.endswith(".py") else "stayer"


def overview() -> str:
    lines = []
    for name, (operands, text, short) in ACTIONS.items():
        form = f"{short}, --{name} {operands}" if short else f"--{name} {operands}"
        lines.append(f"  {form:<20}{text}")
    return _OVERVIEW.format(program=program(), actions="\n".join(lines))
