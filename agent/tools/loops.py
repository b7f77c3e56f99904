"""Loops that span tasks: each round gets a warning from the third on, and the fifth a pause."""

import zlib
from dataclasses import replace

from agent.errors import Pause
from agent.state.model import AgentState
from agent.state.queries import messages_of
from agent.state.task import Task
from agent.tools.evidence import BOOKKEEPING
from agent.tools.workflow import StateChange

WARN_AT = 3
PAUSE_AT = 5
REMEMBERED = 20


def lineage_after(state: AgentState, adder: Task) -> tuple[int, ...]:
    """List a checksum of what each task in a chain saw and did. Equal ones made no progress.

    Descriptions do not count, since a model words the same task differently each time.
    """
    earlier = state.tasks.graph.added.get(adder.id)
    if earlier and (lineage := state.tasks[earlier[-1]].definition.lineage):
        return lineage  # so that adding thousands stays cheap
    messages = messages_of(state, adder.id)
    results = {message.call_id: message.content for message in messages}
    facts: list[object] = []
    for call in (call for message in messages for call in message.calls if call.id in results):
        if call.name not in BOOKKEEPING:  # a wait's result has the time, so polling is no loop
            facts.append((call.name, call.arguments, results[call.id]))
        elif call.name in ("add_task", "remember_finding"):
            facts.append([call.arguments.get(name) for name in ("run", "foreach", "value")])
    for task in filter(None, map(state.tasks.get, adder.definition.after)):
        if task.definition.run:
            facts += (one.result for one in (task, *state.tasks.members_of(task.id)))
    return (*adder.definition.lineage, zlib.crc32(ascii(facts).encode()))[-REMEMBERED:]


def with_warning(change: StateChange, rounds: int, what: str) -> StateChange:
    if rounds < WARN_AT:
        return change
    warning = f"Warning: {what}, {rounds} times now."
    advice = "Change your approach, or call mark_task_failed."
    pause = Pause(
        "loop",
        f"The plan is going round in a loop: {what}, {rounds} times now. Steer it with --tell, "
        "end the loop with --skip, or resume with another --model.",
    )
    return replace(
        change,
        text=f"{change.text}\n{warning} {advice}",
        notice=warning if rounds < PAUSE_AT else "",
        pause=pause if rounds >= PAUSE_AT else None,
    )
