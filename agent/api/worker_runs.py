"""Run a worker's agents until each has to wait, contain what goes wrong, and pace the retries."""

import asyncio
import math
import signal
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any

from agent.api.agent import Agent
from agent.api.callbacks import Observer, logging_failure
from agent.api.results import Outcome
from agent.api.run import Run
from agent.api.setup import not_found
from agent.common import threads
from agent.common.containment import call_back, describe
from agent.common.errors import Pause, UsageError
from agent.common.redaction import Redactor
from agent.common.settings import Settings
from agent.llm.providers import MOCK
from agent.llm.retries import SharedBackoff, SharedBackoffs
from agent.state.describe import worker_notice_in
from agent.state.events import Event
from agent.state.readiness import NextRun, Role
from agent.state.stopping import StopRequest
from agent.store.catalog import next_run_in_store, user_of
from agent.store.inbox import Backoff, read_backoff, write_backoff
from agent.store.layout import AgentPaths
from agent.store.mirror_files import latest_manifest

DRAIN_SECONDS = 30  # for a tool to finish after the first signal
SUSPECT_CRASHES = 2  # one may be a kill from outside, and three hold a call for approval
LONGEST_SECONDS = 300  # for which a suspect waits for the others to end, or they for it
SHORTEST_POLL = 1  # in seconds; between the two, a poll comes after a tenth of the wait so far
LONGEST_POLL = 30
_NOT_PER_AGENT = ("goal", "plan", "resume", "id", "dir", "no_wait", "temporal", "mirror")
Keywords = Mapping[str, Any]
PerAgent = Callable[[str, str], Keywords | Awaitable[Keywords]]


@dataclass
class Runner:
    """A runner runs the agents that a scheduler hands it, be that the folder's or Temporal's."""

    dir: Path
    queue: str | None  # Temporal's, or None for the folder's own workers
    concurrency: int
    settings: Settings
    keywords: Keywords
    per_agent: PerAgent | None
    on_outcome: Callable[[Outcome], object] | None
    on_notice: Callable[[str], object] | None

    def __post_init__(self) -> None:
        self.stop = StopRequest()  # of the worker itself
        self.running: set[StopRequest] = set()
        self._backends = replace(Agent._backends, backoffs=SharedBackoffs(SharedBackoff))
        self._quarantine = Quarantine()
        self._last_reported: dict[str, str] = {}  # of agents that could not be opened

    def drain(self, signal_number: int = signal.SIGINT) -> None:
        """Queue the running agents again, from any thread. A second call cuts off their tools."""
        self.stop.by_signal(signal_number)
        for stop in self.running.copy():
            stop.by_worker(DRAIN_SECONDS if self.stop.signals == 1 else 0)

    def look(self, id: str, *, if_unreadable: NextRun) -> tuple[NextRun, Backoff]:
        """Read when this worker is to run the agent next. It blocks."""
        paths = AgentPaths(self.dir, id)
        try:
            planned = next_run_in_store(paths)
        except Exception:  # opening it repairs the damage, or names it
            return if_unreadable, read_backoff(paths)
        return planned if planned.is_on(self.queue) else NextRun(), read_backoff(paths)

    async def run(self, id: str, others_wait: Callable[[], bool]) -> bool:
        """Run an agent until it has to wait. Returns whether the local copy is now current."""
        paths, quarantine = AgentPaths(self.dir, id), self._quarantine
        self.running.add(stop := StopRequest(lambda: quarantine.is_waited_for or others_wait()))
        try:
            backoff = await threads.run_to_end(partial(read_backoff, paths))
            crashes = 0 if backoff.holds(datetime.now(UTC)) else backoff.crashes
            async with quarantine.admitted(crashes, stop):
                return not self.stop.signals and await self._run(paths, stop)
        finally:
            self.running.remove(stop)

    async def announce(self, source: str) -> None:
        await self.notice(f"Running the agents of {source}, {self.concurrency} at a time.")

    async def notice(self, text: str) -> None:
        await _call(self.on_notice, Redactor(self.settings.secrets).text(text))

    async def _run(self, paths: AgentPaths, stop: StopRequest) -> bool:
        run, settings = None, self.settings
        try:
            keywords = await self._keywords_for(paths)
            agent = await threads.run(partial(Agent, id=paths.id, dir=self.dir, **keywords))
            observer = partial(self._observe, paths.id, agent._config.on_event)
            role: Role = "worker" if self.queue is None else "temporal"
            config = replace(
                agent._config, role=role, queue=self.queue, no_wait=True, on_event=observer
            )
            run, settings = Run(config, self._backends, stop, agent._failures), config.settings
            outcome = await run.run(paths.id, resume=False)
        except Pause as pause:
            outcome = Outcome("paused", pause.reason, str(pause), pause.exit_code, paths.id)
        except Exception as error:
            cause = str(error) if isinstance(error, UsageError) else f"{describe(error)}."
            cause = Redactor(settings.secrets).text(cause)
            outcome = Outcome("paused", "error", cause, 2, paths.id)
        state = run.state if run else None
        is_refused = outcome.exit_code in (2, 3) and not (state or (run and run.is_unchanged))
        cause = outcome.detail
        if is_refused or outcome.status == "crashed" or outcome.reason == "mcp":
            outcome = await threads.run(partial(_backed_off, paths, outcome))
        await self._report(paths.id, outcome, cause, was_opened=state is not None)
        if state and state.connection == MOCK and outcome.status == "completed":
            await self.notice(f"No language model worked on {paths.id}: its provider is the mock.")
        return outcome.reason not in ("held", "mirror", "disk", "backoff")

    def _observe(self, id: str, own: Observer | None, event: Event) -> object:
        async def pass_on(text: str) -> None:
            await self.notice(f"{id}: {text}")
            if own:
                await call_back(own, event)

        return pass_on(text) if (text := worker_notice_in(event)) else own and own(event)

    async def _keywords_for(self, paths: AgentPaths) -> Keywords:
        if not self.per_agent:
            return self.keywords
        user = await threads.run(partial(self._user_of, paths))
        own = await call_back(self.per_agent, paths.id, user, may_block=True)
        if not isinstance(own, Mapping):
            raise UsageError("per_agent must return a dict of the keywords of Agent.")
        if refused := [name for name in _NOT_PER_AGENT if name in own]:
            raise UsageError(f"per_agent cannot give {', '.join(refused)}.")
        return {**self.keywords, **own}

    def _user_of(self, paths: AgentPaths) -> str:
        user = user_of(paths)
        if user is None and (url := self.keywords.get("mirror")):
            manifest = latest_manifest(self.settings, url, paths.id)
            user = manifest.summary.user if manifest else None
        if user is None:
            raise not_found(self.dir)
        return user

    async def _report(self, id: str, outcome: Outcome, cause: str, *, was_opened: bool) -> None:
        """Call `on_outcome`, but not for a time slice's end, a poll, or the same trouble again."""
        is_news = was_opened and outcome.reason != "queued"
        if was_opened:
            self._last_reported.pop(id, None)
        elif outcome.reason in ("backoff", "mirror", "disk"):
            is_news, self._last_reported[id] = self._last_reported.get(id) != cause, cause
        if is_news:
            await _call(self.on_outcome, replace(outcome, id=id))


