"""Which files are an agent's. `--dir` may hold the user's files too, so a name is no proof."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

from agent.errors import UsageError
from agent.fs import PathLike
from agent.state.file_history import PACK
from agent.state.versions import stated_version
from agent.store.head import UNTRACKED_COPY
from agent.store.layout import GENERATED_ID, IGNORE_FILE, WORKERS, Home, owner_of
from agent.store.segments import Segment, segment_numbers

_CHECKPOINT_START = re.compile(rb'\{\s*"format_version": \d+,\s*"identity"')
_CHECKPOINT_KEY = re.compile(rb'"(format_version|identity|checkpoint)"')
_TEMPORARY_FILE = r"\.[\w.-]+\.[0-9a-f]{8}\.tmp"
_IN_THE_FOLDER = re.compile(
    rf"""
    (lease|answering)(\.break\.\d+\.[0-9a-f]+)? | reserve | log(\.1)?\.jsonl | report\.(md|html)
    | journal (/(\d{{6,}}\.jsonl(\.gz)? | (head|summary)\.json | unrecorded\.txt))?
    | journal/\.git (/head\.json)?
    | jobs (/\d+-[0-9a-f]{{16}} (\.done | /(output\.txt | cancel | (owner|exit)\.json(\.tmp)?))?)?
    | outputs (/([0-9a-f]{{12}} | \d+_[0-9a-f]{{16}})\.(txt|json|png|jpeg))?
    | scheduler (/\d+-[0-9a-f]{{16}}\.json | /(slurm|pbs\w*|lsf)(/.+)?)?
    | scheduler/[0-9a-f]{{64}} (/(launcher_lib|single_launch)\.sh)?
    | history (/({PACK} | restoring))?
    | undone | importing | backoff\.json
    | inbox (/\d+-[0-9a-f]{{8}}\.json)?
    | damaged (/\d{{16,}}-.+)?
    | \.restore-.+
    | (.+/)?{_TEMPORARY_FILE}
    """,
    re.VERBOSE,
)
_BESIDE_THE_AGENTS = re.compile(rf"{re.escape(WORKERS)}|\.fork-.+|.+\.undone(-\d+)?")
_MARKS = ("/journal", ".json")  # an agent's folder has one of these in it or beside it
_COPY = re.compile(r"undone/\d+(/.+)?", re.DOTALL)  # of a workspace's file, which may be a link


def is_stored(dir: str, name: str) -> bool:
    """Whether an entry of any folder is Stayer's: of an agent, a mirror, or users' memory.

    A walk asks this of every folder, so the usual answer costs three system calls at most.
    """
    path = f"{dir}/{name}"
    if dir.rstrip("/").lower().endswith("/users") and _has_our_file(path, "memory.json", "lock"):
        return True
    name = name.lower()  # macOS takes a name in any letter case
    if name == "users":  # a project may have a folder of that name too
        with suppress(OSError), os.scandir(path) as listing:
            found = [is_stored(path, one.name) for one in islice(listing, 100)]
            return any(found) and (all(found) or is_private(path))
        return False
    if name == IGNORE_FILE:
        return is_private(path) and start_of(path).startswith((b"*\n", b"/.gitignore\n"))
    if name.startswith(".") or ".undone" in name:
        if re.fullmatch(_TEMPORARY_FILE, name):
            return name[1:-13] == IGNORE_FILE or is_stored(dir, name[1:-13])
        return bool(_BESIDE_THE_AGENTS.fullmatch(name)) and is_private(path)
    if not (id := owner_of(name)):
        return False
    if os.access(f"{dir}/{id}/manifests", os.F_OK):
        return any(map(_is_ours, Path(dir, id).glob("manifests/0*.json")))
    if name == id and not any(os.access(f"{dir}/{id}{end}", os.F_OK) for end in _MARKS):
        return False
    number = name.removesuffix(".json")[len(id) + 1 :]
    return is_agent(Home(Path(dir), id), [int(number)] if number else [])


def stored_names(dir: Path) -> set[str]:
    """List the folder's entries that are agents' files, or their users'."""
    return {name for name in os.listdir(dir) if is_stored(str(dir), name)}  # noqa: PTH208


