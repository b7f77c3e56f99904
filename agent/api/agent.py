"""`Agent` runs, chats with and steers an agent. The command line is built on it too."""

import asyncio
import signal
import time
from collections.abc import AsyncGenerator, Callable, Collection, Iterable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import replace
from datetime import datetime, timedelta
from functools import partial
from typing import TYPE_CHECKING, Any, Generic

from typing_extensions import TypeForm

from agent.api.callbacks import Observer, OnRequest, import_runtime, in_thread, wait_until
from agent.api.config import Config, configure
from agent.api.management import StoredAgent
from agent.api.notify import FailureNotifier
from agent.api.results import EventStream, Outcome, Output, Progress, events_of, not_queued
from agent.api.temporal import Route
from agent.common import threads
from agent.common.errors import Pause, UsageError
from agent.common.fs import PathLike
from agent.memory.records import SharedByChats
from agent.state.apply import apply
from agent.state.events import Event
from agent.state.model import AgentState
from agent.state.options import Api, Executor, Options, Provider, ToolCalls
from agent.state.stopping import StopRequest
from agent.store.journal import PER_RECORD
from agent.store.layout import AgentPaths

if TYPE_CHECKING:
    from agent.api.conversation import Conversation
    from agent.api.steering import RemoteControl
    from agent.llm.providers import Model

START_SECONDS = 1  # for which `events` waits for a new agent's run to begin
READER_SECONDS = 5  # for which a finished stream that is not read keeps the next turn waiting
_running: "dict[Agent[Any], asyncio.AbstractEventLoop]" = {}  # in this process


