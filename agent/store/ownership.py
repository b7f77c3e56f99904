"""Tell an agent's files from the user's, keep them from git, and delete them.

`--dir` may hold the user's files too, so a name is no proof that a file is Stayer's.
"""

import json
import os
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from agent.common.errors import UsageError
from agent.common.fs import Disk, PathLike, checkout_of, start_of
from agent.common.git import GitError, git
from agent.common.text import GENERATED_ID
from agent.state.base import stated_version
from agent.state.model import PACK
from agent.store.inbox import clear_changes
from agent.store.journal import UNTRACKED_COPY, Segment, segment_numbers
from agent.store.layout import IGNORE_FILE, WORKERS, AgentPaths, owner_of
from agent.store.lease import Lease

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
MOST_RECHECKED = 1000  # entries, so that a start stays cheap; to list them all would slow git
_HEADING = "# Stayer's files"  # starts a project's .gitignore that was made before its repository
_OF_A_USER = "memory.json history.jsonl index.sqlite* forgetting.json next.jsonl lock turns damaged"
_SHARED = (WORKERS, ".fork-*", ".*.json.????????.tmp", "*.undone/", "*.undone-[0-9]*/")


@dataclass(frozen=True)
class IgnoreFile:
    path: Path
    prefix: str = ""  # the pattern that leads from the root of its rules to the agents' folder

    def add(self, dir: Path, id: str | None) -> None:
        """Add an agent's lines. Only the first to do so looks for the folder's other agents."""
        lines, ids = self.missing([f"/{self.prefix}{name}" for name in _SHARED]), {id}
        if lines:
            ids |= {owner for name in stored_names(dir) if (owner := owner_of(name))}
            if (dir / "users").is_dir() and stored_names(dir / "users"):
                ids.add(None)
        self.append(lines + sorted(line for one in ids for line in self._lines_of(one)))

    def append(self, lines: list[str]) -> None:
        """Append the missing lines, so that agents which start together lose no other's."""
        if missing := self.missing(lines):
            self.path.parent.mkdir(exist_ok=True)
            with self.path.open("ab") as out:
                is_open_ended = out.tell() and not self.path.read_bytes().endswith(b"\n")
                out.write(_joined(["", *missing] if is_open_ended else missing))

    def missing(self, lines: list[str]) -> list[str]:
        text = b"\n" + (self.path.read_bytes() if self.path.exists() else b"")
        return [line for line in lines if _joined(["", line]) not in text]

    def remove(self, id: str) -> None:
        if not self.missing(own := self._lines_of(id)):
            lines = os.fsdecode(self.path.read_bytes()).removesuffix("\n").split("\n")
            Disk().rewrite(self.path, _joined([line for line in lines if line not in own]))

    def _lines_of(self, id: str | None) -> list[str]:
        if id is None:
            return [f"/{self.prefix}users/*/{name}" for name in _OF_A_USER.split()]
        return [f"/{self.prefix}{id}{end}" for end in ("/", ".json", "_[0-9][0-9][0-9][0-9]*.json")]


def is_stored(dir: str, name: str) -> bool:
    """Return whether an entry of any folder belongs to an agent, a mirror or users' memory.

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
    if os.access(manifests := f"{dir}/{id}/manifests", os.F_OK):
        return _has_our_file(manifests, *(one.name for one in Path(manifests).glob("0*.json")))
    if name == id and not any(os.access(f"{dir}/{id}{end}", os.F_OK) for end in _MARKS):
        return False
    number = name.removesuffix(".json")[len(id) + 1 :]
    return is_agent(AgentPaths(Path(dir), id), [int(number)] if number else [])


def stored_names(dir: Path) -> set[str]:
    """List the folder's entries that are agents' files, or their users'."""
    return {name for name in os.listdir(dir) if is_stored(str(dir), name)}  # noqa: PTH208


def is_agent(paths: AgentPaths, numbers: list[int] | None = None) -> bool:
    """Return whether an agent, however damaged, has this id. `numbers` may give its backups."""
    if numbers is None:  # a large folder is listed only if the other signs are missing
        return is_agent(paths, []) or is_agent(paths, paths.backups())
    if _has_our_file(f"{paths.dir}/{paths.id}/journal", "head.json", UNTRACKED_COPY):
        return True
    if GENERATED_ID.fullmatch(paths.id) and (numbers or paths.checkpoint.exists()):
        return True
    if _is_checkpoint(paths.checkpoint) or any(is_backup(paths, number, 0) for number in numbers):
        return True
    try:
        return any(Segment.read(paths.journal, n).after for n in segment_numbers(paths.journal))
    except UsageError:  # a newer format
        return True
    except OSError:
        return False


