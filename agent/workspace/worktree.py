"""Make an agent's git worktree, commit to its branch, and remove it. Each can be killed and redone.

Git is told where the worktree's records are, so the `.git` file in it counts for nothing. It is
given plumbing commands only, which neither enter a nested repository nor sign.
"""

import fcntl
import hashlib
import json
import os
import shutil
import time
from collections.abc import Container, Iterator
from contextlib import contextmanager, suppress
from functools import cache, cached_property, partial
from pathlib import Path

import platformdirs

from agent.common.errors import UsageError
from agent.common.fs import Disk, start_of
from agent.common.git import GitError, ask_git, filters_in, filters_off, git
from agent.common.redaction import Redactor
from agent.common.settings import is_env_file
from agent.common.text import printable, some_of
from agent.state.model import AgentState
from agent.state.options import Branch
from agent.store.layout import AgentPaths
from agent.store.ownership import IgnoreFile
from agent.workspace.borrowing import borrow, ignored
from agent.workspace.diff import CACHE
from agent.workspace.hiding import Hiding
from agent.workspace.history import ROOT, ancestors
from agent.workspace.walk import escaped, is_environment

SECONDS = 3600  # for one call of git
SCANNED_BYTES = 1_000_000  # of a new file, for a secret
_SETTINGS = ("-c", "core.fsync=added", "-c", "core.fsyncMethod=batch")
_FALLBACK_AUTHOR = {"user.name": "Stayer", "user.email": "stayer@localhost"}
_LINKS = "# Ignored folders, which are links in Stayer's worktrees"


def place_for(paths: AgentPaths) -> Path:
    """Return where an agent's worktree goes: outside the checkout, and where nothing is hidden."""
    digest = hashlib.sha256(bytes(paths.folder)).hexdigest()[:8]
    return platformdirs.user_data_path("stayer").resolve() / "worktrees" / f"{paths.id}-{digest}"


def commit_work(
    state: AgentState, message: str, step: str, redactor: Redactor, *, is_idle: bool = True
) -> list[str]:
    """Commit an agent's worktree, once for each `step` of its life, and return any warnings.

    Only if it `is_idle`, with no command running, is a lock of git's taken to be stale.
    """
    assert state.options.branch
    worktree, key = Worktree(state.options.branch), f"{state.identity.nonce} {step}"
    return worktree.commit(message, key, redactor, Hiding(state.options), is_idle=is_idle)


