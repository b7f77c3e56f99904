"""`Agent`, on which the command line is built too.

Methods import what only they need, so that looking at an agent does not load the runtime.
"""

import asyncio
import os
import signal
from collections.abc import Awaitable, Callable, Iterable, Iterator
from concurrent.futures import Future, wait
from functools import cache, partial
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal, TypeVar

from agent import threads
from agent.api.answer import OnRequest
from agent.api.config import Config, absolute, as_list, each
from agent.api.notify import Notifier
from agent.api.notify_failure import FailureNotifier, name_of
from agent.api.observer import Delivery, Observer, announcer
from agent.api.outcome import Outcome
from agent.backends import Backends
from agent.errors import UsageError
from agent.fs import PathLike
from agent.memory.names import user_name
from agent.mirror.bucket import mirror_url
from agent.settings import load_settings
from agent.state.clean import Cleaner
from agent.state.events import Event
from agent.state.model import AgentState
from agent.state.options import Api, Provider
from agent.state.resources import Executor
from agent.stopping import StopRequest
from agent.store import catalog, health
from agent.store.layout import Home, check_id
from agent.store.lease import Holder, holder_of
from agent.store.recovery import Loaded
from agent.views.progress import Progress

if TYPE_CHECKING:
    from agent.api.conversation import Conversation
    from agent.api.run import Run
    from agent.manage.deletion import Removed
    from agent.manage.redo import PlanChanges, Redo
    from agent.manage.steering import RemoteControl
    from agent.manage.undo import Undone

T = TypeVar("T")

_running: "dict[Agent, asyncio.AbstractEventLoop]" = {}  # in this process


