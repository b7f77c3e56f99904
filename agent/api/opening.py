"""The events that a run opens with: what was mended, what has changed, and that it has begun."""

from collections.abc import Iterator

from agent.api.setup import Setup
from agent.runtime.approvals import asking
from agent.state import events as ev
from agent.state.model import AgentState
from agent.state.order import runnable
from agent.state.queries import in_progress
from agent.store.recovery import Problems

UNRECORDED = (
    "Part of the journal is lost, so tools or commands may have run with no record of them: "
    "outcome unknown. Look over the workspace. Go on from the last recorded step?"
)


def repairs(state: AgentState, problems: Problems) -> Iterator[ev.Event]:
    if problems.edited or problems.bad_segments:
        yield ev.Snapshot(state=state)
    for note in (*problems.faults, *problems.remarks):
        yield ev.Repaired(note=note)
    if problems.unrecorded:
        at_hand = (*in_progress(state), *runnable(state, state.updated_at))
        task = next((task for task in at_hand if task.foreach is None), None)
        question = UNRECORDED + (f" Denying skips the task {task.id}." if task else "")
        yield asking(state, kind="unrecorded", task_id=task and task.id, question=question)
        yield ev.Noted(
            text="Some of your latest steps were lost from the record: outcome unknown. "
            "Check what has been done already before you do anything that must not happen twice."
        )


def run_started(setup: Setup) -> ev.RunStarted:
    return ev.RunStarted(
        options=setup.options,
        connection=setup.choice.connection if setup.choice else None,
        why=setup.choice.why if setup.choice else "no task needs a model",
        instructions=setup.instructions,
        tool_names=tuple(setup.tools),
        changes=(*setup.remarks, *_changes(setup)),
    )


def _changes(setup: Setup) -> Iterator[str]:
    state, tool_names = setup.state, setup.tools
    if not state.tool_names:  # it has never run
        return
    before, after = state.options.model_dump(), setup.options.model_dump()
    if state.connection and setup.choice:
        before |= state.connection.model_dump(exclude={"keyed"})
        after |= setup.choice.connection.model_dump(exclude={"keyed"})
    for name, value in after.items():
        if value != before[name]:
            yield f"Changed {name.replace('_', '-')}: {_say(before[name])} -> {_say(value)}"
    if added := [name for name in tool_names if name not in state.tool_names]:
        yield f"Tools added: {', '.join(added)}"
    if removed := [name for name in state.tool_names if name not in tool_names]:
        yield f"Tools removed: {', '.join(removed)}"
    if setup.instructions != state.instructions:
        yield "The instructions have changed."
    yield from setup.revision.differences


def _say(value: object) -> str:
    if isinstance(value, tuple):
        return ", ".join(map(str, value)) or "none"
    return "none" if value in (None, "") else str(value)
