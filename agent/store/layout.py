"""Say where an agent's files are, what an id may be, and which names get special treatment."""

import os
import re
import time
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from itertools import chain, count
from pathlib import Path

from agent.common.errors import UsageError, cannot_read
from agent.common.fs import Disk
from agent.common.text import GENERATED_ID

WORKERS = ".workers"  # the folder, beside the agents, of what workers share
IGNORE_FILE = ".gitignore"
_CHOSEN_ID = re.compile(r"[a-z0-9][a-z0-9_-]{0,63}")
_BACKUP = re.compile(r"(.*)_(\d{4,})")
CACHES = ("__pycache__", ".pytest_cache")  # running a test writes these in the workspace
# In the home folder. The sandbox hides them, and the file history leaves them out.
CREDENTIALS = """
    .ssh .gnupg .aws .azure .kube .docker .globus .netrc .git-credentials .pgpass .my.cnf .pypirc
    .npmrc .s3cfg .boto .vault-token .password-store .mozilla .config/gcloud .config/gh
    .config/git/credentials .config/rclone .config/google-chrome .config/chromium
    .local/share/keyrings .cache/huggingface/token .cache/huggingface/stored_tokens
    .huggingface .kaggle .cargo/credentials.toml .terraform.d/credentials.tfrc.json
""".split()


@dataclass(frozen=True)
class AgentPaths:
    dir: Path
    id: str

    @cached_property
    def folder(self) -> Path:
        return self.dir / self.id

    @cached_property
    def checkpoint(self) -> Path:
        return self.dir / f"{self.id}.json"

    @cached_property
    def journal(self) -> Path:
        return self.folder / "journal"

    @cached_property
    def file_history(self) -> Path:
        return self.folder / "history"

    @cached_property
    def restoring(self) -> Path:
        """Name the file that exists until the workspace has been restored from a mirror."""
        return self.file_history / "restoring"

    @cached_property
    def undone(self) -> Path:
        """Name the folder with copies of what each undo has overwritten or removed."""
        return self.folder / "undone"

    @cached_property
    def unrecorded(self) -> Path:
        """Name the file that says from when work may be missing in a copy made from a mirror."""
        return self.journal / "unrecorded.txt"

    @cached_property
    def importing(self) -> Path:
        """Name the file that exists while a worker imports the agent's tools files."""
        return self.folder / "importing"

    def damaged(self, name: str) -> Path:
        """Return a new path under which to keep a file that is set aside."""
        return self.folder / "damaged" / f"{time.time_ns()}-{name}"

    def backup(self, number: int) -> Path:
        return self.dir / f"{self.id}_{number:04d}.json"

    def drafts(self) -> list[Path]:
        """List the checkpoints that were being written when a process died."""
        draft = re.compile(rf"\.{re.escape(self.id)}(_\d{{4,}})?\.json\..*\.tmp")
        return [self.dir / name for name in _entries(self.dir) if draft.fullmatch(name)]

    def backups(self) -> list[int]:
        """List the numbers of all files that are named like a backup. Some may be the user's."""
        return scan(self.dir, self.id).get(self.id, [])


def is_id(name: str) -> bool:
    if GENERATED_ID.fullmatch(name):
        return True
    return bool(_CHOSEN_ID.fullmatch(name)) and name != "users" and not _BACKUP.fullmatch(name)


def check_id(name: str) -> None:
    if not (isinstance(name, str) and is_id(name)):
        raise UsageError(
            f"{name!r} cannot be an id. Use up to 64 of a-z, 0-9, _ and -, starting with a letter "
            "or digit. It cannot be 'users', or end in _ and four or more digits as a backup does."
        )


def owner_of(entry: str) -> str | None:
    """Return the id that a file or folder of this name would belong to."""
    name = entry.removesuffix(".json")
    if is_id(name):
        return name
    backup = _BACKUP.fullmatch(name)
    return backup[1] if name != entry and backup and is_id(backup[1]) else None


def scan(dir: Path, prefix: str = "") -> dict[str, list[int]]:
    """List every name in the folder that could be an agent's, with its backups, newest first."""
    found: dict[str, list[int]] = {}
    for entry in _entries(dir):
        if entry.startswith(prefix) and (name := owner_of(entry)):
            numbers = found.setdefault(name, [])
            if number := entry.removesuffix(".json")[len(name) + 1 :]:
                numbers.append(int(number))
    return {name: sorted(numbers, reverse=True) for name, numbers in found.items()}


def claim_new_id(
    disk: Disk, dir: Path, now: datetime, is_free: Callable[[str], bool] = bool
) -> AgentPaths:
    """Make the folder of a new agent, under an id that no other process can get too."""
    stem = f"agent_{now.astimezone():%Y%m%d_%H%M%S}"
    taken, ids = scan(dir, stem), chain([stem], (f"{stem}-{number}" for number in count(2)))
    while True:
        paths = AgentPaths(dir, next(id for id in ids if id not in taken and is_free(id)))
        try:
            disk.make_folder(paths.folder, exclusive=True)
            return paths
        except FileExistsError as error:
            if error.filename != str(paths.folder):
                raise


def _entries(dir: Path) -> list[str]:
    try:
        return os.listdir(dir)  # noqa: PTH208 - a Path for each of thousands is slow
    except FileNotFoundError:
        return []
    except OSError as error:
        raise cannot_read(error) from None
