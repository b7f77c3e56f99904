"""The methods of `Agent` that look at a stored agent, or change it while it does not run.

Each imports what only it needs, so that looking at an agent does not load the runtime.
"""

import builtins  # in the class, `list` is a method
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from agent import threads
from agent.api.async_forms import in_thread
from agent.api.handle import AgentLocator
from agent.api.notify import Notifier
from agent.api.notify_failure import FailureNotifier
from agent.fs import PathLike
from agent.memory.names import user_name
from agent.settings import load_settings
from agent.store import catalog
from agent.store.layout import Home
from agent.store.recovery import Loaded

if TYPE_CHECKING:
    from agent.manage.deletion import Removed
    from agent.manage.redo import PlanChanges
    from agent.manage.undo import Undone
    from agent.runtime.opening import OpenAgent
    from agent.views.health import Health

T = TypeVar("T", covariant=True)


class _Change(Protocol[T]):
    """An undo or a redo, as it has been worked out for a loaded agent."""

    def preview(self) -> T: ...

    async def apply(self, agent: "OpenAgent") -> T: ...


class StoredAgent(AgentLocator):
    """The base of `Agent` that has the methods for which no run is needed."""

    def show(self) -> dict[str, Any]:
        """What it did, what it cost and what it needs, as `--show --json` prints it."""
        from agent.views.overview import overview

        with self._reach(self._agent_or_turn()) as found:
            manifest = found.copy and found.copy.manifest
            running = asdict(manifest.listed) if manifest and manifest.owner else {}
            return overview(found.home, found.loaded) | running

    def transcript(self, task: str) -> Iterator[dict[str, Any]]:
        """A task's whole transcript, from the journal."""
        from agent.views.transcript import transcript

        with self._reach() as (home, loaded, _, copy):
            entries = (entry._asdict() for entry in transcript(home, loaded, task))
            return iter(list(entries)) if copy else entries  # the copy is about to be deleted

    def report(self) -> Path:
        """Write the HTML report into the agent's folder."""
        from agent.views.page import write_page

        disk, now = self._backends.disk, self._backends.clock.now()
        return write_page(*self._load(), disk, self._cleaner(), now)

    def diff(self, task: str | None = None, *, text: bool = True) -> list[dict[str, Any]]:
        """The files that it, or one task, has changed. With `text`, each has its unified diff."""
        from agent.views.changes import ChangedFiles

        home, loaded = self._load()
        changes = ChangedFiles(home, loaded.state, self._cleaner(), task)
        self._announce(*changes.caveats())
        if not text:
            return list(map(changes.shown, changes.all))
        return [changes.shown(one) | {"diff": changes.diff(one)} for one in changes.all]

    def undo(self, at: str | None = None, *, dry_run: bool = False) -> "Undone":
        """Put the files back as they were before a task, or the first, and reset the tasks since.

        A file that somebody else has changed since is left alone.
        """
        from agent.manage.undo import Undo

        return self._change(partial(Undo, at=at), dry_run=dry_run)

    def fork(
        self,
        at: str | None = None,
        *,
        id: str | None = None,
        workspace: PathLike | None = None,
        with_files: bool = False,
        dry_run: bool = False,
    ) -> str | None:
        """Make a new agent from the moment before a task, or from now, and return its id.

        `with_files` writes the files of that moment into its `workspace`, which is new or empty.
        """
        from agent.manage import forking

        return forking.fork(
            *self._load(),
            self._backends.disk,
            self._backends.clock.now(),
            at=at,
            name=id,
            workspace=Path(workspace).expanduser().resolve() if workspace else None,
            with_files=with_files,
            dry_run=dry_run,
            cleaner=self._cleaner(),
            announce=self._announce,
        )

    def redo(self, pattern: str, *, dry_run: bool = False) -> "PlanChanges":
        """Reset the tasks whose ids match a glob, and their dependants. `run` then redoes them.

        The patterns @stale and @failed match the tasks that are so.
        """
        from agent.manage.redo import Redo

        return self._change(partial(Redo, pattern=pattern), dry_run=dry_run)

    def preview(self) -> "PlanChanges":
        """What has changed in the plan file and which tasks are stale, as resuming would find."""
        from agent.manage.redo import Redo

        return self._planned(partial(Redo, pattern=None), *self._load()).preview()

    @staticmethod
    def list(
        dir: PathLike | None = None, mirror: PathLike | None = None, *, user: str | None = None
    ) -> builtins.list[catalog.Summary]:
        """The agents in a folder, and in a mirror if one is given, newest first."""
        if mirror is None:
            agents = catalog.summaries(load_settings().folder(dir), user and user_name(user))
        else:
            from agent.mirror.listing import summaries

            agents = summaries(load_settings(), dir, mirror)
        return catalog.of_user(agents, user and user_name(user))

    @classmethod
    def health(
        cls,
        dir: PathLike | None = None,
        notify: str | None = None,
        *,
        on_notice: Callable[[str], object] = lambda _: None,
    ) -> builtins.list["Health"]:
        """Verify all that is stored of each agent in a folder, and that none has stalled."""
        from agent.views.health import examine

        failures = FailureNotifier(notify, dir, "--health")
        try:
            settings = load_settings()
            settings.check_trust()  # or a fault might be sent to nobody
            notifier = Notifier(url) if (url := notify or settings.stayer_notify) else None
            folder, now = settings.folder(dir, must_exist=True), cls._backends.clock.now()
            agents = examine(folder, now, settings)
        except Exception as error:
            failures.send_error(error, on_notice)
            raise
        failures.clear()
        if notifier and (faults := [f"{a.id}: {fault}" for a in agents for fault in a.faults]):
            notifier.send("--health found a fault", "\n".join(faults))
            notifier.finish(on_notice)
        return agents

    @staticmethod
    def notify_failure(
        error: Exception,
        *,
        name: str | None = None,
        dir: PathLike | None = None,
        notify: str | None = None,
        on_notice: Callable[[str], object] = lambda _: None,
    ) -> None:
        """Send an error that kept an `Agent` from being made. A run sends its own.

        For one name and folder, the same error is sent once a day.
        """
        FailureNotifier(notify, dir, name).send_error(error, on_notice)

    @staticmethod
    def serve_one_user() -> None:
        """Import the modules beside tools files as a script does, with one copy for all runs.

        Call it before the first run, and only in a program that has one user.
        """
        from agent.tools import user_modules

        user_modules.has_one_user = True

    def delete(self, *, dry_run: bool = False, discard: Iterable[PathLike] = ()) -> "Removed":
        """Delete the agent's records. Raises Pause if it, or a command of its, is running.

        The files that undos have set aside are kept, unless `discard` names them all.
        """
        from agent.manage import deletion

        home = catalog.find(self.dir, self._home().id)
        state = catalog.readable_state(home)
        if state and (warning := self._check_no_worker_goes_on(state)) and not dry_run:
            self._announce(warning)
        seconds = self._config.settings.stayer_lease_seconds
        return deletion.delete(home, seconds, dry_run=dry_run, discard=set(map(Path, discard)))

    @staticmethod
    def prune(
        dir: PathLike | None = None,
        *,
        dry_run: bool = False,
        only: Iterable[str] | None = None,
        discard: Iterable[PathLike] = (),
    ) -> builtins.list["Removed"]:
        """Delete the completed agents in a folder, or `only` those of them, as `delete` does."""
        from agent.manage import deletion

        settings = load_settings()
        folder, ids = settings.folder(dir, must_exist=True), None if only is None else set(only)
        seconds, paths = settings.stayer_lease_seconds, set(map(Path, discard))
        return deletion.prune(folder, seconds, dry_run=dry_run, only=ids, discard=paths)

    ashow = in_thread(show)
    areport = in_thread(report)
    adiff = in_thread(diff)
    aundo = in_thread(undo)
    afork = in_thread(fork)
    aredo = in_thread(redo)
    apreview = in_thread(preview)
    adelete = in_thread(delete)
    alist = staticmethod(in_thread(list))
    aprune = staticmethod(in_thread(prune))
    anotify_failure = staticmethod(in_thread(notify_failure))

    @classmethod
    async def ahealth(
        cls,
        dir: PathLike | None = None,
        notify: str | None = None,
        *,
        on_notice: Callable[[str], object] = lambda _: None,
    ) -> builtins.list["Health"]:
        return await in_thread(cls.health)(dir, notify, on_notice=on_notice)

    async def atranscript(self, task: str) -> builtins.list[dict[str, Any]]:
        return await threads.run(lambda: [*self.transcript(task)])

    def _change(self, plan: Callable[..., _Change[T]], *, dry_run: bool) -> T:
        """Make a change under the agent's lease, or with `dry_run` say what it would do."""
        from agent.runtime.opening import open_agent

        home, given = catalog.find(self.dir, self._home().id), self._config
        if dry_run:
            return self._planned(plan, home, catalog.must_load(home)).preview()

        async def apply(announce: Callable[..., None]) -> T:
            async with open_agent(home, given.settings, self._backends, announce) as agent:
                if home.restoring.exists():
                    await agent.restore_workspace(given.options)
                return await self._planned(plan, home, agent.loaded).apply(agent)

        return self._observed(apply)

    def _planned(self, plan: Callable[..., _Change[T]], home: Home, loaded: Loaded) -> _Change[T]:
        from agent.api.options import options_of

        cleaner = self._cleaner()
        return plan(home, loaded, options_of(self._config, loaded.state, cleaner), cleaner)
