"""Find a stored agent in its folder, a mirror or a chat, and look at or change it without a run.

An import inside a method keeps the runtime, the job runner, the mirror's code or a template engine
out of `--list`, and out of `--show` where that has no use for it.
"""

import builtins  # in the class, `list` is a method
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Protocol, TypeVar

from agent.api.callbacks import Delivery, announcer, in_thread, on_callers_loop
from agent.api.config import Config
from agent.api.notify import FailureNotifier, Notifier
from agent.api.temporal import Route
from agent.common import threads
from agent.common.errors import Pause, UsageError
from agent.common.fs import PathLike
from agent.common.redaction import Redactor
from agent.common.settings import load_settings
from agent.common.times import format_time
from agent.llm.interface import Backends
from agent.memory.records import USUAL_CONVERSATION, turn_folder, user_folder, user_name
from agent.store import catalog
from agent.store.checkpoint import Loaded
from agent.store.layout import AgentPaths, is_id

if TYPE_CHECKING:
    from agent.api.deletion import Removed
    from agent.api.run import Run
    from agent.api.steering import MirrorCopy
    from agent.api.undo import PlanChanges, Undone
    from agent.runtime.opening import OpenAgent
    from agent.views.overview import Health

T = TypeVar("T")
Result = TypeVar("Result", covariant=True)


class _LatestRecords(NamedTuple):
    """These are an agent's latest records: a temporary `copy`, if it moves between machines."""

    paths: AgentPaths
    loaded: Loaded
    route: Route
    copy: "MirrorCopy | None" = None


class _UndoOrRedo(Protocol[Result]):
    """An undo or a redo is worked out for a loaded agent, and then previewed or applied."""

    def preview(self) -> Result: ...

    async def apply(self, agent: "OpenAgent") -> Result: ...


