"""A sweep's items, from its definition or its file."""

from collections.abc import Mapping
from pathlib import Path

from pydantic import JsonValue

from agent.documents import read_document
from agent.plan.foreach import checked_items
from agent.state.clean import Cleaner
from agent.state.items import by_value, with_ids
from agent.state.task import Definition
from agent.state.tasks import Tasks


def read_items(
    sweep: Definition, tasks: Tasks, root: Path, cleaner: Cleaner
) -> dict[str, JsonValue]:
    """Return the sweep's items, by the ids of its members."""
    given = sweep.foreach
    items = _in_file(given, root, cleaner) if isinstance(given, str) else list(given or ())
    named = with_ids(sweep.id, checked_items(items, (sweep.run, sweep.check), sweep.shell))
    # Format 1 stored 1e-3 as 0.001, and that must not look like a change to finished work.
    finished = {one.id: one.definition.item for one in tasks.members_of(sweep.id) if one.done}
    return named | {name: old for name, old in finished.items() if by_value(named.get(name)) == old}


def outdated_members(tasks: Tasks, sweep: str, items: Mapping[str, JsonValue]) -> tuple[str, ...]:
    """Return the ended members whose item has changed, or that failed and have left the list."""
    ended = (one for one in tasks.members_of(sweep) if one.attempts and not one.attempt)
    return tuple(
        one.id
        for one in ended
        if (items[one.id] != one.definition.item if one.id in items else one.status in _UNFINISHED)
    )


_UNFINISHED = ("pending", "failed")


def _in_file(name: str, root: Path, cleaner: Cleaner) -> list[JsonValue]:
    if (path := root / name).exists() and not path.is_file():  # reading a pipe could never end
        raise ValueError(f"{name} is not a regular file")
    found, data = read_document(path)
    if secret := cleaner.secret_in(data, by_shape=True):
        raise ValueError(f"{name} holds {secret}, which cannot be stored")
    if not isinstance(found, list):
        raise ValueError(f'{name} is not a list. It should be JSON such as ["a", "b"]')
    return found
