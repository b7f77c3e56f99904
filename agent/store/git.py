"""Keep Stayer's files from git, so that it neither stages, cleans nor stashes them.

A folder that holds nothing else gets a .gitignore of `*`. Beside a user's files, Stayer's are
ignored by name: in a .gitignore of its own if it can have one, or else in the repository's
`info/exclude`. A user's .gitignore is never changed.
"""

import os
import re
import subprocess
from collections.abc import Callable
from contextlib import suppress
from itertools import islice
from pathlib import Path

from agent.fs import Disk
from agent.store.layout import IGNORE_FILE, WORKERS, Home, owner_of
from agent.store.ownership import entries, is_stored, start_of, stored_names

MOST_RECHECKED = 1000  # entries, so that a start stays cheap; to list them all would slow git
_HEADING = "# Stayer's files"  # starts a project's .gitignore that was made before its repository
_OF_A_USER = "memory.json history.jsonl index.sqlite* forgetting.json next.jsonl lock turns damaged"
_SHARED = (WORKERS, ".fork-*", ".*.json.????????.tmp", "*.undone/", "*.undone-[0-9]*/")


def keep_from_git(
    dir: Path, workspace: Path, id: str | None, warn: Callable[[str], object]
) -> None:
    """Have git ignore an agent's files in `dir` or, given no id, users' memory."""
    try:
        _ignore(dir, workspace, id)
    except (OSError, subprocess.SubprocessError) as error:
        warn(f"Warning: git may stage or clean Stayer's files in {dir}: {error}")


def _ignore(dir: Path, workspace: Path, id: str | None) -> None:
    file = dir / IGNORE_FILE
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
        _add(file, dir, id)
    elif found := _exclude_file(dir):
        _add(found[0], dir, id, found[1])
    elif not exists or not _missing(file, [_HEADING]):
        _append(file, [_HEADING])
        _add(file, dir, id)
    else:
        raise OSError("its .gitignore is yours, and there is no repository yet to note them in.")


def stop_ignoring(home: Home) -> None:
    """Free a deleted agent's names, which the user may want, and which may name its user."""
    file = home.dir / IGNORE_FILE
    is_own = is_stored(str(home.dir), IGNORE_FILE)
    if is_own or not _missing(file, [_HEADING]):
        _remove(file, home.id)
    with suppress(subprocess.SubprocessError):
        if not is_own and (found := _exclude_file(home.dir)):
            _remove(found[0], home.id, found[1])
    if is_own and not _is_in_use(home.dir):
        text = file.read_bytes()
        file.unlink()
        if _is_in_use(home.dir):  # an agent has started meanwhile, and counts on the file
            Disk().replace(file, [text])


def _is_in_use(dir: Path) -> bool:
    with os.scandir(dir) as listing:
        return any(one.name != IGNORE_FILE and is_stored(str(dir), one.name) for one in listing)


def _holds_only_ours(dir: Path) -> bool:
    with os.scandir(dir) as listing:
        names = sorted(entry.name for entry in islice(listing, MOST_RECHECKED))
    one_of_each = {owner_of(name) or name: name for name in reversed(names)}.values()
    others = (Home(dir, name) for name in one_of_each if not is_stored(str(dir), name))
    # Another process may be starting an agent, whose folder then holds nothing of the user's.
    are_new = (one.folder.is_dir() and all(own for _, own in entries(one)) for one in others)
    return all(are_new)


def _exclude_file(dir: Path) -> tuple[Path, str] | None:
    """Find the repository's own list of ignored paths, and the pattern that leads to `dir`."""
    if not any(os.path.lexists(folder / ".git") for folder in (dir, *dir.parents)):
        return None
    command = ["git", "rev-parse", "--git-path", "info/exclude", "--show-prefix"]
    said = subprocess.check_output(command, cwd=dir, stderr=subprocess.DEVNULL, timeout=30)
    file, _, prefix = os.fsdecode(said).removesuffix("\n").partition("\n")
    return dir / file, re.sub(r"[*?\[\\]", r"\\\g<0>", prefix).replace("\n", "?")


def _add(file: Path, dir: Path, id: str | None, prefix: str = "") -> None:
    """Add an agent's lines. Only the first to do so looks for the folder's other agents."""
    lines, ids = _missing(file, [f"/{prefix}{name}" for name in _SHARED]), {id}
    if lines:
        ids |= {owner for name in stored_names(dir) if (owner := owner_of(name))}
        if (dir / "users").is_dir() and stored_names(dir / "users"):
            ids.add(None)
    _append(file, lines + sorted(line for one in ids for line in _lines_of(one, prefix)))


def _append(file: Path, lines: list[str]) -> None:
    """Append the missing lines, so that agents that start together lose none of each other's."""
    if missing := _missing(file, lines):
        file.parent.mkdir(exist_ok=True)
        with file.open("ab") as out:
            is_open_ended = out.tell() and not file.read_bytes().endswith(b"\n")
            out.write(_joined(["", *missing] if is_open_ended else missing))


def _missing(file: Path, lines: list[str]) -> list[str]:
    text = b"\n" + (file.read_bytes() if file.exists() else b"")
    return [line for line in lines if _joined(["", line]) not in text]


def _remove(file: Path, id: str, prefix: str = "") -> None:
    if not _missing(file, own := _lines_of(id, prefix)):
        lines = os.fsdecode(file.read_bytes()).removesuffix("\n").split("\n")
        Disk().rewrite(file, _joined([line for line in lines if line not in own]))


def _lines_of(id: str | None, prefix: str) -> list[str]:
    if id is None:
        return [f"/{prefix}users/*/{name}" for name in _OF_A_USER.split()]
    return [f"/{prefix}{id}{end}" for end in ("/", ".json", "_[0-9][0-9][0-9][0-9]*.json")]


def _joined(lines: list[str]) -> bytes:
    return os.fsencode("".join(f"{line}\n" for line in lines))
