"""A sweep: list its items, ask once for the batch, and sum up when its members have ended."""

from collections.abc import Mapping
from pathlib import Path

from pydantic import JsonValue

from agent.errors import UsageError
from agent.plan import inputs
from agent.plan.documents import read_document
from agent.plan.foreach import checked_items
from agent.runtime.approvals import asking, batch_request
from agent.runtime.session import Session
from agent.state import events as ev
from agent.state.clean import Cleaner
from agent.state.items import with_ids
from agent.state.model import AgentState, Ending, Task, Work
from agent.state.outline import members_of, tally
from agent.state.words import some_of
from agent.store.findings import withdrawn_with
from agent.tools.declare import ToolError


def advance_sweep(session: Session, sweep: Task, work: Work) -> None:
    state = session.state
    if work.sweep is None:
        return _list(session, sweep)
    members = members_of(state, sweep.id)
    if work.sweep == "released":
        return session.record(ev.EndingProposed(task_id=sweep.id, ending=_ending(sweep, members)))
    waiting = [one for one in members if one.status == "pending" or (one.work and one.revised)]
    if waiting and (request := batch_request(state, sweep, waiting)):
        return session.record(asking(state, kind="command", task_id=sweep.id, **request))
    return session.record(ev.Released(task_id=sweep.id))


def _list(session: Session, sweep: Task) -> None:
    try:
        if isinstance(sweep.foreach, str) and sweep.source == "model":
            session.workspace.to_read(sweep.foreach)
        items = read_items(sweep, session.root, session.ledger.cleaner)
        for name in items.keys() & session.state.tasks.keys():
            if session.state.tasks[name].parent != sweep.id:
                raise ValueError(f"another task has the id {name!r}")
    except (UsageError, ToolError, ValueError) as error:
        cause = f"`foreach` cannot be used: {error}".rstrip(".")
        return session.record(
            ev.TaskFinished(task_id=sweep.id, status="failed", result=f"{cause}.")
        )
    # A model may write each round to the same file, and that leaves the earlier rounds good.
    files = [sweep.foreach] if isinstance(sweep.foreach, str) and sweep.source == "plan" else []
    read = tuple(inputs.digest(session.root, name) for name in files)
    changed = outdated_members(session.state, sweep.id, items)
    withdrawn = withdrawn_with(set(changed), session.home, session.ledger.writer.end, session.state)
    return session.record(
        ev.Swept(task_id=sweep.id, items=items, read=read, changed=changed, withdrawn=withdrawn)
    )


def outdated_members(
    state: AgentState, sweep_id: str, items: Mapping[str, JsonValue]
) -> tuple[str, ...]:
    """Those that have ended, and whose item has changed, or that failed and have left the list."""
    return tuple(
        one.id
        for one in members_of(state, sweep_id)
        if one.attempts and not one.work
        if (items[one.id] != one.item if one.id in items else one.status in ("pending", "failed"))
    )


def read_items(sweep: Task, root: Path, cleaner: Cleaner | None = None) -> dict[str, JsonValue]:
    """By the ids of their members."""
    return with_ids(sweep.id, _items(sweep, root, cleaner or Cleaner()))


def _items(sweep: Task, root: Path, cleaner: Cleaner) -> list[JsonValue]:
    if not isinstance(name := sweep.foreach, str):
        return checked_items(list(name or ()), (sweep.run, sweep.check))
    if (path := root / name).exists() and not path.is_file():  # reading a pipe could never end
        raise ValueError(f"{name} is not a regular file")
    found, data = read_document(path)
    if secret := cleaner.secret_in(data):
        raise ValueError(f"{name} holds {secret}, which cannot be stored")
    if not isinstance(found, list):
        raise ValueError(f'{name} is not a list. It should be JSON such as ["a", "b"]')
    return checked_items(found, (sweep.run, sweep.check))


def _ending(sweep: Task, members: list[Task]) -> Ending:
    result = f"{tally(one.status for one in members)}."
    if failed := [one for one in members if one.status == "failed"]:
        result += f" Failed: {some_of(one.id for one in failed)}."
    completed = all(one.done for one in members)
    return Ending(status="completed" if completed else "failed", result=result)
