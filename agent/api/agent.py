"""The library's front door. The command line is built on it."""

import asyncio
import os
import signal
from collections.abc import Awaitable, Callable, Iterable, Iterator
from concurrent.futures import wait
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, Literal, TypeVar

from agent import threads
from agent.api.launch import Launch
from agent.api.notify import Notifier, RunNotifier
from agent.api.notify_failure import FailureNotifier, name_of
from agent.api.observer import Delivery
from agent.api.outcome import Outcome
from agent.api.resuming import which_to_resume
from agent.api.setup import Arguments, options_of
from agent.backends import Backends
from agent.chat.conversation import Conversation
from agent.errors import UsageError
from agent.fs import PathLike
from agent.llm.providers import choose
from agent.manage import amend, deletion, forking
from agent.manage.amend import PlanChanges
from agent.manage.deletion import Removed
from agent.manage.steering import RemoteControl
from agent.memory.names import user_name
from agent.mirror import listing
from agent.mirror.bucket import mirror_url
from agent.runtime.event_log import EventLog, Observer
from agent.runtime.session import Asker
from agent.settings import load_settings
from agent.state.clean import Cleaner
from agent.state.events import Event, Notice
from agent.state.model import AgentState
from agent.state.options import Api, Provider
from agent.state.resources import Executor
from agent.stopping import StopRequest
from agent.store import catalog, health
from agent.store.layout import Home, check_id
from agent.store.recovery import Loaded
from agent.store.tail import tail
from agent.views.overview import overview
from agent.views.transcript import transcript

T = TypeVar("T")

_running: "dict[Agent, asyncio.AbstractEventLoop]" = {}  # in this process