class Quarantine:
    """This runs an agent alone once it has been in two crashes, so a third is surely its own.

    All of a worker's agents die together, and nothing shows whose tool was at fault.
    """

    def __init__(self) -> None:
        self._waiting = self._running = 0
        self._closed_until = 0.0
        self._entrance, self._one_suspect = asyncio.Lock(), asyncio.Lock()

    @property
    def is_waited_for(self) -> bool:
        """Return whether a run is waiting for those in progress to end."""
        return self._waiting > 0

    @asynccontextmanager
    async def admitted(self, crashes: int, stop: StopRequest) -> AsyncIterator[None]:
        """Wait until an agent with this many crashes in a row may run, or the worker is ending."""
        is_suspect = crashes >= SUSPECT_CRASHES
        async with AsyncExitStack() as held:
            self._waiting += 1
            try:
                if is_suspect:
                    await held.enter_async_context(self._one_suspect)
                async with self._entrance:
                    await self._wait(stop, is_suspect=is_suspect)
            finally:
                self._waiting -= 1
            self._running += 1
            if is_suspect:
                self._closed_until = time.monotonic() + LONGEST_SECONDS
            try:
                yield
            finally:
                self._running -= 1
                if is_suspect:
                    self._closed_until = 0

    async def _wait(self, stop: StopRequest, *, is_suspect: bool) -> None:
        deadline = time.monotonic() + LONGEST_SECONDS
        while self._running and not stop.stop:
            if time.monotonic() >= (deadline if is_suspect else self._closed_until):
                break
            await asyncio.sleep(0.1)


@dataclass(frozen=True, slots=True)
class Pacing:
    """Pacing times the last attempt at an agent, so that a stuck one is not opened in a loop."""

    began: float = 0  # in seconds since the epoch
    ended: float = 0
    progress: float = -1
    waiting_since: float = 0  # the end of the last attempt that made progress

    def after(self, began: float, ended: float, planned: NextRun) -> "Pacing":
        since = self.waiting_since if planned.progress == self.progress else ended
        return Pacing(began, ended, planned.progress, since)

    def due(self, planned: NextRun, backoff: Backoff) -> float | None:
        if not planned.is_planned or backoff.has_given_up:
            return None
        at = planned.at.timestamp() if planned.at else math.inf
        interval = (self.ended - self.waiting_since) / 10
        poll = self.ended + min(max(interval, SHORTEST_POLL), LONGEST_POLL)
        if at <= self.began:  # it was due at the last attempt too
            at = poll
        elif planned.polls:
            at = min(at, poll)
        return max(at, backoff.until.timestamp()) if backoff.until else at


def _backed_off(paths: AgentPaths, outcome: Outcome) -> Outcome:
    earlier, now = read_backoff(paths), datetime.now(UTC)
    after = earlier.after_crash if outcome.status == "crashed" else earlier.after_error
    write_backoff(paths, backoff := after(outcome.detail, now))
    if not backoff.cause:
        return outcome
    return replace(outcome, status="paused", reason="backoff", detail=backoff.detail)


async def _call(callback: Callable[[Any], object] | None, value: object) -> None:
    if callback:
        with logging_failure("callback_failed"):
            await call_back(callback, value)
