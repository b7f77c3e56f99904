"""The events that a run opens with: what was repaired, what has changed, and that it has begun."""

from collections.abc import Iterator

from agent.file_history.authors import last_sign_of_work
from agent.prompt import feedback
from agent.runtime.decisions.approvals import request, request_events
from agent.runtime.setup import Setup
from agent.state import events as ev
from agent.state.clean import as_text
from agent.state.context_files import AGENTS_FILE
from agent.state.model import AgentState
from agent.state.readiness import Scheduler
from agent.store.layout import Home
from agent.store.lease import Lease
from agent.store.recovery import Loaded
from agent.tools.toolbox import MOST_TOOLS, OPTIONAL

UNRECORDED = (
    "Part of the journal is lost, so tools or commands may have run with no record of them: "
    "outcome unknown. Look over the workspace. Go on from the last recorded step?"
)


def repairs(loaded: Loaded) -> Iterator[ev.Event]:
    state, problems = loaded.state, loaded.problems
    if problems.edited or problems.migrated or problems.bad_segments:
        yield ev.Snapshot(state=state)
    for note in (*problems.faults, *problems.remarks):
        yield ev.Repaired(note=note)
    if problems.unrecorded:
        next_up = (*state.tasks.in_progress(), *Scheduler().ready(state, state.updated_at))
        task = next((task for task in next_up if not task.is_sweep), None)
        question = UNRECORDED + (f" Denying holds up the task {task.id}." if task else "")
        yield from request_events(state, request("unrecorded", task, question))
        yield ev.Noted(text=feedback.STEPS_LOST)


def end_of_work(
    home: Home, state: AgentState, lease: Lease, *, is_restored: bool = False
) -> Iterator[ev.Event]:
    """Before anything else is recorded, which would pass for a later sign of life."""
    history = state.history
    if not (history.head and (history.active or history.written)):
        return
    if is_restored:  # what the mirror lacked was not deleted by a task
        yield ev.FilesRecorded(head=history.head, number=history.number)
    elif not history.until and (until := last_sign_of_work(home, state, lease.predecessor)):
        yield ev.WorkEnded(until=until)


def run_started(setup: Setup, tool_names: tuple[str, ...]) -> ev.RunStarted:
    why_none = "the worker sets it up" if setup.role == "submit" else "no task needs a model"
    return ev.RunStarted(
        options=setup.options,
        connection=setup.choice.connection if setup.choice else None,
        why=setup.choice.why if setup.choice else why_none,
        instructions=setup.instructions,
        context_files=setup.context_files,
        tool_names=tool_names,
        changes=(*setup.remarks, *_changes(setup, tool_names)),
    )


def _changes(setup: Setup, tool_names: tuple[str, ...]) -> Iterator[str]:
    state = setup.state
    if len(tool_names) == MOST_TOOLS and (
        unused := set(filter(setup.options.offers, OPTIONAL))
        - {*tool_names, *setup.options.without}
    ):
        yield f"Left out, at the limit of {MOST_TOOLS} tools: {', '.join(sorted(unused))}"
    if not state.tool_names:  # it has never run
        return
    before, after = (
        one.model_dump(exclude={"functions", "mock", "workspace_from_dir"})
        for one in (state.options, setup.options)
    )
    if state.connection and setup.choice:
        before |= state.connection.model_dump(exclude={"keyed"})
        after |= setup.choice.connection.model_dump(exclude={"keyed"})
    for name, value in after.items():
        if value != before[name] and name in (
            "system",
            "output_schema",
            "key_checksum",
        ):  # not to quote
            yield f"Changed {name.replace('_', '-')}."
        elif value != before[name]:
            yield f"Changed {name.replace('_', '-')}: {_say(before[name])} -> {_say(value)}"
    if added := [name for name in tool_names if name not in state.tool_names]:
        yield f"Tools added: {', '.join(added)}"
    if removed := [name for name in state.tool_names if name not in tool_names]:
        yield f"Tools removed: {', '.join(removed)}"
    if setup.instructions != state.instructions:
        yield "The instructions have changed."
    if setup.context_files.instructions != state.context_files.instructions:
        yield f"What the prompt has of {AGENTS_FILE} has changed."
    if setup.context_files.skills != state.context_files.skills:
        yield "The list of skills has changed."
    yield from setup.revision.differences


def _say(value: object) -> str:
    if isinstance(value, tuple):
        return ", ".join(map(_say, value)) or "none"
    if isinstance(value, dict):
        return str(value["name"]) if "key_checksum" in value else as_text(value)
    return "none" if value in (None, "") else str(value)
