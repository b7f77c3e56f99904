"""Take out the files that hold a secret which was learnt after they were stored."""

from collections.abc import Callable
from itertools import pairwise

from agent.file_history.entry import Entry, Step
from agent.file_history.history import History
from agent.file_history.pack import DamagedError, read_block
from agent.state.clean import Cleaner


def without_secrets(
    history: History, cleaner: Cleaner, check_stop: Callable[[], None]
) -> list[Step]:
    """Return the history's steps, with no content for each file that holds a secret."""
    overlap = max((len(one.encode(errors="replace")) for one in cleaner.secrets), default=1)
    starts, ends, omitted = dict[str, bytes](), dict[str, bytes](), dict[str, str]()
    for digest, place in history.places.items():
        check_stop()
        try:
            block = read_block(history.folder, place, digest)
        except DamagedError:
            block, omitted[digest] = b"", "damaged"
        starts[digest], ends[digest] = block[:overlap], block[-overlap:]
        if cleaner.secret_in(block):
            omitted[digest] = "secret"

    def cleaned(entry: Entry | None) -> Entry | None:
        if entry is None:
            return None
        joints = (ends[one] + starts[other] for one, other in pairwise(entry.blocks))
        causes = [omitted[one] for one in entry.blocks if one in omitted]
        if any(map(cleaner.secret_in, joints)):
            causes.append("secret")
        return entry._replace(content=(), omitted=causes[0]) if causes else entry

    return [
        step._replace(changes={path: cleaned(entry) for path, entry in step.changes.items()})
        for step in history.steps
    ]