class Worktree:
    def __init__(self, branch: Branch) -> None:
        self.branch, self._ref = branch, f"refs/heads/{branch.name}"
        self._top, self._checkout = Path(branch.worktree), Path(branch.checkout)
        self._records = Path(branch.repository, "worktrees", self._top.name)
        self._manifest = self._records / "stayer-borrowed.json"  # it is written last
        self._held: list[int] = []

    def reserve(self, commit: str) -> bool:
        """Make the branch at a commit. Return False if it exists, unless a killed start left it."""
        with self._locked():
            if tip := ask_git(self._checkout, "rev-parse", "--verify", self._ref):
                return tip == commit and self._top.exists()
            self._top.mkdir(exist_ok=True)
            self._remove_stale_locks()
            create = ("update-ref", self._ref, commit, "")
            try:
                git(self._checkout, *_SETTINGS, *create, held=self._held)
            except GitError:
                with suppress(OSError):
                    self._top.rmdir()
                raise
        return True

    def make(self) -> bool:
        """Check out the branch unless that has been done, and return whether it had to."""
        if self._manifest.exists() and self._top.is_dir():
            self.branch.root.mkdir(parents=True, exist_ok=True)  # a command may have removed it
            return False
        with self._locked():
            if self._records.exists():  # it is half made, or was deleted by hand
                self._remove()
            elif self._top.is_dir() and any(self._top.iterdir()):
                raise UsageError(
                    f"Git has no record of the worktree {self._top}, as after `git worktree "
                    f"prune`. Move that folder aside, and --resume checks out {self.branch.name}."
                )
            add = ("worktree", "add", "--no-checkout", str(self._top), self.branch.name)
            git(self._checkout, *add, held=self._held)
            self._git("read-tree", "-u", "--reset", self._ref)
            names = (*ignored(self._checkout), *self.branch.untracked)
            times = borrow(self._checkout, self._top, names)
            self._ignore_links(times)
            Disk().replace(self._manifest, [json.dumps(times).encode()])
        return True

    def commit(
        self, message: str, key: str, redactor: Redactor, hiding: Hiding, *, is_idle: bool
    ) -> list[str]:
        """Commit all that has changed, and return warnings of what is left out, or of a failure.

        There is no commit if nothing has changed, or if the last one has this `key` already.
        """
        trailer, parent = f"Stayer-Step: {key}", ("-p", self._ref)
        text = f"{printable(redactor.text(message)).strip()}\n\n{trailer}\n"
        try:
            with self._locked():
                if is_idle:
                    self._remove_stale_locks()
                if self._git("branch", "--show-current") != self.branch.name:
                    raise GitError(f"{self._top} has been switched to another branch or commit.")
                left_out = self._stage(redactor, hiding)
                tree, last = self._git("write-tree"), self._git("cat-file", "commit", self._ref)
                if not (last.startswith(f"tree {tree}") or last.endswith(trailer)):
                    made = self._git("commit-tree", "--no-gpg-sign", *parent, tree, given=text)
                    self._git("update-ref", "-m", "stayer: commit", self._ref, made, f"{made}^")
        except (GitError, OSError) as error:
            return [f"A commit to {self.branch.name} failed; the work is in {self._top}. {error}"]
        why = "Not committed, since each holds a secret, is hidden or is a repository"
        return [f"{why}: {some_of(map(printable, left_out), 10, 200)}."] if left_out else []

    def uncommitted(self) -> Iterator[Path]:
        """Yield the files that only the worktree has, ignored ones too, but for caches."""
        saved = set[str]()
        with suppress(GitError):  # if the repository is gone, that is all of them
            staged = self._list("diff-index", "--cached", "--name-only", self._ref)
            saved = set(self._list("ls-files")).difference(staged, self._list("ls-files", "-m"))
        for folder, folders, files in os.walk(self._top):
            links = [one for one in folders if Path(folder, one).is_symlink()]
            kept = (one for one in folders if not CACHE.search(f"{one}/"))
            folders[:] = [one for one in kept if not is_environment(f"{folder}/{one}")]
            for path in (os.path.join(folder, one) for one in (*files, *links)):
                name = path.removeprefix(f"{self._top}/")
                if not (name in saved or name == ".git" or self._is_borrowed(name)):
                    yield Path(path)

    def remove(self, *, with_branch: bool = False) -> None:
        with self._locked():
            self._remove()
            if with_branch:
                ask_git(self._checkout, "update-ref", "-d", self._ref, self.branch.base)

    @cached_property
    def borrowed(self) -> dict[str, int]:
        """Return the paths that came from the checkout, each with the time that it had then."""
        return json.loads(self._manifest.read_bytes()) if self._manifest.exists() else {}

    @property
    def linked_folders(self) -> list[str]:
        """List the folders that are links to the checkout, from the workspace, shallowest first."""
        folders = (path for name in self.borrowed if (path := self._top / name).is_dir())
        names = (os.path.relpath(one, self.branch.root) for one in folders if one.is_symlink())
        return sorted(names, key=lambda name: name.count("/"))

    @cached_property
    def filters(self) -> set[str]:
        """Name the filters that are not run, since any but LFS may be a script in the worktree."""
        is_lfs = "filter.lfs.process\ngit-lfs filter-process" in self._config
        return filters_in(self._config) - ({"lfs"} if is_lfs else set())

    def _ignore_links(self, borrowed: Container[str]) -> None:
        """Have git ignore the links to ignored folders, which a pattern such as `data/` misses.

        Merging a commit with such a link would replace the person's folder with it.
        """
        untracked = self._list("ls-files", "-o", "--exclude-standard")
        links = [one for one in untracked if one in borrowed]
        given = os.fsencode("\0".join((*links, "")))
        names = ask_git(self._checkout, "check-ignore", "-z", "--stdin", given=given).split("\0")
        if lines := [f"/{escaped(name)}" for name in names if name]:
            IgnoreFile(Path(self.branch.repository, "info", "exclude")).append([_LINKS, *lines])

    def _stage(self, redactor: Redactor, hiding: Hiding) -> list[str]:
        """Bring the index up to date, and return the new files that must stay out of it."""
        changed = partial(self._list, "diff-files", "--name-only", "--ignore-submodules=all")
        links = filter(self._is_a_borrowed_link, self.borrowed)  # a command may have added one
        self._update_index([*changed("--diff-filter=D"), *links], "--force-remove")
        names, left_out, is_installed = changed(), list[str](), cache(is_environment)
        for name in self._list("ls-files", "-o", "--exclude-standard"):
            path = self._top / name
            folders = (f"{self._top}/{one}" for one in ancestors(name) if one != ROOT)
            if CACHE.search(name) or any(map(is_installed, folders)) or self._is_borrowed(name):
                continue
            content = b"" if path.is_symlink() else start_of(path, SCANNED_BYTES)
            has_secret = redactor.secret_in(content, by_shape=name in self.borrowed)
            is_private = has_secret or is_env_file(path.name) or hiding.covers(path)
            (left_out if is_private or name.endswith("/") else names).append(name)
        self._update_index(names, "--add", "--remove", "--replace")
        return left_out

    def _update_index(self, names: list[str], *flags: str) -> None:
        if names:
            self._git("update-index", *flags, "-z", "--stdin", given="\0".join((*names, "")))

    def _is_borrowed(self, name: str) -> bool:
        """Return whether a path came from the checkout, and has not been changed since."""
        was = self.borrowed.get(name)
        is_unchanged = was is not None and was == (self._top / name).lstat().st_mtime_ns
        return is_unchanged or self._is_a_borrowed_link(name)

    def _is_a_borrowed_link(self, name: str) -> bool:
        path = self._top / name
        return path.is_symlink() and path.readlink() == self._checkout / name

    def _remove(self) -> None:
        now = (self._records / os.fsdecode(start_of(self._records / "gitdir")).strip()).resolve()
        if now.is_file() and now.parent != self._top:
            raise UsageError(f"Its worktree is now {now.parent}. Move that back to {self._top}.")
        self._manifest.unlink(missing_ok=True)
        for folder in filter(Path.exists, (self._top, self._records)):
            shutil.rmtree(folder)

    def _remove_stale_locks(self) -> None:
        locks = [*self._records.glob("*.lock"), Path(self.branch.repository, f"{self._ref}.lock")]
        if locks := list(filter(Path.exists, locks)):
            time.sleep(1)  # in case it is the lock of a person's `git status`
        for lock in locks:
            lock.unlink(missing_ok=True)

    @contextmanager
    def _locked(self) -> Iterator[None]:
        """Wait for the repository's other agents, and for a git that a killed run has left."""
        self._top.parent.mkdir(0o700, parents=True, exist_ok=True)
        digest = hashlib.sha256(os.fsencode(self.branch.repository)).hexdigest()[:16]
        with self._top.with_name(f".{digest}.lock").open("w") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            self._held = [file.fileno()]
            try:
                yield
            finally:
                self._held = []

    @cached_property
    def _config(self) -> str:
        return git(self._records, f"--git-dir={self._records}", "config", "--list", "-z")

    def _git(self, *words: str, given: str = "") -> str:
        options = [f"--git-dir={self._records}", f"--work-tree={self._top}", *_SETTINGS]
        for name, value in _FALLBACK_AUTHOR.items():
            options += [] if f"\0{name}\n" in f"\0{self._config}" else ["-c", f"{name}={value}"]
        options += filters_off(self.filters)
        data = os.fsencode(given)
        return git(self._top, *options, *words, given=data, timeout=SECONDS, held=self._held)

    def _list(self, command: str, *words: str) -> list[str]:
        return self._git(command, "-z", *words).split("\0")[:-1]