def check_unused(paths: AgentPaths) -> None:
    """Refuse a new agent whose id would take the name of a file that is not Stayer's."""
    checkpoints = [paths.checkpoint, *map(paths.backup, paths.backups())]
    taken = [path for path in checkpoints if os.path.lexists(path)]
    taken += (path for path, is_own in _entries(paths) if not (is_own and is_private(paths.folder)))
    taken += [paths.folder] if paths.folder.is_file() else []
    # A start that was killed leaves no report, no record, and no log of another kind.
    taken += (*paths.folder.glob("report.*"), *filter(start_of, paths.journal.glob("*.jsonl")))
    taken += (
        log for log in paths.folder.glob("log*.jsonl") if b"format_version" not in start_of(log)
    )
    if taken:
        raise UsageError(
            f"{taken[0]} is not Stayer's, and the id {paths.id!r} would take its name. "
            "Choose another --id or --dir."
        )


def own_backups(paths: AgentPaths, latest: int) -> list[int]:
    """List the backups, damaged or not, newest first. `latest` is the newest sound number."""
    return [number for number in paths.backups() if is_backup(paths, number, latest)]


def is_backup(paths: AgentPaths, number: int, latest: int) -> bool:
    """Return whether the file with a backup's name is one, even if it is damaged."""
    try:
        data = (path := paths.backup(number)).read_bytes()
    except OSError:
        return False
    try:
        document = json.loads(data)
    except (ValueError, RecursionError):
        is_plausible = number <= latest or (number == latest + 1 and not data.strip(b"\0"))
        return bool(_CHECKPOINT_START.match(data)) or (is_plausible and is_private(path))
    try:  # a copy that the user made has another number inside
        stated = document["identity"]["id"], document["checkpoint"]["number"]
        return stated == (paths.id, number)
    except (LookupError, TypeError):
        return bool(_CHECKPOINT_START.match(data))


def is_folder(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()


def remove_if_empty(folder: Path) -> None:
    """Remove an empty folder if it is private. Any other was there before the agent."""
    with suppress(OSError):
        if is_private(folder):
            folder.rmdir()


def is_private(path: PathLike) -> bool:
    """Return whether only its owner may use a path, as is true of all Stayer's own files."""
    with suppress(OSError):
        return not os.stat(path).st_mode & 0o077  # noqa: PTH116 - a Path would double the cost
    return False


def keep_from_git(
    dir: Path, workspace: Path, id: str | None, warn: Callable[[str], object]
) -> None:
    """Have git ignore an agent's files in `dir` or, given no id, users' memory.

    A folder that holds nothing else gets a .gitignore of `*`. Beside a user's files, Stayer's are
    ignored by name: in a .gitignore of its own if it can have one, or else in the repository's
    `info/exclude`. A user's .gitignore is never changed.
    """
    try:
        _ignore(dir, workspace, id)
    except (OSError, GitError) as error:
        warn(f"Warning: git may stage or clean Stayer's files in {dir}: {error}")


def stop_ignoring(paths: AgentPaths) -> None:
    """Stop ignoring a deleted agent's names: the user may want them, or be named in them."""
    rules = IgnoreFile(file := paths.dir / IGNORE_FILE)
    is_own = is_stored(str(paths.dir), IGNORE_FILE)
    if is_own or not rules.missing([_HEADING]):
        rules.remove(paths.id)
    with suppress(GitError):
        if not is_own and (exclude := _exclude_file(paths.dir)):
            exclude.remove(paths.id)
    if is_own and not _is_in_use(paths.dir):
        text = file.read_bytes()
        file.unlink()
        if _is_in_use(paths.dir):  # an agent has started meanwhile, and counts on the file
            Disk().replace(file, [text])


def size_of(paths: AgentPaths, latest: int) -> int:
    return sum(file.lstat().st_size for file in _files_of(paths, latest) if file.is_file())


def left_alone(paths: AgentPaths, latest: int) -> list[Path]:
    """List the files among the agent's, or named like them, that Stayer did not make."""
    own = set(_files_of(paths, latest))
    beside = (paths.checkpoint, *map(paths.backup, paths.backups()))
    inside = (path for path, is_own in _entries(paths) if not is_own)
    return [*(path for path in beside if path not in own), *inside]


def delete_files(
    paths: AgentPaths, latest: int, disk: Disk, lease_seconds: float, check: Callable[[], object]
) -> None:
    """Delete the agent. `check` runs under its lease, and raises if the agent must stay."""
    disk.make_folder(paths.folder)
    try:
        with Lease(paths, lease_seconds).held():
            check()
            for path in _files_of(paths, latest):
                if is_folder(path):
                    with suppress(OSError):  # it holds a file of the user's
                        path.rmdir()
                else:
                    disk.remove(path)
    finally:
        remove_if_empty(paths.folder)
    disk.sync_folder(paths.dir)
    with suppress(OSError):
        stop_ignoring(paths)
    clear_changes(paths.dir)  # an id can name its user


def _files_of(paths: AgentPaths, latest: int) -> list[Path]:
    """List the agent's files in an order for deleting: what a crash leaves is still the agent."""
    backups = map(paths.backup, reversed(own_backups(paths, latest)))
    inside = (path for path, is_own in _entries(paths) if is_own and path != paths.folder / "lease")
    checkpoint = [] if _is_foreign_json(paths.checkpoint) else [paths.checkpoint]
    return [*paths.drafts(), *backups, *inside, *checkpoint]


def _entries(paths: AgentPaths, within: Path | None = None) -> Iterator[tuple[Path, bool]]:
    """Yield each path in the agent's folder, deepest first, and whether Stayer made it."""
    folder = within or paths.folder
    for path in sorted(folder.iterdir()) if folder.is_dir() else ():
        name = path.relative_to(paths.folder).as_posix()
        is_own = _COPY.fullmatch(name) or (_IN_THE_FOLDER.fullmatch(name) and not path.is_symlink())
        if is_own and is_folder(path):
            yield from _entries(paths, path)
        yield path, bool(is_own)


def _is_foreign_json(path: Path) -> bool:
    """Return whether a checkpoint's place holds another program's JSON, and no damaged file."""
    try:
        json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError):
        return path.is_dir()
    return not _is_checkpoint(path)