class Agent(StoredAgent, Generic[Output]):
    """An agent is checkpointed as it works. It installs no signal handlers and prints nothing.

    The keywords are the command line's options. One that is left out keeps the value that the agent
    remembers. `resume` is an id or part of one, or True for the latest agent. `tools` takes
    functions and files. `on_event` is called with each event, once that is on disk, and is
    awaited if it is async. `on_request` answers approvals and questions while the run goes on.
    With `ask_ahead`, it is asked at the start whether the plan's commands may run a model's code.
    """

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
        system: str | None = None,
        context_files: bool | None = None,
        semantic: bool | None = None,
        provider: Provider | None = None,
        model: "Model | str | None" = None,
        model_settings: Mapping[str, Any] | str | None = None,
        fallback_model: "Model | str | None" = None,
        summary_model: "Model | str | None" = None,
        api: Api | None = None,
        tool_calls: ToolCalls | None = None,
        api_key_command: str | None = None,
        context_tokens: int | None = None,
        mock_delay: float | None = None,
        tools: Iterable[Callable[..., Any] | PathLike] | PathLike = (),
        mcp: PathLike | None = None,
        without: Iterable[str] | None = None,
        builtins: Iterable[str] | None = None,
        deps: object = None,
        output_type: TypeForm[Output] | None = None,
        output_schema: Mapping[str, Any] | PathLike | None = None,
        allow: Iterable[str] | None = None,
        yes: bool | None = None,
        trust: bool = False,
        check: str | None = None,
        repairs: int | None = None,
        review: int | None = None,
        sandbox: bool | None = None,
        network: bool | str | Iterable[str] | None = None,
        writable: Iterable[PathLike] | PathLike | None = None,
        protect: Iterable[PathLike] | PathLike | None = None,
        hide: Iterable[PathLike] | PathLike | None = None,
        edit: Iterable[PathLike] | PathLike | None = None,
        accept_changes: bool = False,
        worktree: bool | None = None,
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
        temporal: str | None = None,
        price: tuple[float, float] | str | None = None,
        every: str | None = None,
        until: datetime | timedelta | str | None = None,
        no_wait: bool = False,
        notify: str | None = None,
        on_event: Observer | None = None,
        on_request: OnRequest | None = None,
        ask_ahead: bool = False,
    ) -> None:
        super().__init__(configure(locals()), resume)
        name = id or (resume if isinstance(resume, str) else None)
        self._failures = FailureNotifier(self._config.notify, dir, name)
        self._stop = StopRequest()
        self._chats = SharedByChats()
        self._followed: AgentState | None = None

    def run(self, *, asked_at: float | None = None) -> Outcome[Output]:
        """Work until the goal is reached or something stops the run. A second call resumes.

        KeyboardInterrupt saves a checkpoint and is then raised again. A resume lifts only a stop
        that was sent before `asked_at`, in seconds since the epoch; by default, before this call.
        """
        self._stop.note_start(asked_at)
        return threads.run_loop(self.arun, self.interrupt)

    async def arun(self) -> Outcome[Output]:
        """Run as `run` does, on the caller's event loop. Cancelling this saves a checkpoint."""
        outcome, options = await self._launch(self._config)
        if options and outcome.id and outcome.status not in ("completed", "interrupted"):
            await in_thread(self._wake)(outcome.id, Route.of(options))
        return outcome

    def submit(self, *, asked_at: float | None = None) -> str:
        """Store the agent as ready for a worker, and return its id. It is not run."""
        self._stop.note_start(asked_at)
        return threads.run_loop(self.asubmit, self.interrupt)

    async def asubmit(self) -> str:
        """Submit as `submit` does, on the caller's event loop."""
        outcome, options = await self._launch(replace(self._config, role="submit"))
        if outcome.reason not in ("queued", "done", "task"):
            raise not_queued(outcome)
        assert outcome.id and options
        if outcome.reason == "queued":
            paths, settings = AgentPaths(self.dir, outcome.id), self._config.settings
            await threads.run(partial(Route.of(options).wake, paths, settings))
        return outcome.id

    async def _launch(self, config: Config) -> tuple[Outcome[Output], Options | None]:
        if self in _running:
            raise UsageError("This Agent is running already.")
        _running[self] = asyncio.get_running_loop()
        self._stop.note_start()
        try:
            await asyncio.wrap_future(import_runtime())
            from agent.api.run import Run

            self._run = Run(config, self._backends, self._stop, self._failures)
            return await self._run.run(self.id, self._resume), self._run.options
        finally:
            if (run := self._run) and run.id and (run.state or self._resume):
                self.id = self._resume = run.id
            self._run, self._followed, self._stop = None, None, StopRequest()
            del _running[self]

    @property
    def progress(self) -> Progress | None:
        """Return where the agent stands, without I/O, while this object runs or follows it."""
        state = run.state if (run := self._run) else self._followed
        return Progress(state) if state else None

    @staticmethod
    def has_abandoned_calls() -> bool:
        """Return whether a tool that was cut off in this process may still be running.

        Its threads or processes could then keep the program from exiting.
        """
        from agent.tools.declare import cut_off

        return bool(cut_off)

    def chat(self, text: str | None = None, *, timeout: float | None = None) -> str:
        """Take one turn of the user's conversation, and save it in their memory. It needs no goal.

        With no text, an unfinished turn goes on. Raises Pause if the turn cannot go on now, as
        in an outage, at a limit, after `timeout` seconds, or when a tool needs approval.
        """
        started: Future[asyncio.Future[str]] = Future()

        async def run() -> str:
            started.set_result(task := asyncio.ensure_future(self.achat(text, timeout=timeout)))
            return await task

        def cancel() -> None:  # on KeyboardInterrupt, which is raised again once the turn is saved
            with suppress(RuntimeError):  # its loop has ended
                (task := started.result()).get_loop().call_soon_threadsafe(task.cancel)

        return threads.run_loop(run, cancel)

    async def achat(self, text: str | None = None, *, timeout: float | None = None) -> str:
        """Chat as `chat` does, on the caller's event loop. Cancelling this cancels the turn."""
        conversation = await self.aconversation()
        async with conversation._turn(None) as turn:
            return await threads.cancelled_once(conversation._answer_once(turn, text, timeout))

    async def chat_stream(
        self, text: str | None = None, *, timeout: float | None = None
    ) -> AsyncGenerator[str, None]:
        """Yield the reply of `achat` in pieces. Closing the generator cancels the turn."""
        conversation, pieces = await self.aconversation(), asyncio.Queue[str | None]()

        async def release_if_unread() -> None:  # the turn ends only once its last piece is taken
            await asyncio.wait([answering])
            await asyncio.sleep(READER_SECONDS)
            await turn.release()

        async with conversation._turn(pieces.put_nowait) as turn:
            answering = asyncio.create_task(conversation._answer_once(turn, text, timeout))
            answering.add_done_callback(lambda _: pieces.put_nowait(None))
            releasing = asyncio.create_task(release_if_unread())
            try:
                while (piece := await pieces.get()) is not None:
                    yield piece
                answering.result()
            finally:
                answering.cancel()
                releasing.cancel()
                both = asyncio.gather(answering, releasing, return_exceptions=True)
                await threads.uncancelled(both)

    def conversation(self) -> "Conversation":
        """Open the user's conversation, for many turns over one connection. Use `async with`."""
        from agent.api.conversation import Conversation

        config, name = self._config, self._conversation_name
        also_runs = bool(config.goal or self._resume or "plan" in config.options)
        return Conversation(config, self._backends, name, self._chats, also_runs=also_runs)

    def events(self, after: int = 0, *, wait: bool = False) -> EventStream:
        """Read the events with a `seq` above `after`, by `for` or `async for`, from any process.

        They end when nothing runs the agent or, with `wait`, once it has completed or failed.
        """
        if not isinstance(after, int) or after < 0:
            raise UsageError("after must be 0, or the `seq` of an event as an int.")
        asked_at = time.monotonic()

        def is_starting() -> bool:
            is_new = not self._resume and (self._config.goal or "plan" in self._config.options)
            if is_new and time.monotonic() - asked_at < START_SECONDS:  # its thread may be behind
                return True
            return any(run is self or self._is_the_same_as(run) for run in _running.copy())

        def check_may_block() -> None:
            if self._runs_on_this_loop():
                raise UsageError("This would block the run's loop. Use `async for` over events().")

        return EventStream(events_of(self._load, is_starting, after, wait), check_may_block)

    def tell(self, text: str, request: int | None = None) -> str | None:
        """Send the model a text before its next call. To a completed agent, it is a further goal.

        While a question waits, this answers it, and returns the question.
        """
        with self._control() as control:
            return control.tell(text, request)

    def untell(self, text: str) -> str:
        """Take back the one message that contains this text, and return that whole message."""
        with self._control() as control:
            return control.untell(text)

    def skip(self, task: str) -> bool:
        """Go on without a task. Return False if it is in progress, so a run must first end it."""
        with self._control() as control:
            return control.skip(task)

    def approve(self, request: int | Collection[int] | None = None) -> str:
        """Say yes to the request that waits, or the one of this number. Returns its question.

        The cut-off members of one sweep count as one request, and several numbers may name them.
        """
        with self._control(self._waiting()) as control:
            return control.answer(request, approved=True)

    def deny(self, reason: str = "", request: int | Collection[int] | None = None) -> str:
        """Say no, as `approve` says yes. The reason reaches the model."""
        with self._control(self._waiting()) as control:
            return control.answer(request, approved=False, reason=reason)

    def stop(self) -> bool:
        """Stop the agent, in whichever process it runs, and end its commands.

        Returns whether it has stopped. A run or a turn of this very object, or a run on the event
        loop that calls this, is asked and not waited for.
        """
        if self._chats.stop() and self not in _running:
            return False
        runs = [self] if self in _running else self._runs_on_this_loop()
        for run in runs:
            run._stop.by_user()
        if runs:
            return False
        with self._control(self._agent_or_turn()) as control:
            return self._observed(control.stop)

    def interrupt(self, signal_number: int = signal.SIGINT) -> None:
        """Do what that signal does to the command line: save and stop, and leave commands running.

        It is safe to call from any thread or signal handler.
        """
        if not self._chats.stop() or self in _running:
            self._stop.by_signal(signal_number)

    def command_output(self) -> list[dict[str, Any]]:
        """Read the last lines of the running commands from their files. Any thread may call it."""
        from agent.views.overview import command_output

        run = self._run
        if state := (run.state if run else self._followed):
            return command_output(AgentPaths(self.dir, state.identity.id).folder, state)
        if run or self in _running:  # it has not opened the agent yet
            return []
        paths, loaded = self._load()
        return command_output(paths.folder, loaded.state)

    def follow(self) -> Iterator[Event]:
        """Yield the events from now on, and update `progress`, until no process runs the agent."""
        _, loaded = self._load_local()
        self._followed = loaded.state
        events = self.events((loaded.end.seq + 1) * PER_RECORD - 1)

        def applying(state: AgentState) -> Iterator[Event]:
            try:
                for event in events:
                    self._followed = state = apply(state, event)
                    yield event
            finally:
                self._followed = None

        return applying(loaded.state)

    atell = in_thread(tell)
    auntell = in_thread(untell)
    askip = in_thread(skip)
    aapprove = in_thread(approve)
    adeny = in_thread(deny)
    acommand_output = in_thread(command_output)
    aconversation = in_thread(conversation)

    async def astop(self) -> bool:
        """Stop as `stop` does, but wait for a run in this process too. Tools must not call it."""

        def is_idle() -> bool:
            return not (self in _running or self._chats.stops)

        if is_idle():
            return await in_thread(self.stop)()
        self.stop()
        return await wait_until(is_idle, 0.02)

    def _is_the_same_as(self, other: "Agent[Any]") -> bool:
        name = other._known_id or other._resume
        return other.dir == self.dir and isinstance(name, str) and name == (self.id or self._resume)

    def _runs_on_this_loop(self) -> "list[Agent[Any]]":
        """List the runs of this agent that cannot move while the calling thread waits."""
        try:
            loop = asyncio.get_running_loop()
        except RuntimeError:
            return []
        here = (run for run, its in _running.copy().items() if its is loop)
        return [run for run in here if run.dir == self.dir and run._known_id == self._paths().id]

    def _wake(self, id: str, route: Route) -> None:
        try:
            route.wake(AgentPaths(self.dir, id), self._config.settings)
        except Pause as pause:
            self._announce(f"Warning: {pause}")

    @contextmanager
    def _control(self, paths: AgentPaths | None = None) -> Iterator["RemoteControl"]:
        from agent.api.steering import MirrorControl, RemoteControl

        with self._reach(paths) as found:
            found.route.check_usable()
            wake = partial(self._wake, found.paths.id, found.route)
            disk, settings = self._backends.disk, self._config.settings
            parts = (found.paths, disk, self._redactor(), settings, self._announce, wake)
            yield MirrorControl(*parts, found.copy) if found.copy else RemoteControl(*parts)
