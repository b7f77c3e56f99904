"""What needs a person's yes. Requests and answers are stored state."""

from typing import Any

from agent.state import events as ev
from agent.state.clean import as_text
from agent.state.model import AgentState, Request, Task
from agent.state.words import counted, some_of
from agent.tools.patterns import is_allowed, scope_of
from agent.tools.quoting import as_typed

MOST_CRASHES = 3


def asking(state: AgentState, **fields: Any) -> ev.ApprovalAsked:
    return ev.ApprovalAsked(request=Request(number=state.requests_made + 1, **fields))


def is_permitted(state: AgentState, scope: str) -> bool:
    return state.options.yes or scope in state.always_allowed


def command_request(state: AgentState, command: str) -> dict[str, str] | None:
    """The question and scope to ask with, unless the command is permitted already."""
    scope = scope_of(command)
    if is_permitted(state, scope) or is_allowed(command, state.options.allow):
        return None
    return {"question": f"Run this command?\n{command}", "subject": command, "scope": scope}


def start_request(state: AgentState, task: Task) -> dict[str, str] | None:
    if task.foreach is not None or task.parent:  # a sweep asks once it knows its size
        return None
    if task.approval and not state.options.yes:
        what = "Run this command?" if task.run else "Start this task?"
        return {"question": f"{what}\n{task.run or task.description}"}
    return command_request(state, task.run) if task.run and task.source == "model" else None


def batch_request(state: AgentState, sweep: Task, members: list[Task]) -> dict[str, str] | None:
    ask: dict[str, str] | None = {} if sweep.approval and not state.options.yes else None
    if ask is None and sweep.run and sweep.source == "model":
        asks = (_member_request(state, as_typed(sweep.run, one.item)) for one in members)
        ask = next((one for one in asks if one is not None), None)
    if ask is None:
        return None
    what = f"Run {counted(len(members), 'command' if sweep.run else 'task')}"
    items = some_of(as_text(one.item) for one in members)
    question = f"{what} for {sweep.id}?\n{sweep.run or sweep.description}\nfor each of: {items}"
    fits_all = sweep.run and ask.get("scope") == scope_of(sweep.run)
    return (ask if fits_all else {}) | {"question": question, "subject": ""}


def _member_request(state: AgentState, typed: str | None) -> dict[str, str] | None:
    if typed is None:  # no pattern or scope can cover it
        return None if state.options.yes else {}
    return command_request(state, typed)
