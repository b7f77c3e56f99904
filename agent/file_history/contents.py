"""Which files' contents are stored, within the budgets, and what their blocks are."""

import os
import stat
from collections.abc import Callable, Container, Iterable

from agent.file_history.entry import BLOCK, Entry, Stamp, Tree, read_blocks
from agent.file_history.history import History, Source, sizes_of
from agent.file_history.pack import digest_of
from agent.fs import is_recent
from agent.settings import is_env_file
from agent.state.clean import Cleaner
from agent.state.options import Options
from agent.state.workspace_names import CREDENTIALS

# Of --history-mb, what the files as they are now may take. The rest is for earlier versions.
SHARE, SHARE_WITH_WANTED = 0.5, 0.75


class Contents:
    def __init__(
        self, history: History, options: Options, cleaner: Cleaner, check_stop: Callable[[], None]
    ) -> None:
        self.history, self.options, self.cleaner = history, options, cleaner
        self._check_stop, home = check_stop, os.path.realpath(os.path.expanduser("~"))
        self._credentials = tuple(f"{home}/{name}/" for name in CREDENTIALS)

    def read(
        self, stamps: dict[str, Stamp], gone: Iterable[str], wanted: Container[str]
    ) -> tuple[Tree, dict[str, Source]]:
        """Return each path's entry, and where the blocks that the history lacks are.

        `wanted` paths come first, and are not held to the budget for the number of files.
        """
        sources: dict[str, Source] = {}
        entries = {path: self._unread(path, stamp) for path, stamp in stamps.items()}
        files = [path for path, entry in entries.items() if entry.is_stored_file]
        tree, budget = self.history.tree, self.options.history_mb * 1e6
        replaced = sizes_of(map(tree.get, (*stamps, *gone)))
        room = max(self.options.history_files - self.history.stored_files + len(replaced), 0)
        total = self.history.stored_bytes - sum(replaced)

        def rank(path: str) -> int:
            return 0 if path in wanted else 1 if path in tree and tree[path].is_stored_file else 2

        files.sort(key=rank)  # stable, so the shallowest still come first
        surplus = {path for path in files[room:] if path not in wanted}
        for path in sorted(files, key=lambda path: (rank(path), entries[path].size)):
            entry, share = entries[path], SHARE_WITH_WANTED if path in wanted else SHARE
            if path in surplus or total + entry.size > budget * share:
                entries[path] = entry._replace(omitted="count" if path in surplus else "total")
            else:
                entries[path] = self._read(path, entry, sources)
                total += entry.size if entries[path].is_stored_file else 0
        return entries, sources

    def _unread(self, path: str, stamp: Stamp) -> Entry:
        entry, name = Entry(*stamp), path.rpartition("/")[2]
        if entry.is_folder:
            return entry
        if name == ".git" or is_env_file(name):
            return entry._replace(omitted="git" if name == ".git" else "env")
        if f"{self.options.workspace}/{path}/".startswith(self._credentials):
            return entry._replace(omitted="credentials")
        if entry.is_link:
            try:
                return entry._replace(content=(os.readlink(f"{self.options.workspace}/{path}"),))
            except OSError:
                return Entry(*stamp[:3], omitted="changing")
        if not stat.S_ISREG(entry.mode):
            return entry._replace(omitted="special")
        is_large = entry.size > self.options.history_file_mb * 1e6
        return entry._replace(omitted="size") if is_large else entry

    def _read(self, path: str, entry: Entry, sources: dict[str, Source]) -> Entry:
        old, absolute = self.history.tree.get(path), f"{self.options.workspace}/{path}"
        if old and old[:4] == entry[:4] and (old.is_stored_file or old.omitted == "secret"):
            return old
        entry = entry._replace(ctime=0) if is_recent(entry.ctime) else entry
        blocks: list[tuple[str, Source]] = []
        overlap, tail = 4 * max(map(len, self.cleaner.secrets), default=1), b""
        try:
            for block in read_blocks(absolute, entry.size):
                self._check_stop()
                if self.cleaner.secrets and self.cleaner.secret_in(tail + block):
                    return entry._replace(omitted="secret")
                tail = block[-overlap:]
                blocks.append((digest_of(block), Source(absolute, len(blocks) * BLOCK, len(block))))
        except OSError:
            if old and old.is_stored_file and old[1:3] == entry[1:3]:  # only its mode has changed
                return entry._replace(content=old.content)
            return Entry(*entry[:3], omitted="unreadable")
        if sum(source.length for _, source in blocks) != entry.size:
            return Entry(*entry[:3], omitted="changing")
        sources.update(one for one in blocks if one[0] not in self.history.places)
        return entry._replace(content=tuple(digest for digest, _ in blocks))
