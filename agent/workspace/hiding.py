"""Find what --hide keeps from a model: the matches, and all else that has their content.

That is what a matching link leads to, the same paths in the repository's other checkouts, and the
git folder of a repository that holds any of them. Where that cannot be told, more is hidden.
"""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from agent.common.errors import UsageError
from agent.common.git import GitError, git
from agent.state.options import Options
from agent.workspace.protection import Found, files_in, git_folders
from agent.workspace.walk import Memos, Patterns, walk

MOST_MOUNTS = 1000  # bubblewrap takes 9,000 arguments at most, and other guards need the rest
_GIT_HIDDEN = "--hide covers {} too, since {}. Git does not work there in the sandbox."
_SLASH = re.compile("/")
_CHANGED_PATHS = "diff-tree --stdin --root -r -c --name-only --no-commit-id -z".split()


class Hiding:
    """Knows a run's hidden paths. The file tools ask `covers`, and the sandbox calls `search`."""

    def __init__(self, options: Options) -> None:
        self._options, self._root, self._patterns = options, options.root, Patterns(options.hide)
        self._top = os.path.join(self._root, "")
        self.targets = set(options.hidden_targets)  # they stay, since a command can remove a link
        self.repositories: dict[Path, str] = {}  # the hidden git folders, each with a warning
        self._matches = set[str]()  # in the workspace, and relative to it
        self._paths = set[str]()  # real and absolute, that any search has found
        self._memos = defaultdict[Path, Memos](dict)
        self._versions: dict[Path, list[int]] = {}  # of each repository, when it was last read
        self._seen = defaultdict[Path, set[str]](set)  # its objects and paths

    def covers(self, path: Path | str) -> bool:
        """Return whether an absolute path is hidden. A link to one is not followed."""
        if not self._patterns:
            return False
        text = f"{path}/"
        name = text.removeprefix(self._top)
        is_inside = name != text
        if is_inside and name and (self._patterns.covers(name[:-1]) or "/.git/" in f"/{name}"):
            return True
        # A hidden git folder may hold the workspace, so what is above the workspace does not count.
        slashes = _SLASH.finditer(text, len(text) - len(name))
        return any(text[: slash.start()] in self._paths for slash in slashes)

    def search(self) -> list[Path]:
        """List the real paths to hide now. Raise UsageError if the sandbox cannot hide them all."""
        if not self._patterns:
            return []
        searches = list(map(self._search, dict.fromkeys(_in_each_checkout(self._root))))
        self._matches = searches[0].protected
        self.targets.update(*(found.link_targets for found in searches))
        named = (str(found.root / name) for found in searches for name in found.protected)
        direct = (path for path in named if os.path.realpath(path) == path)
        paths = {Path(path) for path in (*direct, *self.targets) if os.path.exists(path)}
        folders = {folder for path in paths for folder in path.parents}
        if len(paths) + sum(one.is_relative_to(self._root) for one in folders) > MOST_MOUNTS:
            raise UsageError(
                f"--hide covers {len(paths):,} paths, counting what links lead to. The sandbox can "
                f"hide {MOST_MOUNTS:,}, with the folders that they are in. Hide whole folders."
            )
        self._paths.update(map(str, paths))
        nested = (found.root / name for found in searches for name in found.repositories)
        checkouts = [self._root, *self._root.parents, *(one.parent for one in nested), *folders]
        for checkout in dict.fromkeys(checkouts):
            if (records := git_folders(checkout)) and records[-1] not in self.repositories:
                self._judge(checkout, records[-1], paths)
        self._paths.update(map(str, self.repositories))
        return sorted({*paths, *self.repositories})

    def remarks(self) -> Iterator[str]:
        """Search for the first time, and yield what a person should know before the run."""
        paths = self.search()
        yield from self.repositories.values()
        for pattern in self._options.hide:
            if not any(map(Patterns([pattern]).covers, self._matches)):
                yield f"Warning: --hide {pattern} matches no file yet."
        for folder in map(Path, self._options.writable):
            if any(map(folder.is_relative_to, paths)):
                yield f"--writable {folder} has no effect, since it is hidden."

    def _search(self, top: Path) -> Found:
        """Search all that can match, however large, and installed packages too."""
        found, memos = Found(top), self._memos[top]
        starts = tuple(f"/{start}/".replace("//", "/") for start in self._patterns.starts)
        for folder in walk(top, follow_links=True, memos=memos):
            if folder.is_unchanged:
                continue
            # Its owner could open it in the command that reads a match.
            if is_closed := not os.access(top / folder.path, os.R_OK | os.X_OK):
                found.protected.add(folder.path)
            if folder.is_environment and self._patterns.covers(folder.path):
                folder.files, folder.folders = [], []  # its links lead to the system's Python
            notes = found.note_names(folder), found.note_matches(folder, self._patterns), is_closed
            below = ((one, f"/{folder.path}{one.name}/") for one in folder.folders)
            folder.folders = [
                one
                for one, path in below
                if one.name != ".git"
                if path.startswith(starts) or any(start.startswith(path) for start in starts)
            ]
            memos[folder.path] = None if any(notes) else folder.memo({})
        return found

    def _judge(self, checkout: Path, folder: Path, hidden: set[Path]) -> None:
        """Hide a repository's git folder if it has a hidden file, or if git cannot tell."""
        try:
            indexes = [*folder.glob("index"), *folder.glob("worktrees/*/index")]
            version = [one.stat().st_ctime_ns for one in (*indexes, *folder.glob("objects/*/"))]
            if self._versions.get(checkout) != version:
                self._versions[checkout] = version
                if path := next(self._held(checkout, indexes, hidden), None):
                    cause = f"it holds {os.path.relpath(path, self._root)}"
                    self.repositories[folder] = _GIT_HIDDEN.format(folder, cause)
        except (OSError, GitError):
            self.repositories[folder] = _GIT_HIDDEN.format(folder, "git could not search it")

    def _held(self, checkout: Path, indexes: list[Path], hidden: set[Path]) -> Iterator[str]:
        """Yield each hidden file whose path or content is new in git, even if no ref reaches it."""

        def listed(*words: str, given: Iterable[str] = (), end: str = "\n") -> list[str]:
            lines = os.fsencode("".join(f"{line}\n" for line in given))
            return list(filter(None, git(checkout, *words, given=lines, timeout=300).split(end)))

        seen = self._seen[checkout]
        objects = set(listed("cat-file", "--batch-all-objects", "--unordered", "--batch-check"))
        objects -= seen
        commits = (one.split()[0] for one in objects if " commit " in one)
        names = set(listed(*_CHANGED_PATHS, given=commits, end="\0"))
        for index in indexes:
            names.update(listed(f"--git-dir={index.parent}", "ls-files", "-z", end="\0"))
        yield from filter(self.covers, (os.path.join(checkout, name) for name in names - seen))
        seen |= objects | names
        blobs = dict(one.split(" blob ") for one in objects if " blob " in one)
        sizes = set(map(int, blobs.values())) - {0}
        files = files_in(self._root, map(str, hidden), ()) if sizes else ()
        alike = [one for one in files if os.path.isfile(one) and os.path.getsize(one) in sizes]
        ids = listed("hash-object", "--no-filters", "--stdin-paths", given=alike)
        yield from (path for path, id in zip(alike, ids, strict=True) if id in blobs)


def _in_each_checkout(root: Path) -> Iterator[Path]:
    """Yield the workspace, and then the same folder in each checkout of the repositories above."""
    yield root
    for checkout in (root, *root.parents):
        for folder in git_folders(checkout)[-1:]:
            if folder.name == ".git":
                yield folder.parent / root.relative_to(checkout)
            for link in folder.glob("worktrees/*/gitdir"):
                with suppress(OSError):
                    top = (link.parent / os.fsdecode(link.read_bytes())).parent.resolve()
                    yield top / root.relative_to(checkout)