def _is_checkpoint(path: Path) -> bool:
    if _CHECKPOINT_START.match(start := start_of(path)):
        return True
    # An editor may have changed its encoding, or the order of its keys.
    with suppress(OSError, ValueError, RecursionError, AttributeError):
        if _CHECKPOINT_KEY.search(start.replace(b"\0", b"")):
            keys = set(json.loads(path.read_bytes()).keys())
            return {"format_version", "identity", "goals"} <= keys
    return False


def _has_our_file(folder: PathLike, *names: str) -> bool:
    """Return whether one of these files has Stayer's mode or, if copied, states its version."""
    paths = (f"{folder}/{name}" for name in names)
    return any(is_private(path) or stated_version(start_of(path)) for path in paths)


def _ignore(dir: Path, workspace: Path, id: str | None) -> None:
    rules = IgnoreFile(file := dir / IGNORE_FILE)
    exists, is_own = os.path.lexists(file), is_stored(str(dir), IGNORE_FILE)
    lines = start_of(file).splitlines()
    if not dir.is_dir() or (file.is_file() and not is_own and (not any(lines) or b"*" in lines)):
        return  # the user has chosen to commit everything here, or nothing
    is_project = workspace.is_relative_to(dir) or os.path.lexists(dir / ".git")
    if is_own or not (exists or is_project):
        if lines in ([], [b"*"]):
            if not is_project and _holds_only_ours(dir):
                if not exists:
                    Disk().replace(file, [b"*\n"])
                return
            Disk().replace(file, [_joined([f"/{IGNORE_FILE}"])])
    elif exclude := _exclude_file(dir):
        rules = exclude
    elif exists and rules.missing([_HEADING]):
        raise OSError("its .gitignore is yours, and there is no repository yet to note them in.")
    else:
        rules.append([_HEADING])
    rules.add(dir, id)


def _is_in_use(dir: Path) -> bool:
    with os.scandir(dir) as listing:
        return any(one.name != IGNORE_FILE and is_stored(str(dir), one.name) for one in listing)


def _holds_only_ours(dir: Path) -> bool:
    with os.scandir(dir) as listing:
        names = sorted(entry.name for entry in islice(listing, MOST_RECHECKED))
    one_of_each = {owner_of(name) or name: name for name in reversed(names)}.values()
    others = (AgentPaths(dir, name) for name in one_of_each if not is_stored(str(dir), name))
    # Another process may be starting an agent, whose folder then holds nothing of the user's.
    return all(one.folder.is_dir() and all(own for _, own in _entries(one)) for one in others)


def _exclude_file(dir: Path) -> IgnoreFile | None:
    """Find the repository's own list of ignored paths, if `dir` is in a repository."""
    if not checkout_of(dir):
        return None
    said = git(dir, "rev-parse", "--git-path", "info/exclude", "--show-prefix")
    file, _, prefix = said.partition("\n")
    return IgnoreFile(dir / file, re.sub(r"[*?\[\\]", r"\\\g<0>", prefix).replace("\n", "?"))


def _joined(lines: list[str]) -> bytes:
    return os.fsencode("".join(f"{line}\n" for line in lines))