class StoredAgent:
    """This base of `Agent` finds the stored agent, and has the methods that need no run."""

    _backends: ClassVar[Backends] = Backends()

    def __init__(self, config: Config, resume: str | bool) -> None:
        self.id, self.dir = config.id, config.dir
        self._config, self._resume = config, resume
        self._conversation_name = config.id or USUAL_CONVERSATION
        # `--approve chat` names a conversation as it would an agent.
        self._turn_name = "" if resume is True else resume or self._conversation_name
        self._run: Run | None = None

    def show(self) -> dict[str, Any]:
        """Return what the agent did, cost and needs, as `--show --json` prints it."""
        from agent.views.overview import overview

        with self._reach(self._agent_or_turn()) as found:
            manifest = found.copy and found.copy.manifest
            running = asdict(manifest.listed) if manifest and manifest.owner else {}
            return overview(found.paths, found.loaded) | running

    def transcript(self, task: str) -> Iterator[dict[str, Any]]:
        """Read a task's whole transcript from the journal."""
        from agent.views.page import transcript

        with self._reach() as (paths, loaded, _, copy):
            entries = (entry._asdict() for entry in transcript(paths, loaded, task))
            return iter(list(entries)) if copy else entries  # the copy is about to be deleted

    def report(self) -> Path:
        """Write the HTML report into the agent's folder."""
        from agent.views.page import write_page

        disk, now = self._backends.disk, self._backends.clock.now()
        return write_page(*self._load(), disk, self._redactor(), now)

    def diff(self, task: str | None = None, *, text: bool = True) -> list[dict[str, Any]]:
        """List the files that the agent or one task has changed. With `text`, each has its diff."""
        from agent.views.report import ChangedFiles

        paths, loaded = self._load()
        changes = ChangedFiles(paths, loaded.state, self._redactor(), task)
        self._announce(*changes.caveats())
        if not text:
            return list(map(changes.shown, changes.all))
        return [changes.shown(one) | {"diff": changes.diff(one)} for one in changes.all]

    def undo(self, at: str | None = None, *, dry_run: bool = False) -> "Undone":
        """Put the files back as they were before a task, or the first, and reset the tasks since.

        A file that somebody else has changed since is left alone.
        """
        from agent.api.undo import Undo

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
        from agent.api.fork import fork_agent

        return fork_agent(
            *self._load(),
            self._backends.disk,
            self._backends.clock.now(),
            at=at,
            name=id,
            workspace=Path(workspace).expanduser().resolve() if workspace else None,
            with_files=with_files,
            dry_run=dry_run,
            redactor=self._redactor(),
            announce=self._announce,
        )

    def redo(self, pattern: str, *, dry_run: bool = False) -> "PlanChanges":
        """Reset the tasks whose ids match a glob, and their dependants. `run` then redoes them.

        The patterns @stale and @failed match the tasks that are so.
        """
        from agent.api.undo import Redo

        return self._change(partial(Redo, pattern=pattern), dry_run=dry_run)

    def preview(self) -> "PlanChanges":
        """Say what has changed in the plan file and which tasks are stale, as a resume would."""
        from agent.api.undo import Redo

        return self._planned(partial(Redo, pattern=None), *self._load()).preview()

    @staticmethod
    def list(
        dir: PathLike | None = None, mirror: PathLike | None = None, *, user: str | None = None
    ) -> builtins.list[catalog.Summary]:
        """List the agents in a folder, and in a mirror if one is given, newest first."""
        if mirror is None:
            agents = catalog.summaries(load_settings().folder(dir), user and user_name(user))
        else:
            from agent.store.mirror_files import summaries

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
        from agent.views.overview import examine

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
        from agent.tools import user_files

        user_files.has_one_user = True

    def delete(self, *, dry_run: bool = False, discard: Iterable[PathLike] = ()) -> "Removed":
        """Delete the agent's records. Raises Pause if it, or a command of its, is running.

        The files that undos have set aside are kept, unless `discard` names them all.
        """
        from agent.api.deletion import delete_agent

        paths = catalog.find(self.dir, self._paths().id)
        state, settings = catalog.readable_state(paths), self._config.settings
        if state and state.options.moves_between_machines:
            from agent.api.steering import check_no_worker_goes_on

            warning = check_no_worker_goes_on(paths.id, state.options.mirror or "", settings)
            if warning and not dry_run:
                self._announce(warning)
        return delete_agent(paths, settings, dry_run=dry_run, discard=set(map(Path, discard)))

    @staticmethod
    def prune(
        dir: PathLike | None = None,
        *,
        dry_run: bool = False,
        only: Iterable[str] | None = None,
        discard: Iterable[PathLike] = (),
    ) -> builtins.list["Removed"]:
        """Delete the completed agents in a folder, or `only` those of them, as `delete` does."""
        from agent.api.deletion import delete_agent

        settings = load_settings()
        folder, ids = settings.folder(dir, must_exist=True), None if only is None else set(only)
        delete = partial(delete_agent, completed=True, discard=set(map(Path, discard)))
        removed = []
        for agent in catalog.summaries(folder):
            if agent.status == "completed" and (ids is None or agent.id in ids):
                with suppress(Pause):  # it has more to do after all
                    removed.append(delete(AgentPaths(folder, agent.id), settings, dry_run=dry_run))
        return removed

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

    def _change(self, plan: Callable[..., _UndoOrRedo[Result]], *, dry_run: bool) -> Result:
        """Make a change under the agent's lease, or with `dry_run` say what it would do."""
        from agent.runtime.opening import open_agent

        paths, given = catalog.find(self.dir, self._paths().id), self._config
        if dry_run:
            return self._planned(plan, paths, catalog.must_load(paths)).preview()

        async def apply(announce: Callable[..., None]) -> Result:
            async with open_agent(paths, given.settings, self._backends, announce) as agent:
                if paths.restoring.exists():
                    await agent.restore_workspace(given.options)
                return await self._planned(plan, paths, agent.loaded).apply(agent)

        return self._observed(apply)

    def _planned(
        self, plan: Callable[..., _UndoOrRedo[Result]], paths: AgentPaths, loaded: Loaded
    ) -> _UndoOrRedo[Result]:
        from agent.api.options import options_of

        redactor = self._redactor()
        return plan(paths, loaded, options_of(self._config, loaded.state, redactor), redactor)

    @property
    def _known_id(self) -> str | None:
        return self.id or (run.id if (run := self._run) else None)

    @property
    def _user(self) -> str | None:
        return None if self._config.user is None else user_name(self._config.user)

    def _observed(self, work: Callable[[Callable[..., None]], Awaitable[T]]) -> T:
        """Run work that sends notices, and wait until `on_event` has had them."""
        redactor, observer = self._redactor(), on_callers_loop(self._config.on_event)

        async def run() -> T:
            delivery = Delivery(observer)
            try:
                return await work(announcer(delivery, redactor, self._backends.clock))
            finally:
                await delivery.finish()

        return threads.start_loop(run).result()

    def _announce(self, *texts: str) -> None:
        async def work(announce: Callable[[str], None]) -> None:
            for text in texts:
                announce(text)

        self._observed(work)

    def _redactor(self) -> Redactor:
        return Redactor(self._config.settings.secrets)

    def _paths(self) -> AgentPaths:
        paths = self._find()
        if self._user and catalog.known_user_of(paths) not in (self._user, None):
            raise catalog.of_another_user(paths.id, self._user)
        return paths

    def _load(self) -> tuple[AgentPaths, Loaded]:
        paths, loaded = self._load_local()
        if loaded.state.options.moves_between_machines:
            self._announce(
                f"This is the copy in {self.dir}, as of {format_time(loaded.state.updated_at)}. "
                "It may have gone on elsewhere: --show reads the mirror."
            )
        return paths, loaded

    def _load_local(self) -> tuple[AgentPaths, Loaded]:
        loaded = catalog.must_load(paths := self._find())
        catalog.check_user(loaded.state, self._user)
        return paths, loaded

    @contextmanager
    def _reach(self, paths: AgentPaths | None = None) -> Iterator[_LatestRecords]:
        """Open the latest records of this agent, or those in `paths`."""
        route, name = Route.given(self._config.options), self._known_id or self._resume
        if not paths and route.address and route.mirror and isinstance(name, str) and is_id(name):
            self.id = name  # with a whole route and its whole id, it needs no copy on this machine
        else:
            paths, loaded = (paths, catalog.must_load(paths)) if paths else self._load_local()
            name, route = paths.id, route.to(paths.id, loaded.state.options)
            if not route.mirror:
                yield _LatestRecords(paths, loaded, route)
                return
        from agent.api.steering import copy_of_mirror

        with copy_of_mirror(name, route.mirror, self._config.settings) as copy:
            loaded = catalog.must_load(copy.paths)
            catalog.check_user(loaded.state, self._user)
            route = route._replace(queue=loaded.state.options.temporal_queue)
            yield _LatestRecords(copy.paths, loaded, route, copy)

    def _turn_and_agent(self) -> builtins.list[AgentPaths]:
        """Return the user's unfinished turn and any agent of this object; with no turn, neither."""
        name = self._turn_name
        if not (is_id(name) and (self.dir / "users").is_dir()):
            return []
        with suppress(UsageError):  # no user can have this name
            user = user_name(self._config.user)
            turn = AgentPaths(turn_folder(user_folder(self.dir, user), name), name)
            if turn.dir.exists():
                named = self._known_id or self._resume
                paths = AgentPaths(self.dir, named) if isinstance(named, str) else None
                state = catalog.readable_state(paths) if paths else None
                return [turn, paths] if paths and state and state.identity.user == user else [turn]
        return []

    def _agent_or_turn(self) -> AgentPaths | None:
        """Return the agent rather than a turn of the same name, or None if no turn is open."""
        return next(reversed(self._turn_and_agent()), None)

    def _waiting(self) -> AgentPaths | None:
        """Return whichever of the turn and the agent waits for an approval."""
        agents = self._turn_and_agent()
        reasons = {one: catalog.summary_of(one, catalog.must_load(one)).reason for one in agents}
        waiting = [paths for paths in agents if reasons[paths] == "approval"]
        if len(waiting) > 1:
            raise UsageError(
                f"Both the agent {agents[1].id} and a turn of the chat wait for approval. Use one "
                "Agent object for the chat, and another with `resume` for the agent."
            )
        return next(iter(waiting), agents[-1] if agents else None)

    def _find(self) -> AgentPaths:
        if name := self._known_id:
            paths = AgentPaths(self.dir, name)
        elif isinstance(self._resume, str):
            paths = catalog.find_by_part(self.dir, self._resume, user_name(self._config.user))
        elif self._resume:
            paths = catalog.latest(self.dir, self._user)
        else:
            raise UsageError(f"There is no such agent yet in {self.dir}.")
        if self._resume:
            self.id = paths.id
        return paths
