"""Notice when the agent changes a protected file, or a script that a check runs."""

import asyncio
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from agent.common import threads
from agent.common.text import printable, some_of
from agent.common.threads import Throttle
from agent.runtime.actions import CheckCode, Record
from agent.runtime.decisions.commands import after_checking_code
from agent.runtime.event_log import EventLog
from agent.runtime.setup import Setup, stored_folders
from agent.state import events as ev
from agent.state.model import AgentState, ScriptChange, Watched
from agent.state.queries import has_work_for_a_model, may_have_acted
from agent.state.task import Task
from agent.workspace import protection
from agent.workspace.walk import MOST_HASHED, Patterns, digests_of, grouped


class _CodeSearch(NamedTuple):
    began: float
    state: AgentState  # as it began
    changed: dict[Path, bool]

    def serves(self, asked_at: float, now: AgentState) -> bool:
        """Return whether this search began after `asked_at`, with no model's call since."""
        return self.began > asked_at and self.state.calls_made == now.calls_made


class Protection:
    def __init__(self, log: EventLog, setup: Setup) -> None:
        self._log, self._setup = log, setup
        self._stored: set[str] = set()  # agents' folders, which no pattern is meant to match
        self._root, self._patterns = setup.options.root, setup.options.protect
        self._matcher = Patterns(self._patterns)
        self._editable, self._checking_code = Patterns(setup.options.edit), asyncio.Lock()
        self._search: _CodeSearch | None = None  # the latest for changed code
        self._lock = threading.Lock()
        self._scripts: dict[str, str] = {}  # each with its check
        self._accepted: dict[str, str] = {}  # every protected file, as this run found it
        self._throttle, self._is_deferred, self._deferred_by = Throttle(), False, ""

    async def begin(self) -> None:
        """Accept what changed while the agent was stopped, since that is the user's doing."""
        log, notices = self._log, list[str]()
        watched = await threads.run(lambda: self._at_the_start(log.state, notices.append))
        for text in notices:
            log.notice(text)
        if watched != log.state.watched:
            log.record(ev.FilesAccepted(watched=watched))

    async def scan(self, task: Task | None, *, may_defer: bool = False) -> None:
        """Record what has changed. With `may_defer`, scans take a tenth of the time at most."""
        if not (self._patterns or self._scripts):
            return
        if may_defer and task and not self._throttle.is_due:
            self._is_deferred, self._deferred_by = True, task.parent or task.id
            return
        self._is_deferred = False
        # A cancellation must not lose the result of the call that came before.
        files, scripts = await threads.run_to_end(self._read, keep_result=True)
        watched = self._log.state.watched
        if changed := _differences(watched.protected, grouped(files)):
            changed = watched.changed | changed
            if changed != watched.changed:
                names = _differences(self._accepted, files) or changed
                self._log.record(ev.ProtectedChanged(changed=changed, files=some_of(names, 10)))
        self._record_scripts(scripts, task.id if task else self._deferred_by or None)

    async def catch_up(self) -> None:
        if self._is_deferred:
            await self.scan(None)

    async def scan_scripts(self, task: Task) -> None:
        """Scan only the scripts, since a file tool refuses to write a protected file."""
        if self._scripts:
            scripts = await threads.run_to_end(self._script_digests, keep_result=True)
            self._record_scripts(scripts, task.id)

    async def check_code(self, asked: CheckCode) -> Record:
        """Look for code that a model has changed, before one of the person's own commands runs.

        Commands that wait for a search, as the members of a sweep do, share the next one.
        """
        asked_at, options = time.monotonic(), self._log.state.options
        async with self._checking_code:
            if not (since := self._log.state.model_acted_at):
                return after_checking_code(self._log.state, self._log.state, asked, [])
            if not (self._search and self._search.serves(asked_at, self._log.state)):
                began, before = time.monotonic(), self._log.state
                folders = (options.workspace, *options.writable)
                changed = await threads.run(partial(protection.changed_files, folders, since))
                self._search = _CodeSearch(began, before, changed)
            _, before, changed = self._search
            find = partial(protection.code_among, changed, self._root, asked.job.command)
            code = await threads.run(find)
            return after_checking_code(self._log.state, before, asked, code)

    def _record_scripts(self, scripts: dict[str, str], task_id: str | None) -> None:
        watched = self._log.state.watched
        if new := _differences(watched.scripts, scripts):
            by_model = _may_be_a_models(self._log.state, task_id)
            known = {one.path for one in watched.script_changes if one.by_model or not by_model}
            first = tuple(
                self._change(path, task_id, by_model) for path in new if path not in known
            )
            self._log.record(ev.CheckScriptsChanged(digests=new, first=first))
            self._forget_reverted(task_id)

    def _forget_reverted(self, task_id: str | None) -> None:
        """Forget the change of a script that was changed back, if its check is still to run."""
        watched, can_recheck = self._log.state.watched, _can_recheck(self._log.state)
        kept = tuple(
            one
            for one in watched.script_changes
            if one.was != watched.scripts.get(one.path, "")
            or not (can_recheck or one.task_id == task_id)
        )
        if kept != watched.script_changes:
            self._log.record(ev.FilesAccepted(watched=replace(watched, script_changes=kept)))

    def _read(self) -> tuple[dict[str, str], dict[str, str]]:
        with self._lock, self._throttle.timed():
            return self._protected(self._patterns), self._script_digests()

    def _at_the_start(self, state: AgentState, warn: Callable[[str], None]) -> Watched:
        before, accepts = state.watched, self._setup.given.accept_changes
        self._stored = set(map(str, stored_folders(state.options, self._log.writer.paths.dir)))
        has_acted = may_have_acted(self._setup.state) and not accepts
        self._accepted = self._protected(self._patterns, warn)
        self._scripts = self._find_scripts(state, warn)
        protected, scripts = grouped(self._accepted), self._script_digests()
        is_the_same = before.patterns == self._patterns
        now = protected
        if not (is_the_same and before.follows_links):
            now = grouped(self._protected(before.patterns, follows_links=before.follows_links))
        changed = {
            path: digest
            for path, digest in _differences(before.protected, now).items()
            if has_acted or (not accepts and _is_still_changed(before, path, digest))
            if is_the_same or path in protected or self._matcher.covers(path)
        }
        protected |= {path: before.protected.get(path, "") for path in changed}
        edited = _differences(before.scripts, scripts)
        restored = edited.keys() & scripts if not has_acted and _can_recheck(state) else set()
        script_changes = {
            one.path: one
            for one in before.script_changes
            if not (accepts or self._editable.covers(one.path) or one.path in restored)
        }
        for path in edited if has_acted else ():
            if path in before.scripts.keys() & scripts.keys() and path not in script_changes:
                script_changes[path] = self._change(path, None, has_work_for_a_model(state))
        return replace(
            Watched(patterns=self._patterns, protected=protected, changed=changed, scripts=scripts),
            follows_links=bool(self._patterns),
            changed_files=before.changed_files if changed == before.changed else "",
            script_changes=tuple(script_changes.values()),
        )

    def _find_scripts(self, state: AgentState, warn: Callable[[str], None]) -> dict[str, str]:
        options, left_out = state.options, (self._matcher, self._editable)
        tasks = state.tasks.named(state.tasks.graph.top_level)
        of_the_plan = dict.fromkeys(filter(None, (task.latest.check for task in tasks)))
        found = protection.scripts_of(filter(None, (*of_the_plan, options.check)), self._root)
        if options.plan and of_the_plan and not options.has_sandbox:  # its checks count on a resume
            found.setdefault(options.plan, next(iter(of_the_plan)))
        paths = sorted((one for one in found if not any(p.covers(one) for p in left_out)), key=len)
        if len(paths) > MOST_HASHED:
            warn(
                f"The checks run {len(paths):,} files, and only {MOST_HASHED:,} are watched for "
                "changes. --protect covers any number."
            )
        return {path: found[path] for path in paths[:MOST_HASHED]}

    def _protected(
        self,
        given: tuple[str, ...],
        warn: Callable[[str], None] | None = None,
        *,
        follows_links: bool = True,
    ) -> dict[str, str]:
        patterns = self._matcher if given == self._patterns else Patterns(given)
        found = protection.search(self._root, patterns, patterns.starts, self._stored)
        if warn and not found.is_whole:
            warn(protection.PARTLY_SEARCHED)
        paths = set(protection.files_in(self._root, found.protected, self._stored))
        if not follows_links:
            paths = _not_behind_links(self._root, paths, patterns.starts, found.protected)
        for pattern in given:
            if warn and not any(map(Patterns([pattern]).covers, (*found.protected, *paths))):
                warn(f"Warning: --protect {pattern} matches no file yet.")
        return {self._key(path): digest for path, digest in digests_of(self._root, paths).items()}

    def _script_digests(self) -> dict[str, str]:
        digests = protection.digests_of_scripts(self._root, self._scripts)
        return {self._key(path): digest for path, digest in digests.items()}

    def _change(self, key: str, task_id: str | None, by_model: bool) -> ScriptChange:
        check = next((check for path, check in self._scripts.items() if self._key(path) == key), "")
        was = self._log.state.watched.scripts.get(key, "")
        return ScriptChange(path=key, check=check, task_id=task_id, by_model=by_model, was=was)

    def _key(self, path: str) -> str:
        """Spell a path as the state can hold it."""
        return self._log.redactor.text(printable(path))


