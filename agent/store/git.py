"""Keep Stayer's files from git, so that it neither stages, cleans nor stashes them.

A folder that holds nothing else gets a .gitignore of `*`. Beside a user's files, Stayer's are
ignored by name: in a .gitignore of its own if it can have one, or else in the repository's
`info/exclude`. A user's .gitignore is never changed.
"""

import os
import re
import subprocess
from contextlib import suppress
from itertools import islice
from pathlib import Path

from agent.fs import Disk
from agent.store.layout import IGNORE_FILE, WORKERS, Home, is_id, owner_of
from agent.store.ownership import (
    entries,
    is_agent,
    is_own_ignore_file,
    is_stored,
    start_of,
    stored_names,
)

MOST_RECHECKED = 1000  # entries; a larger folder keeps its `*` without being looked through
_EVERYTHING = b"*\n"
_OF_A_USER = "memory.json history.jsonl index.sqlite* forgetting.json next.jsonl lock turns damaged"
_SHARED = (WORKERS, ".fork-*", ".*.json.????????.tmp", "*.undone/", "*.undone-[0-9]*/")


def keep_from_git(dir: Path, workspace: Path, id: str | None = None) -> None:
    """Have git ignore what Stayer keeps in `dir`, unless the user has emptied its .gitignore.

    `id` is that of an agent whose files may not be there yet.
    """
    file = dir / IGNORE_FILE
    exists, is_own, text = os.path.lexists(file), is_own_ignore_file(file), start_of(file)
    if exists and not is_own and (not text.strip() or b"*" in text.splitlines()):
        return
    is_project = workspace.is_relative_to(dir) or os.path.lexists(dir / ".git")
    if not is_own and (exists or is_project):
        if found := _exclude_file(dir):
            _append(found[0], _lines(dir, id, found[1]))
    elif is_own and text != _EVERYTHING:
        _append(file, _lines(dir, id))
    elif is_project or (_has_gained_other_files(dir) if exists else _holds_other_files(dir)):
        Disk().replace(file, [_joined([f"/{IGNORE_FILE}", *_lines(dir, id)])])
    elif not exists:
        Disk().replace(file, [_EVERYTHING])


def stop_ignoring(home: Home) -> None:
    """Free a deleted agent's names, which the user may want, and which may name its user."""
    file = home.dir / IGNORE_FILE
    is_own = is_own_ignore_file(file)
    if found := (file, "") if is_own else _exclude_file(home.dir):
        lines, own = _read_lines(found[0]), set(_lines_of(home.id, found[1]))
        if own.issubset(lines):
            Disk().rewrite(found[0], _joined([line for line in lines if line not in own]))
    if is_own and not _is_in_use(home.dir):
        text = file.read_bytes()
        file.unlink()
        if _is_in_use(home.dir):  # an agent has started meanwhile, and counts on the file
            Disk().replace(file, [text])


def _is_in_use(dir: Path) -> bool:
    with os.scandir(dir) as listing:
        return any(one.name != IGNORE_FILE and is_stored(str(dir), one.name) for one in listing)


def _holds_other_files(dir: Path) -> bool:
    return not all(_is_own(dir, path.name) for path in dir.iterdir())


def _has_gained_other_files(dir: Path) -> bool:
    """Every run asks this, so a folder with a checkpoint beside it passes for an agent's."""
    with os.scandir(dir) as listing:
        names = {entry.name for entry in islice(listing, MOST_RECHECKED + 1)}
    agents = {name for name in names if f"{name}.json" in names}
    others = (name for name in names if owner_of(name) not in agents)
    return len(names) <= MOST_RECHECKED and not all(_is_own(dir, name) for name in others)


def _is_own(dir: Path, name: str) -> bool:
    """Unlike `is_stored`, this also knows what is damaged, or is only now being made."""
    if is_stored(str(dir), name) or re.fullmatch(r"\..+\.[0-9a-f]{8}\.tmp", name):
        return True
    if name == "users":
        return not (dir / name).stat().st_mode & 0o077
    if not (owner := owner_of(name)):
        return False
    home = Home(dir, owner)
    is_new = name == owner and home.folder.is_dir() and all(own for _, own in entries(home))
    return is_new or is_agent(home, [])


def _exclude_file(dir: Path) -> tuple[Path, str] | None:
    """Find the repository's own list of ignored paths, and the pattern that leads to `dir`."""
    if any(os.path.lexists(folder / ".git") for folder in (dir, *dir.parents)):
        with suppress(OSError, subprocess.SubprocessError):  # no git, or it refuses the repository
            command = ["git", "rev-parse", "--git-path", "info/exclude", "--show-prefix"]
            said = subprocess.check_output(command, cwd=dir, stderr=subprocess.DEVNULL, timeout=30)
            file, _, prefix = os.fsdecode(said).removesuffix("\n").partition("\n")
            return dir / file, re.sub(r"[*?\[\\]", r"\\\g<0>", prefix).replace("\n", "?")
    return None


def _append(file: Path, lines: list[str]) -> None:
    """Append the missing lines, so that agents that start together lose none of each other's."""
    present = set(_read_lines(file))
    if missing := [line for line in lines if line not in present]:
        file.parent.mkdir(exist_ok=True)
        with file.open("ab") as out:
            is_open_ended = out.tell() and not file.read_bytes().endswith(b"\n")
            out.write(_joined(["", *missing] if is_open_ended else missing))


def _lines(dir: Path, id: str | None, prefix: str = "") -> list[str]:
    stored = stored_names(dir)
    shared = [*_SHARED, *(f"users/*/{name}" for name in _OF_A_USER.split() if "users" in stored)]
    ids = sorted(filter(None, {id, *filter(is_id, stored)}))
    of_agents = (line for one in ids for line in _lines_of(one, prefix))
    return [*(f"/{prefix}{name}" for name in shared), *of_agents]


def _lines_of(id: str, prefix: str) -> list[str]:
    return [f"/{prefix}{id}{end}" for end in ("/", ".json", "_[0-9][0-9][0-9][0-9]*.json")]


def _read_lines(file: Path) -> list[str]:
    return os.fsdecode(file.read_bytes()).removesuffix("\n").split("\n") if file.exists() else []


def _joined(lines: list[str]) -> bytes:
    return os.fsencode("".join(f"{line}\n" for line in lines))
