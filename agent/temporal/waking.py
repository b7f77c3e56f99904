"""Wake an agent's workflow. If Temporal does not answer, leave a note, and a worker does it later.

A note is an empty file, `.workers/wake/ID.RANDOM`, in `--dir` and in the mirror.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path

from agent import threads
from agent.errors import Pause
from agent.fs import Disk
from agent.mirror.bucket import Bucket, UnreachableError
from agent.settings import Settings
from agent.store.layout import WORKERS, Home, is_id
from agent.temporal import client

_NOTES = f"{WORKERS}/wake"


def wake_or_leave_a_note(home: Home, address: str, mirror: str | None, settings: Settings) -> None:
    """Blocks. Raises Pause if Temporal has not taken it."""

    async def wake() -> None:
        await client.wake(await client.connect(address, settings), home.id, settings)

    try:
        threads.start_loop(wake).result()
    except Pause as pause:
        fate = "a worker hands it to Temporal once that answers"
        try:
            _leave_a_note(home, mirror, settings)
        except (UnreachableError, OSError):
            fate = f"once Temporal answers, use --queue --resume {home.id}"
        raise Pause("temporal", f"{pause} {home.id} is saved: {fate}.") from None


def _leave_a_note(home: Home, mirror: str | None, settings: Settings) -> None:
    name = f"{_NOTES}/{home.id}.{os.urandom(4).hex()}"
    if mirror:
        Bucket(mirror, settings.variables).put(name, b"")
    if home.folder.is_dir():
        Disk().replace(home.dir / name, [])


def notes(dir: Path, bucket: Bucket | None) -> Iterator[tuple[str, Callable[[], None]]]:
    """Each note's agent, and a function that deletes the note. Both block."""
    for path in (dir / _NOTES).glob("*"):
        if is_id(path.stem):
            yield path.stem, partial(path.unlink, missing_ok=True)
    with suppress(UnreachableError):  # they are still there at the next look
        for key in bucket.keys(_NOTES) if bucket else ():
            if bucket and is_id(name := key.partition(".")[0]):
                yield name, partial(bucket.delete, [f"{_NOTES}/{key}"])
