"""Wake an agent's workflow. Until Temporal has answered there is a note, for a worker to act on.

A note is an empty file, `.workers/wake/ID.RANDOM`, in `--dir` and in the mirror.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path

from agent import threads
from agent.errors import Pause, UsageError
from agent.fs import Disk
from agent.mirror.bucket import Bucket, UnreachableError
from agent.settings import Settings
from agent.state.options import Options
from agent.store.layout import WORKERS, Home, is_id
from agent.temporal import client

_NOTES = f"{WORKERS}/wake"


def wake_workflow(home: Home, options: Options, settings: Settings) -> None:
    """If Temporal schedules the agent. It blocks, and raises Pause if that has not taken it."""
    if not (address := options.temporal):
        return

    async def wake() -> None:
        queue = options.temporal_queue or settings.stayer_temporal_queue
        await client.wake(await client.connect(address, settings), home.id, queue, settings)

    name, deletions = f"{_NOTES}/{home.id}.{os.urandom(4).hex()}", []
    fate = f"once Temporal answers, use --queue --resume {home.id}"
    with suppress(UnreachableError, OSError):
        if options.mirror:
            (bucket := Bucket(options.mirror, settings.variables)).put(name, b"")
            deletions.append(partial(bucket.delete, [name]))
        if home.folder.is_dir():
            Disk().replace(home.dir / name, [])
            deletions.append(partial(Disk().remove, home.dir / name))
        fate = "a worker hands it to Temporal once that answers"
    try:
        threads.start_loop(wake).result()
    except (Pause, UsageError) as error:
        raise Pause("temporal", f"{error} {home.id} is saved: {fate}.") from None
    for delete in deletions:
        with suppress(UnreachableError, OSError):
            delete()


def notes(dir: Path, bucket: Bucket | None) -> Iterator[tuple[str, Callable[[], None]]]:
    """Each note's agent, and a function that deletes the note. Both block."""
    for path in (dir / _NOTES).glob("*"):
        if is_id(path.stem):
            yield path.stem, partial(path.unlink, missing_ok=True)
    with suppress(UnreachableError):  # they are still there at the next look
        for key in bucket.keys(_NOTES) if bucket else ():
            if bucket and is_id(name := key.partition(".")[0]):
                yield name, partial(bucket.delete, [f"{_NOTES}/{key}"])
