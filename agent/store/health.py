"""Check every stored byte of every agent in a folder, and change none."""

from dataclasses import dataclass
from pathlib import Path

from agent.errors import UsageError
from agent.fs import Disk
from agent.store.catalog import Summary, summaries
from agent.store.inbox import Inbox
from agent.store.layout import Home
from agent.store.recovery import audit, load


@dataclass(frozen=True)
class Health:
    id: str
    status: str
    faults: tuple[str, ...]


def examine(dir: Path) -> list[Health]:
    return [
        Health(one.id, one.status, tuple(_faults(Home(dir, one.id), one))) for one in summaries(dir)
    ]


def _faults(home: Home, summary: Summary) -> list[str]:
    try:
        loaded = load(home)
        if loaded is None:
            return []
        audit(home, loaded, most_segments=None)
    except (UsageError, OSError) as error:
        return [str(error)]
    faults = loaded.trouble.faults
    for path, letter in Inbox(home, Disk()).waiting():
        if letter is None and path.exists():
            faults.append(f"The message inbox/{path.name} is unreadable.")
    if summary.status == "crashed":
        faults.append(f"It crashed. {summary.detail}")
    return faults