class Agent:
    """An agent that is checkpointed as it works. It installs no signal handlers and prints nothing.

    The keywords are the command line's options. One that is left out keeps the value that the agent
    remembers. `resume` is an id or part of one, or True for the latest agent. `tools` takes
    functions and files. `on_event` is called with each event, once that is on disk, and is
    awaited if it is async. `on_request` answers approvals and questions while the run goes on.
    """

    _backends: ClassVar[Backends] = Backends()

    def __init__(
        self,
        goal: str | None = None,
        *,
        plan: PathLike | None = None,
        resume: str | bool = False,
        id: str | None = None,
        dir: PathLike | None = None,
        workspace: PathLike | None = None,
        keep: int | None = None,
        user: str | None = None,
        instructions: PathLike | None = None,
        context_files: bool | None = None,
        provider: Provider | None = None,
        model: str | None = None,
        api: Api | None = None,
        tool_calls: Literal["auto", "native", "schema"] | None = None,
        api_key_command: str | None = None,
        context_tokens: int | None = None,
        mock_delay: float | None = None,
        tools: Iterable[Callable[..., Any] | PathLike] | PathLike = (),
        mcp: PathLike | None = None,
        without: Iterable[str] | None = None,
        allow: Iterable[str] | None = None,
        yes: bool | None = None,
        check: str | None = None,
        repairs: int | None = None,
        review: int | None = None,
        sandbox: bool | None = None,
        network: bool | None = None,
        writable: Iterable[PathLike] | PathLike | None = None,
        protect: Iterable[PathLike] | PathLike | None = None,
        accept_changes: bool = False,
        history: bool | None = None,
        history_file_mb: float | None = None,
        history_files: int | None = None,
        history_mb: float | None = None,
        max_steps: int | None = None,
        max_tokens: int | None = None,
        max_cost: float | None = None,
        max_jobs: int | None = None,
        parallel: int | None = None,
        executor: Executor | None = None,
        mirror: PathLike | None = None,
        mirror_files: bool | None = None,
        price: tuple[float, float] | str | None = None,
        every: str | None = None,
        no_wait: bool = False,
        notify: str | None = None,
        on_event: Observer | None = None,
        on_request: OnRequest | None = None,
    ) -> None:
        if resume and (goal or plan or id):
            raise UsageError("Resuming takes no goal, plan or id: the agent has its own.")
        if id is not None:
            check_id(id)
        tools = as_list(tools) or []
        settings = load_settings()
        notify = notify or settings.stayer_notify
        if notify:
            secrets = settings.secrets | {notify: "STAYER_NOTIFY"}
            settings = settings.model_copy(update={"secrets": secrets})
        mirror = None if mirror is None else mirror_url(mirror)
        options = {
            "plan": absolute(plan),
            "workspace": absolute(workspace),
            "keep": keep,
            "instructions": absolute(instructions),
            "context_files": context_files,
            "model": model,
            "api": api,
            "tool_calls": tool_calls,
            "context_tokens": context_tokens,
            "mock_delay": mock_delay,
            "tools": [absolute(one) for one in tools if not callable(one)] or None,
            "mcp": absolute(mcp),
            "without": as_list(without),
            "allow": as_list(allow),
            "yes": yes,
            "check": check,
            "repairs": repairs,
            "review": review,
            "sandbox": sandbox,
            "network": network,
            "writable": each(absolute, writable),
            "protect": each(os.fspath, protect),
            "history": history,
            "history_file_mb": history_file_mb,
            "history_files": history_files,
            "history_mb": history_mb,
            "max_steps": max_steps,
            "max_tokens": max_tokens,
            "max_cost": max_cost,
            "max_jobs": max_jobs,
            "parallel": parallel,
            "executor": executor,
            "mirror": mirror,
            "mirror_files": mirror_files,
            "price": price,
            "api_key_command": api_key_command,
            "every": every,
            "notify": True if notify else None,
        }
        self.id = id
        self.dir = settings.folder(dir, must_exist=bool(resume) and not mirror)
        self._config = Config(
            dir=self.dir,
            settings=settings,
            goal=goal,
            user=user,
            provider=provider,
            options={name: value for name, value in options.items() if value is not None},
            functions=list(filter(callable, tools)),
            no_wait=no_wait,
            accept_changes=accept_changes,
            notify=notify,
            on_event=on_event,
            on_request=on_request,
        )
        self._resume = resume
        self._failures = FailureNotifier(notify, dir, name_of(id, resume))
        self._stop = StopRequest()
        self._run: Run | None = None
        self._followed: AgentState | None = None

    def run(self) -> Outcome:
        """Work until the goal is reached or something stops the run. A second call resumes.

        KeyboardInterrupt saves a checkpoint and is then raised again.
        """
        outcome = threads.start_loop(self.arun)
        interrupted = False
        while not outcome.done():
            try:
                wait([outcome], timeout=0.1)
            except KeyboardInterrupt:
                interrupted = True
                self.interrupt()
        if interrupted:
            raise KeyboardInterrupt
        return outcome.result()

    async def arun(self) -> Outcome:
        """`run`, on the caller's event loop. Cancelling it saves a checkpoint."""
        if self in _running:
            raise UsageError("This Agent is running already.")
        _running[self] = asyncio.get_running_loop()
        try:
            await asyncio.wrap_future(_import_runtime())
            from agent.api.run import Run

            self._run = Run(self._config, self._backends, self._stop, self._failures)
            return await self._run.run(self.id, self._resume)
        finally:
            if (run := self._run) and run.id and (run.state or self._resume):
                self.id = self._resume = run.id
            self._run, self._followed, self._stop = None, None, StopRequest()
            del _running[self]

    @property
    def progress(self) -> Progress | None:
        """Where the agent stands, while this object runs or follows it. It reads no file."""
        state = run.state if (run := self._run) else self._followed
        return Progress(state) if state else None

    @staticmethod
    def has_abandoned_calls() -> bool:
        """Whether a tool that was cut off in this process may still be running.

        Its threads or processes could then keep the program from exiting.
        """
        from agent.tools.invoke import cut_off

        return bool(cut_off)

    def chat(self, text: str) -> str:
        """One turn of the user's conversation, saved in their memory. It needs no goal.

        Raises Pause if the model cannot answer; the turn is saved all the same.
        """

        async def one_turn() -> str:
            async with self.conversation() as conversation:
                reply = await conversation.reply(text)
                await conversation.update_memory()
            return reply

        return threads.start_loop(one_turn).result()

    def conversation(self) -> "Conversation":
        """The user's conversation, for many turns and streamed replies. Use `async with`."""
        from agent.api.conversation import Conversation

        return Conversation(self._config, self._backends)

    def tell(self, text: str, request: int | None = None) -> str | None:
        """Reach the model before its next call. Told to a completed agent, it is a further goal.

        While a question waits, this answers it, and returns the question.
        """
        return self._control().tell(text, request)

    def untell(self, text: str) -> str:
        """Take back the one thing told that has this text in it. Returns all of that."""
        return self._control().untell(text)

    def skip(self, task: str) -> bool:
        """Go on without a task. False if it is in progress, so that the run must first end it."""
        return self._control().skip(task)

    def approve(self, request: int | None = None) -> str:
        """Say yes to the request that waits, or the one of this number. Returns its question.

        The cut-off members of one sweep count as one request.
        """
        return self._control().answer(request, approved=True)

    def deny(self, reason: str = "", request: int | None = None) -> str:
        """Say no, as `approve` says yes. The reason reaches the model."""
        return self._control().answer(request, approved=False, reason=reason)

    def stop(self) -> bool:
        """Stop the agent, in whichever process it runs, and end its commands.

        Returns whether it has stopped. A run of this very object, or one on the event loop that
        calls this, is asked and not waited for.
        """
        runs = [self] if self in _running else self._runs_on_this_loop()
        for run in runs:
            run._stop.by_user()
        if runs:
            return False
        return self._observed(self._control().stop)

    def interrupt(self, signal_number: int = signal.SIGINT) -> None:
        """Do what that signal does to the command line: save and stop, and leave commands running.

        It is safe to call from any thread or signal handler.
        """
        self._stop.by_signal(signal_number)

    def show(self) -> dict[str, Any]:
        """What it did, what it cost and what it needs, as `--show --json` prints it."""
        from agent.views.overview import overview

        return overview(*self._load())

    def command_output(self) -> list[dict[str, Any]]:
        """The last lines of its running commands. It reads files, and any thread may call it."""
        from agent.views.command_output import command_output

        run = self._run
        if state := (run.state if run else self._followed):
            return command_output(Home(self.dir, state.identity.id).folder, state)
        if run or self in _running:  # it has not opened the agent yet
            return []
        home, loaded = self._load()
        return command_output(home.folder, loaded.state)

    def transcript(self, task: str) -> Iterator[dict[str, Any]]:
        """A task's whole transcript, from the journal."""
        from agent.views.transcript import transcript

        return (entry._asdict() for entry in transcript(*self._load(), task))

    def follow(self) -> Iterator[Event]:
        """Its events from now on, until no process runs it."""
        from agent.store.tail import tail

        home, loaded = self._load()
        self._followed = loaded.state

        def events() -> Iterator[Event]:
            if self._runs_on_this_loop():
                raise UsageError("follow() would block the loop that runs the agent. Use on_event.")
            try:
                for event, state in tail(home, loaded):
                    self._followed = state
                    yield event
            finally:
                self._followed = None

        return events()

    def report(self) -> Path:
        """Write the HTML report into the agent's folder."""
        from agent.views.page import write_page

        disk, now = self._backends.disk, self._backends.clock.now()
        return write_page(*self._load(), disk, self._cleaner(), now)

    def diff(self, task: str | None = None, *, text: bool = True) -> list[dict[str, Any]]:
        """The files that it, or one task, has changed. With `text`, each has its unified diff."""
        from agent.file_history.current import current_history
        from agent.views.changes import Changes

        home, loaded = self._load()
        state, cleaner = loaded.state, self._cleaner()
        changes = Changes(current_history(home, state, cleaner), state, cleaner, task)
        self._announce(*changes.caveats())
        if not text:
            return list(map(changes.shown, changes.all))
        return [changes.shown(one) | {"diff": changes.diff(one)} for one in changes.all]

    def undo(self, at: str | None = None, *, dry_run: bool = False) -> "Undone":
        """Put the files back as they were before a task, or the first, and reset the tasks since.

        A file that somebody else has changed since is left alone.
        """
        from agent.api.setup import options_of
        from agent.manage.offline import open_agent
        from agent.manage.undo import Undo
        from agent.mirror.workspace import restore_workspace

        home, settings = catalog.find(self.dir, self._home().id), self._config.settings

        def undo(loaded: Loaded, holder: Holder | None) -> Undo:
            options = options_of(self._config, loaded.state, cleaner := self._cleaner())
            return Undo(home, loaded, options, cleaner, at, holder)

        async def apply(announce: Callable[..., None]) -> "Undone":
            seconds = settings.stayer_lease_seconds
            async with open_agent(home, settings, self._backends, announce, seconds) as agent:
                if home.restoring.exists():
                    state, given = agent.loaded.state, self._config.options
                    for text in restore_workspace(home, state, given, self._backends.disk):
                        announce(text)
                return await undo(agent.loaded, agent.lease.predecessor).apply(agent)

        if dry_run:
            return undo(catalog.must_load(home), holder_of(home)).preview()
        return self._observed(apply)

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
        from agent.manage.offline import open_agent

        home, settings = catalog.find(self.dir, self._home().id), self._config.settings
        if dry_run:
            return self._redo(home).preview(catalog.must_load(home), pattern)

        async def apply(announce: Callable[..., None]) -> "PlanChanges":
            seconds = settings.stayer_lease_seconds
            async with open_agent(home, settings, self._backends, announce, seconds) as agent:
                return await self._redo(home).apply(agent, pattern)

        return self._observed(apply)

    def preview(self) -> "PlanChanges":
        """What has changed in the plan file and which tasks are stale, as resuming would find."""
        home, loaded = self._load()
        return self._redo(home).preview(loaded, None)

    @staticmethod
    def list(
        dir: PathLike | None = None, mirror: PathLike | None = None, *, user: str | None = None
    ) -> "_Summaries":
        """The agents in a folder, and in a mirror if one is given, newest first."""
        if mirror is None:
            agents = catalog.summaries(load_settings().folder(dir))
        else:
            from agent.mirror.listing import summaries

            agents = summaries(load_settings(), dir, mirror)
        return catalog.of_user(agents, user and user_name(user))

    @staticmethod
    def health(
        dir: PathLike | None = None,
        notify: str | None = None,
        *,
        on_notice: Callable[[str], object] = lambda _: None,
    ) -> "_Healths":
        """Verify all that is stored of each agent in a folder, and that none has stalled."""
        from agent.file_history.current import damage_in

        failures = FailureNotifier(notify, dir, "--health")
        try:
            settings = load_settings()
            notifier = Notifier(url) if (url := notify or settings.stayer_notify) else None
            folder, now = settings.folder(dir, must_exist=True), Agent._backends.clock.now()
            agents = health.examine(folder, now, settings.stayer_stall_seconds, damage_in)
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

    def delete(self, *, dry_run: bool = False) -> "Removed":
        """Delete the agent's records. Raises Pause if it, or a command of its, is running."""
        from agent.manage import deletion

        home = catalog.find(self.dir, self._home().id)
        return deletion.delete(home, self._config.settings.stayer_lease_seconds, dry_run=dry_run)

    @staticmethod
    def prune(
        dir: PathLike | None = None, *, dry_run: bool = False, only: Iterable[str] | None = None
    ) -> "_Removals":
        """Delete the completed agents in a folder, or `only` those of them."""
        from agent.manage import deletion

        settings = load_settings()
        folder, ids = settings.folder(dir, must_exist=True), None if only is None else set(only)
        return deletion.prune(folder, settings.stayer_lease_seconds, dry_run=dry_run, only=ids)

    @property
    def _known_id(self) -> str | None:
        return self.id or (run.id if (run := self._run) else None)

    @property
    def _user(self) -> str | None:
        return None if self._config.user is None else user_name(self._config.user)

    def _runs_on_this_loop(self) -> "_Agents":
        """The runs of this agent that cannot move while the calling thread waits."""
        try:
            loop = asyncio.get_running_loop()
        except RuntimeError:
            return []
        here = (run for run, its in _running.copy().items() if its is loop)
        return [run for run in here if run.dir == self.dir and run._known_id == self._home().id]

    def _observed(self, work: Callable[[Callable[..., None]], Awaitable[T]]) -> T:
        """Run work that sends notices, and wait until `on_event` has had them."""
        cleaner = self._cleaner()

        async def run() -> T:
            delivery = Delivery(self._config.on_event)
            try:
                return await work(announcer(delivery, cleaner, self._backends.clock))
            finally:
                await delivery.finish()

        return threads.start_loop(run).result()

    def _announce(self, *texts: str) -> None:
        async def work(announce: Callable[[str], None]) -> None:
            for text in texts:
                announce(text)

        self._observed(work)

    def _cleaner(self) -> Cleaner:
        return Cleaner(self._config.settings.secrets)

    def _home(self) -> Home:
        home = self._find()
        running = self._run.state if self._run else None
        if self._user and (state := running or catalog.readable_state(home)):
            catalog.check_user(state, self._user)
        return home

    def _load(self) -> tuple[Home, Loaded]:
        loaded = catalog.must_load(home := self._find())
        catalog.check_user(loaded.state, self._user)
        return home, loaded

    def _find(self) -> Home:
        if name := self._known_id:
            home = Home(self.dir, name)
        elif isinstance(self._resume, str):
            home = catalog.find(self.dir, self._resume)
        elif self._resume:
            home = catalog.latest(self.dir, self._user)
        else:
            raise UsageError(f"There is no such agent yet in {self.dir}.")
        if self._resume:
            self.id = home.id
        return home

    def _redo(self, home: Home) -> "Redo":
        from agent.api.setup import options_of
        from agent.manage.redo import Redo

        cleaner = self._cleaner()
        return Redo(home, cleaner, lambda state: options_of(self._config, state, cleaner))

    def _control(self) -> "RemoteControl":
        from agent.manage.steering import RemoteControl

        disk, settings = self._backends.disk, self._config.settings
        return RemoteControl(self._home(), disk, self._cleaner(), settings, self._announce)


_Summaries = list[catalog.Summary]  # inside the class, `list` is the method
_Agents = list[Agent]
_Removals = list["Removed"]
_Healths = list[health.Health]


@cache
def _import_runtime() -> "Future[object]":
    """In a thread, since it would stall the caller's event loop for half a second."""
    return threads.start(partial(import_module, "agent.api.run"))