class Agent:
    """An agent that is checkpointed as it works. It installs no signal handlers and prints nothing.

    The keywords are the command line's options. One that is left out keeps the value that the agent
    remembers. `resume` is an id or part of one, or True for the latest agent. `tools` takes
    functions and files. `on_event` is called with each event, once that is on disk, and is
    awaited if it is async.
    """

    _backends: ClassVar[Backends] = Backends()
    _asker: Asker | None = None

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
        max_steps: int | None = None,
        max_tokens: int | None = None,
        max_cost: float | None = None,
        max_jobs: int | None = None,
        parallel: int | None = None,
        executor: Executor | None = None,
        mirror: PathLike | None = None,
        price: tuple[float, float] | str | None = None,
        every: str | None = None,
        no_wait: bool = False,
        notify: str | None = None,
        on_event: Observer | None = None,
    ) -> None:
        if resume and (goal or plan or id):
            raise UsageError("Resuming takes no goal, plan or id: the agent has its own.")
        if id is not None:
            check_id(id)
        tools = _listed(tools) or []
        self._settings = settings = load_settings()
        self._notify = notify = notify or settings.stayer_notify
        if notify:
            secrets = settings.secrets | {notify: "STAYER_NOTIFY"}
            self._settings = settings.model_copy(update={"secrets": secrets})
        self._mirror = None if mirror is None else mirror_url(mirror)
        options = {
            "plan": _absolute(plan),
            "workspace": _absolute(workspace),
            "keep": keep,
            "instructions": _absolute(instructions),
            "model": model,
            "api": api,
            "tool_calls": tool_calls,
            "context_tokens": context_tokens,
            "mock_delay": mock_delay,
            "tools": [_absolute(one) for one in tools if not callable(one)] or None,
            "mcp": _absolute(mcp),
            "without": _listed(without),
            "allow": _listed(allow),
            "yes": yes,
            "check": check,
            "max_steps": max_steps,
            "max_tokens": max_tokens,
            "max_cost": max_cost,
            "max_jobs": max_jobs,
            "parallel": parallel,
            "executor": executor,
            "mirror": self._mirror,
            "price": price,
            "api_key_command": api_key_command,
            "every": every,
            "notify": True if notify else None,
        }
        given = {name: value for name, value in options.items() if value is not None}
        self.id = id
        self._given = Arguments(goal, user, provider, given, list(filter(callable, tools)), no_wait)
        self._resume, self._on_event = resume, on_event
        self._dir = self._settings.folder(dir, must_exist=bool(resume) and not mirror)
        self._failures = FailureNotifier(notify, dir, name_of(id, resume))
        self._stop = StopRequest()
        self._launch: Launch | None = None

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
        delivery = Delivery(self._on_event, lambda: self._ledger and self._ledger.log)
        try:
            return await self._run_and_notify(delivery)
        finally:
            try:
                await delivery.finish(self._stop)
            finally:
                if self._ledger:
                    self.id = self._resume = self._ledger.state.identity.id
                self._launch, self._stop = None, StopRequest()
                del _running[self]

    async def _run_and_notify(self, delivery: Delivery) -> Outcome:
        async def notify(send: Callable[..., None], *what: object) -> None:
            complaints: list[str] = []
            if self._notify:
                await threads.run(partial(send, *what, complaints.append))
            for text in complaints:
                self._announce(delivery, text)

        try:
            outcome = await self._run(delivery)
        except Exception as error:
            await notify(self._failures.send_error, error)
            raise
        # With no ledger, the agent has no record of this ending, and the herald has not seen it.
        stands = self._launch and self._launch.earlier and self._launch.earlier.stop
        is_unrecorded = not (self._ledger or (stands and stands.reason == outcome.reason))
        if is_unrecorded and outcome.status == "paused" and outcome.reason != "held":
            await notify(self._failures.send, f"paused ({outcome.reason})", outcome.detail)
        elif self._notify and not is_unrecorded:
            self._failures.clear()
        return outcome

    async def _run(self, delivery: Delivery) -> Outcome:
        if self._resume and not self.id:
            where = (self._dir, self._mirror, self._settings)
            which = partial(which_to_resume, self._resume, *where, user=self._given.user)
            chosen = await threads.run(which) if self._mirror else which()
            if isinstance(chosen, Outcome):
                return chosen
            self.id = chosen
        notifier = RunNotifier(self._notify, delivery, lambda: self._state, bool(self._asker))
        self._launch = launch = Launch(
            self._dir,
            self.id,
            self._given,
            bool(self._resume),
            self._settings,
            self._backends,
            self._stop,
            notifier,
            self._asker,
        )
        outcome = await launch.run()
        await notifier.close(outcome, launch.earlier)
        return outcome

    def chat(self, text: str) -> str:
        """One turn of the user's conversation, saved in their memory. It needs no goal.

        Raises Pause if the model cannot answer; the turn is saved all the same.
        """
        if not text.strip():
            raise UsageError("The turn is empty.")

        async def one_turn(announce: Callable[..., None]) -> str:
            conversation = self._conversation(announce)
            try:
                reply = await conversation.reply(text)
                await conversation.reflect()
            finally:
                await conversation.close()
            return reply

        return self._observed(one_turn)

    def tell(self, text: str, request: int | None = None) -> str | None:
        """Reach the model before its next call. Told to a completed agent, it is a further goal.

        While a question waits, this answers it, and returns the question.
        """
        return self._control().tell(text, request)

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
            run._stop.by_person()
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
        return overview(*self._stored())

    def transcript(self, task: str) -> Iterator[dict[str, Any]]:
        """A task's whole transcript, from the journal."""
        return (entry._asdict() for entry in transcript(*self._stored(), task))

    def follow(self) -> Iterator[Event]:
        """Its events from now on, until no process runs it."""
        stored = self._stored()

        def events() -> Iterator[Event]:
            if self._runs_on_this_loop():
                raise UsageError("follow() would block the loop that runs the agent. Use on_event.")
            yield from (event for event, _ in tail(*stored))

        return events()

    def report(self) -> Path:
        """Write the HTML report into the agent's folder."""
        from agent.views.page import write_page  # a run has no need of Jinja

        return write_page(*self._stored(), self._backends.disk, self._backends.clock.now())

    def fork(
        self, at: str | None = None, *, id: str | None = None, dry_run: bool = False
    ) -> str | None:
        """Make a new agent from the moment before a task, or from now, and return its id."""
        disk, now = self._backends.disk, self._backends.clock.now()
        return forking.fork(*self._stored(), disk, now, at=at, name=id, dry_run=dry_run)

    def redo(self, pattern: str, *, dry_run: bool = False) -> PlanChanges:
        """Reset the tasks whose ids match a glob, and their dependants. `run` then redoes them.

        The patterns @stale and @failed match the tasks that are so.
        """
        home = catalog.find(self._dir, self._home().id)
        what = (home, pattern, self._given, self._settings)
        if dry_run:
            return amend.preview_redo(*what)
        return self._observed(partial(amend.redo, *what, self._backends))

    def preview(self) -> PlanChanges:
        """What has changed in the plan file and which tasks are stale, as resuming would find."""
        return amend.preview(self._home(), self._given, self._settings)

    @staticmethod
    def list(dir: PathLike | None = None, mirror: PathLike | None = None) -> "_Summaries":
        """The agents in a folder, and in a mirror if one is given, newest first."""
        return listing.summaries(load_settings(), dir, mirror)

    @staticmethod
    def health(
        dir: PathLike | None = None,
        notify: str | None = None,
        *,
        on_notice: Callable[[str], object] = lambda _: None,
    ) -> "_Healths":
        """Verify all that is stored of each agent in a folder, and that none has stalled."""
        failures = FailureNotifier(notify, dir, "--health")
        try:
            settings = load_settings()
            notifier = Notifier(url) if (url := notify or settings.stayer_notify) else None
            folder, now = settings.folder(dir, must_exist=True), Agent._backends.clock.now()
            agents = health.examine(folder, now, settings.stayer_stall_seconds)
        except Exception as error:
            failures.send_error(error, on_notice)
            raise
        failures.clear()
        if notifier and (faults := [f"{a.id}: {fault}" for a in agents for fault in a.faults]):
            notifier.send("--health found a fault", "\n".join(faults))
            notifier.finish(on_notice)
        return agents

    def delete(self, *, dry_run: bool = False) -> Removed:
        """Delete the agent's records. Raises Pause if it, or a command of its, is running."""
        home = catalog.find(self._dir, self._home().id)
        return deletion.delete(home, self._settings.stayer_lease_seconds, dry_run=dry_run)

    @staticmethod
    def prune(
        dir: PathLike | None = None, *, dry_run: bool = False, only: Iterable[str] | None = None
    ) -> "_Removals":
        """Delete the completed agents in a folder, or `only` those of them."""
        settings = load_settings()
        folder, ids = settings.folder(dir, must_exist=True), None if only is None else set(only)
        return deletion.prune(folder, settings.stayer_lease_seconds, dry_run=dry_run, only=ids)

    @property
    def _ledger(self) -> EventLog | None:
        return launch.ledger if (launch := self._launch) else None

    @property
    def _state(self) -> AgentState | None:
        return ledger.state if (ledger := self._ledger) else None

    def _runs_on_this_loop(self) -> "_Agents":
        """The runs of this agent that cannot move while the calling thread waits."""
        try:
            loop = asyncio.get_running_loop()
        except RuntimeError:
            return []
        here = (run for run, its in _running.copy().items() if its is loop)
        return [
            run
            for run in here
            if run._dir == self._dir and (run._launch or run).id == self._home().id
        ]

    def _observed(self, work: Callable[[Callable[..., None]], Awaitable[T]]) -> T:
        """Run work that makes announcements, and wait until `on_event` has had them."""

        async def run() -> T:
            delivery = Delivery(self._on_event)
            try:
                return await work(partial(self._announce, delivery))
            finally:
                await delivery.finish()

        return threads.start_loop(run).result()

    def _announce(self, delivery: Delivery, text: str, kind: type[Notice] = Notice) -> None:
        cleaned = Cleaner(self._settings.secrets).text(text)
        delivery(kind(text=cleaned, at=self._backends.clock.now()))

    def _conversation(self, announce: Callable[[str], None]) -> Conversation:
        given, settings = self._given, self._settings
        given = replace(given, options={"mock_delay": 0, **given.options})
        options = options_of(given, None, Cleaner(settings.secrets))
        choice, user = choose(settings, options, given.provider, None), user_name(given.user)
        return Conversation(self._dir, user, choice, options, settings, self._backends, announce)

    def _home(self) -> Home:
        user = None if self._given.user is None else user_name(self._given.user)
        if name := self.id or (self._launch and self._launch.id):
            home = Home(self._dir, name)
        elif isinstance(self._resume, str):
            home = catalog.find(self._dir, self._resume)
        elif self._resume:
            home = catalog.latest(self._dir, user)
        else:
            raise UsageError(f"There is no such agent yet in {self._dir}.")
        if user and (state := self._state or catalog.readable_state(home)):
            catalog.check_user(state, user)
        if self._resume:
            self.id = home.id
        return home

    def _stored(self) -> tuple[Home, Loaded]:
        return (home := self._home()), catalog.must_load(home)

    def _control(self) -> RemoteControl:
        def warn(text: str) -> None:
            async def work(announce: Callable[[str], None]) -> None:
                announce(text)

            self._observed(work)

        cleaner = Cleaner(self._settings.secrets)
        return RemoteControl(self._home(), self._backends.disk, cleaner, self._settings, warn)


_Summaries = list[catalog.Summary]  # inside the class, `list` is the method
_Agents = list[Agent]
_Removals = list[Removed]
_Healths = list[health.Health]


def _absolute(path: PathLike | None) -> str | None:
    if path is None:
        return None
    given = Path(path).expanduser()
    typed = Path(os.path.abspath(given))  # noqa: PTH100
    # Resolved, a descriptor's path would name something that the user never typed.
    is_descriptor = typed.is_relative_to("/dev/fd") or typed == Path("/dev/stdin")
    is_special = os.path.exists(given) and not (given.is_file() or given.is_dir())  # noqa: PTH110
    return str(typed if is_descriptor or is_special else given.resolve())


def _listed(given: Iterable[Any] | PathLike | None) -> list[Any] | None:
    if given is None:
        return None
    return [given] if isinstance(given, str | os.PathLike) else list(given)