def _not_behind_links(
    root: Path, paths: set[str], starts: list[str], matches: set[str]
) -> set[str]:
    """Select the files that format 2 hashed, which left out linked subfolders."""
    named = {one for start in starts for one in (Path(start), *Path(start).parents)}
    folders = {folder for path in paths for folder in Path(path).parents} - named
    links = {one for one in folders - set(map(Path, matches)) if (root / one).is_symlink()}
    return {path for path in paths if links.isdisjoint(Path(path).parents)}


def _can_recheck(state: AgentState) -> bool:
    """Return whether all checks can run again, which is so if no task has one of its own."""
    return not any(task.definition.check for task in state.tasks.values())


def _may_be_a_models(state: AgentState, task_id: str | None) -> bool:
    """Return whether a change that is first seen during this task may be a model's work."""
    if not (task := state.tasks.get(task_id)):
        return has_work_for_a_model(state)
    is_own = task.definition.run and task.definition.source != "model"
    return not is_own or bool(state.model_acted_at)  # the command may have run its code


def _is_still_changed(before: Watched, path: str, digest: str) -> bool:
    """Return whether the user has left the agent's change in place. A folder counts as so."""
    return path in before.changed and (before.changed[path] == digest or path.endswith("/"))


def _differences(before: Mapping[str, str], now: Mapping[str, str]) -> dict[str, str]:
    paths = sorted(before.keys() | now.keys())
    return {path: now.get(path, "") for path in paths if before.get(path, "") != now.get(path, "")}