def is_agent(home: Home, numbers: list[int] | None = None) -> bool:
    """Whether an agent, however damaged, has this id. `numbers` are its backups', if known."""
    if numbers is None:  # a large folder is listed only if the other signs are missing
        return is_agent(home, []) or is_agent(home, home.backups())
    if _has_our_file(f"{home.dir}/{home.id}/journal", "head.json", UNTRACKED_COPY):
        return True
    if GENERATED_ID.fullmatch(home.id) and (numbers or home.checkpoint.exists()):
        return True
    if _is_checkpoint(home.checkpoint) or any(is_backup(home, number, 0) for number in numbers):
        return True
    try:
        return any(Segment.read(home.journal, n).after for n in segment_numbers(home.journal))
    except UsageError:  # a newer format
        return True
    except OSError:
        return False


def check_unused(home: Home) -> None:
    """Refuse a new agent whose id would take the name of a file that is not Stayer's."""
    paths = [home.checkpoint, *map(home.backup, home.backups())]
    taken = [path for path in paths if os.path.lexists(path)]
    taken += (path for path, is_own in entries(home) if not (is_own and is_private(home.folder)))
    taken += [home.folder] if home.folder.is_file() else []
    # A start that was killed leaves no report, no record, and no log of another kind.
    taken += (*home.folder.glob("report.*"), *filter(start_of, home.journal.glob("*.jsonl")))
    taken += (
        log for log in home.folder.glob("log*.jsonl") if b"format_version" not in start_of(log)
    )
    if taken:
        raise UsageError(
            f"{taken[0]} is not Stayer's, and the id {home.id!r} would take its name. "
            "Choose another --id or --dir."
        )


def own_backups(home: Home, latest: int) -> list[int]:
    """List the backups, damaged or not, newest first. `latest` is the newest sound number."""
    return [number for number in home.backups() if is_backup(home, number, latest)]


def is_foreign_json(path: Path) -> bool:
    """Whether another program's JSON stands in a checkpoint's place. Damage does not parse."""
    try:
        json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError):
        return path.is_dir()
    return not _is_checkpoint(path)


def entries(home: Home) -> Iterator[tuple[Path, bool]]:
    """Yield each path in the agent's folder, deepest first, and whether Stayer made it."""

    def walk(folder: Path) -> Iterator[tuple[Path, bool]]:
        for path in sorted(folder.iterdir()):
            name = path.relative_to(home.folder).as_posix()
            is_own = bool(_IN_THE_FOLDER.fullmatch(name)) and not path.is_symlink()
            if (is_own := is_own or bool(_COPY.fullmatch(name))) and is_folder(path):
                yield from walk(path)
            yield path, is_own

    return walk(home.folder) if home.folder.is_dir() else iter(())


def is_folder(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()


def remove_if_empty(folder: Path) -> None:
    """Remove an empty folder if it is private. Any other was there before the agent."""
    with suppress(OSError):
        if is_private(folder):
            folder.rmdir()


def is_backup(home: Home, number: int, latest: int) -> bool:
    try:
        data = home.backup(number).read_bytes()
    except OSError:
        return False
    try:
        document = json.loads(data)
    except (ValueError, RecursionError):
        is_plausible = number <= latest or (number == latest + 1 and not data.strip(b"\0"))
        return bool(_CHECKPOINT_START.match(data)) or (
            is_plausible and is_private(home.backup(number))
        )
    try:  # a copy that the user made has another number inside
        return bool(
            (document["identity"]["id"], document["checkpoint"]["number"]) == (home.id, number)
        )
    except (LookupError, TypeError):
        return bool(_CHECKPOINT_START.match(data))


def _is_checkpoint(path: Path) -> bool:
    if _CHECKPOINT_START.match(start := start_of(path)):
        return True
    # An editor may have changed its encoding, or the order of its keys.
    with suppress(OSError, ValueError, RecursionError, AttributeError):
        if _CHECKPOINT_KEY.search(start.replace(b"\0", b"")):
            keys = set(json.loads(path.read_bytes()).keys())
            return {"format_version", "identity", "goals"} <= keys
    return False


def _has_our_file(folder: str, *names: str) -> bool:
    return any(_is_ours(f"{folder}/{name}") for name in names)


def _is_ours(path: PathLike) -> bool:
    """Whether a file with a name that Stayer uses has its mode or, as after a copy, its version."""
    return is_private(path) or bool(stated_version(start_of(path)))


def start_of(path: PathLike) -> bytes:
    with suppress(OSError):
        if Path(path).is_file():  # a pipe would block
            with Path(path).open("rb") as file:
                return file.read(4096)
    return b""


def is_private(path: PathLike) -> bool:
    """Whether only its owner may use it, as is true of all that Stayer makes for itself."""
    with suppress(OSError):
        return not os.stat(path).st_mode & 0o077  # noqa: PTH116 - a Path would double the cost
    return False
