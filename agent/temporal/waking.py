"""Wake an agent's workflow. Until Temporal has answered there is a note, for a worker to act on.

A note is an empty file, `.workers/wake/ID.RANDOM`, in `--dir` and in the mirror.
"""

import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from itertools import compress
from pathlib import Path

from agent import threads
from agent.errors import Pause, UsageError
from agent.fs import Disk
from agent.mirror.bucket import Bucket, UnreachableError
from agent.mirror.manifest import Remote
from agent.settings import Settings
from agent.state.options import Options
from agent.store.backoff import read_backoff
from agent.store.catalog import next_run_in_store
from agent.store.layout import WORKERS, Home, is_id, scan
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


def needing_a_workflow(dir: Path, bucket: Bucket | None, queue: str) -> list[str]:
    """List this queue's agents that can go on with no person's help. It blocks.

    Temporal may have lost their workflows, so the folder or the mirror is the record of them.
    """
    if bucket:
        remotes = [Remote(bucket, name) for name in bucket.folders() if is_id(name)]
        with ThreadPoolExecutor(16) as pool:
            needs = pool.map(partial(_needs_one_by_the_mirror, queue), remotes)
            return [remote.id for remote in compress(remotes, needs)]
    return [name for name in scan(dir) if _needs_one(queue, Home(dir, name))]


def _needs_one(queue: str, home: Home) -> bool:
    with suppress(UsageError, OSError):  # it is damaged, which --health reports
        planned = next_run_in_store(home)
        return planned.is_on(queue) and planned.is_planned and not read_backoff(home).has_given_up
    return False


def _needs_one_by_the_mirror(queue: str, remote: Remote) -> bool:
    with suppress(UsageError):  # a later release wrote it
        if not (manifest := remote.latest().manifest):
            return False
        if not (planned := manifest.next_run):  # formats 1 and 2 do not say, so a run finds out
            return manifest.summary.status not in ("completed", "interrupted")
        inbox = f"{remote.id}/inbox/{manifest.nonce}"
        return planned.is_on(queue) and bool(planned.is_planned or remote.bucket.keys(inbox))
    return False


def notes(dir: Path, bucket: Bucket | None, queue: str) -> Iterator[tuple[str, Callable[[], None]]]:
    """Give each note's agent, unless another queue has it, and a function that deletes the note.

    Both block.
    """

    def is_ours(id: str) -> bool:
        with suppress(UsageError, OSError):  # a run reports it
            manifest = Remote(bucket, id).latest().manifest if bucket else None
            planned = manifest.next_run if manifest else next_run_in_store(Home(dir, id))
            return not planned or planned.temporal_queue in (queue, None)
        return True

    for path in (dir / _NOTES).glob("*"):
        if is_id(path.stem) and is_ours(path.stem):
            yield path.stem, partial(path.unlink, missing_ok=True)
    with suppress(UnreachableError):  # they are still there at the next look
        for key in bucket.keys(_NOTES) if bucket else ():
            if bucket and is_id(name := key.partition(".")[0]) and is_ours(name):
                yield name, partial(bucket.delete, [f"{_NOTES}/{key}"])
