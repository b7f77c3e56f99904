"""What differs in a state that format 1 stored."""

import re
from collections.abc import Iterator
from dataclasses import replace

from agent.state.clean import as_text, one_line
from agent.state.model import AgentState, Request
from agent.state.task import Task

# Format 1 recorded these facts only as text, and that text can no longer change.
_ENDED_EARLY = re.compile(
    r"(?:The check `.*` failed: )?(timed out after \S+ s|killed by signal \d+"
    r"|exit code (?:124|129|1[3-8]\d|19[0-2])(?<!141)|The \w+ job (?!was refused|could not).*)$",
    re.MULTILINE,
)
_CUT_OFF = ("outcome unknown", "timed out after", "killed by signal")


def upgrade_state(state: AgentState) -> AgentState:
    """Add what format 1 did not store. Return the same object if nothing has to change."""
    for task in state.tasks.values():
        if not (task.done or task.outcome_unknown) and (cut := tuple(_cut_off(state, task))):
            marked = replace(task, outcome_unknown=cut)
            state = replace(state, tasks=state.tasks.with_task(marked))
    requests = tuple(_with_call(state, _with_subject(one)) for one in state.requests)
    if requests != state.requests:
        state = replace(state, requests=requests)
    if state.unheard and state.stop and state.stop.status == "completed":
        state = replace(state, unheard=())  # it had no model to read them; they start no new work
    return state


def _with_subject(request: Request) -> Request:
    """Take the command or call from the question, where format 1 had it after the first line."""
    if request.subject or request.kind == "question":
        return request
    return replace(request, subject=request.question.partition("\n")[2])


def _with_call(state: AgentState, request: Request) -> Request:
    calls = (call for one in state.transcript for call in one.calls if call.id == request.call_id)
    call = next(calls, None)
    return replace(request, tool=call.name, arguments=call.arguments) if call else request


def _cut_off(state: AgentState, task: Task) -> Iterator[str]:
    if task.kind == "command":
        if not task.attempt and (found := _ENDED_EARLY.match(task.result or "")):
            yield f"`{one_line(task.definition.run or '', 80)}` ({found[1]})"
        return
    messages = [one for one in state.transcript if one.task_id == task.id]
    results = {one.call_id: one.content for one in messages}
    for call in (call for one in messages for call in one.calls):
        if results.get(call.id, "").startswith(_CUT_OFF):
            yield one_line(f"{call.name}({as_text(call.arguments)})", 300)
