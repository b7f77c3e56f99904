"""Wake an agent's workflow. Until Temporal has answered there is a note, for a worker to act on.

A note is an empty file, `.workers/wake/ID.RANDOM`, in `--dir` and in the mirror.
"""

import os
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

from agent import threads
from agent.errors import Pause, UsageError
from agent.fs import Disk
from agent.mirror.bucket import Bucket, UnreachableError
from agent.mirror.manifest import Remote, for_each_agent
from agent.settings import Settings
from agent.state.options import Options
from agent.store.backoff import read_backoff
from agent.store.catalog import next_run_in_store
from agent.store.layout import WORKERS, Home, is_id, scan
from agent.temporal.client import TaskQueue

_NOTES = f"{WORKERS}/wake"


def wake_workflow(home: Home, options: Options, settings: Settings) -> None:
    """Wake the agent's workflow, if it has one. It blocks, and raises Pause if that fails."""
    if not options.temporal:
        return
    queue = TaskQueue(
        options.temporal, options.temporal_queue or settings.stayer_temporal_queue, settings
    )

    async def wake() -> None:
        await queue.connect()
        await queue.start_workflow(home.id, wake=True)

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
        needs = for_each_agent(bucket, partial(_needs_one_by_the_mirror, queue))
        return [id for id in needs if needs[id]]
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


def notes(dir: Path, bucket: Bucket | None, queue: str) -> list[tuple[str, Callable[[], None]]]:
    """List each note's agent, unless another queue has it, and a function that deletes the note.

    Both block.
    """

    def is_ours(id: str) -> bool:
        with suppress(UsageError, OSError):  # a run reports it
            manifest = Remote(bucket, id).latest().manifest if bucket else None
            planned = manifest.next_run if manifest else next_run_in_store(Home(dir, id))
            return not planned or planned.temporal_queue in (queue, None)
        return True

    found: list[tuple[str, Callable[[], None]]] = [
        (path.stem, partial(path.unlink, missing_ok=True)) for path in (dir / _NOTES).glob("*")
    ]
    if bucket:
        with suppress(UnreachableError):  # they are still there at the next look
            for key in bucket.keys(_NOTES):
                found.append((key.partition(".")[0], partial(bucket.delete, [f"{_NOTES}/{key}"])))
    return [(id, delete) for id, delete in found if is_id(id) and is_ours(id)]
