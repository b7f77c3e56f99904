"""Each user has a folder of their own, whatever their name."""

import getpass
import hashlib
import os
import re
import unicodedata
from pathlib import Path
from urllib.parse import quote, unquote

from agent.errors import UsageError

LONGEST_FOLDER = 120  # bytes
TURNS_FOLDER, USUAL_CONVERSATION = "turns", "chat"


def user_name(given: object) -> str:
    if not isinstance(given, str | None):
        raise UsageError(f"user must be text, and {given!r} is not.")
    name = unicodedata.normalize("NFC", _login_name() if given is None else given).strip()
    if not name or any(unicodedata.category(character) in ("Cc", "Cs") for character in name):
        raise UsageError(f"{name!r} cannot be a user's name: it is empty, or is not plain text.")
    return name


def user_folder(dir: Path, user: str) -> Path:
    name = re.sub(r"^\.|[^\w.-]", lambda found: _escaped(found[0]), user)
    if len(name.encode()) > LONGEST_FOLDER:
        name = f"{name[:20]}~{hashlib.sha256(user.encode()).hexdigest()[:32]}"
    users = dir / "users"
    others = [path.name for path in users.iterdir()] if users.is_dir() else []
    for other in () if name in others else others:
        if other.casefold() == name.casefold():  # on macOS the two would be one folder
            raise UsageError(
                f"The name {user!r} differs only by letter case from that of the user "
                f"{unquote(other)!r}. Use that name, or choose another."
            )
    if _is_foreign(users / name):
        raise UsageError(f"{users / name} holds files that are not Stayer's. Choose another --dir.")
    return users / name


def turn_folder(of_the_user: Path, conversation: str) -> Path:
    """Return the folder in which a turn with tools is kept until it ends."""
    return of_the_user / TURNS_FOLDER / conversation


def _is_foreign(folder: Path) -> bool:
    """Say whether a folder is another program's. Stayer's own is private, or has its keys."""
    if not folder.is_dir() or not folder.stat().st_mode & 0o077:
        return False
    start = b""
    for path in filter(Path.is_file, (folder / "history.jsonl", folder / "memory.json")):
        with path.open("rb") as file:
            start += file.read(1000)
    keys = set(re.findall(rb'"(\w+)"\s*:', start))
    return bool(keys) and keys.isdisjoint((b"format_version", b"facts", b"summary", b"recent"))


def _escaped(character: str) -> str:
    return {".": "%2E", "~": "%7E"}.get(character) or quote(character, safe="")


def _login_name() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # a container may run under an id that has no name
        return f"uid-{os.getuid()}"
