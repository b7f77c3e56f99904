"""Open an agent for a run: find or create it, take its lease, load it, and record the start."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AsyncExitStack, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from agent import threads
from agent.backends import Backends
from agent.errors import WRONG_PLACE, Pause, UsageError, cannot_write
from agent.memory.names import user_folder
from agent.mirror.sync import Mirror, mirror_of
from agent.mirror.workspace import restore_workspace
from agent.runtime import opening
from agent.runtime.admission import marked_as_importing, refusal
from agent.runtime.approval_prompt import Asker
from agent.runtime.event_log import EventLog, Observer
from agent.runtime.run import Run
from agent.runtime.setup import Setup
from agent.runtime.tool_loading import tools_of
from agent.runtime.unchanged import unchanged_stop
from agent.settings import Settings
from agent.state import events as ev
from agent.state.apply import replay
from agent.state.clean import Cleaner
from agent.state.model import AgentState, Stop
from agent.state.next_run import BY_A_WORKER, Role, is_stopped
from agent.state.queries import to_retry, to_retry_on_resume
from agent.stopping import STOPPED, Interrupted, StopRequest, disk_failure, paused
from agent.store.acquire import hold_lease
from agent.store.backoff import clear_backoff
from agent.store.catalog import backups_after_a_clean_stop
from agent.store.inbox import Inbox
from agent.store.layout import Home, claim_new_id
from agent.store.lease import Lease
from agent.store.ownership import check_unused, is_agent
from agent.store.recovery import Loaded, Problems, audit, for_new_agent, load
from agent.store.writer import Writer
from agent.tools.declare import Tool

# Checks what the caller gave against the stored state, if any, and its unread messages.
Prepare = Callable[[AgentState | None, Sequence[ev.Event], Cleaner], Setup]
Ended = tuple[Stop, Home | None, AgentState | None]


@dataclass
class Launch:
    dir: Path
    id: str | None  # None for a new agent that is named for the time
    prepare: Prepare
    mirror_url: str | None  # as it was given
    given: Mapping[str, Any]  # the options
    retry_failed: bool
    settings: Settings
    backends: Backends
    stop: StopRequest
    observer: Observer
    asker: Asker | None
    role: Role
    log: EventLog | None = None
    earlier: AgentState | None = None  # as it was found
    setup: Setup | None = None
    is_unchanged: bool = False

    def __post_init__(self) -> None:
        self._cleaner, self._held = Cleaner(self.settings.secrets), AsyncExitStack()
        self._is_restored = False  # the workspace, from the mirror
        self._used_mirror: Mirror | None = None

    async def run(self) -> Ended:
        try:
            async with self._held:
                stop, opened, state = await self._run()
            if self._used_mirror and self._used_mirror.lacks_required_work:
                behind = f"The mirror is behind, so other machines cannot go on with {self.id}."
                if self.role == "submit":
                    behind += f" Once it answers, use --queue --resume {self.id}."
                stop = paused(Pause("mirror", behind))
            return stop, opened, state
        except UsageError as error:  # it may quote a tools file's error, with a workspace's secret
            error.args = (self._cleaner.text(str(error)),)
            raise error from None
        except Pause as pause:
            stop = paused(pause)
        except Interrupted:
            assert self.stop.stop is not None
            stop = self.stop.stop
        except OSError as error:
            if error.errno in WRONG_PLACE:
                raise cannot_write(error) from None
            stop = disk_failure(error)
        home = Home(self.dir, self.id) if self.id else None
        return stop, home if home and home.checkpoint.exists() else None, None

    async def _run(self) -> Ended:
        setup = tools = None
        if not await self._exists():  # a new agent is checked before its folder is made
            setup = await threads.run(partial(self.prepare, None, (), self._cleaner))
            tools = await tools_of(setup, self.settings, self._held, self.stop)
            await threads.run_to_end(partial(self._claim_id, setup.state.identity.user))
        home, seconds = Home(self.dir, self.id or ""), self.settings.stayer_lease_seconds
        holding = hold_lease(home, self.backends.disk, seconds, self.stop, self._notice)
        lease = await self._held.enter_async_context(holding)
        loaded, mirror = await self._load(home, is_new=setup is not None)
        self._used_mirror = mirror
        if loaded and (refused := await self._refusal(home, loaded, lease)):
            if mirror and not loaded.problems.unrecorded:
                await mirror.send(loaded.state, loaded.end)
            return refused, home, None
        if loaded or not setup:
            setup, stop = await threads.run(partial(self._check, home, loaded))
            self.setup = setup
            if loaded and stop:
                self.is_unchanged = True
                clear_backoff(home)
                if mirror:
                    await mirror.send(loaded.state, loaded.end)
                return stop, home, loaded.state
            tools = None
        self.setup = setup
        is_marked = self.role in BY_A_WORKER and setup.tool_files
        with marked_as_importing(home) if is_marked else nullcontext():
            tools = tools or await tools_of(setup, self.settings, self._held, self.stop)
        if mirror:
            await mirror.claim()
        log = await self._open(home, lease, loaded, setup, tools)
        tools.attach(log)
        if mirror:
            await log.sync()
            mirror.announce, log.writer.check_mirror = log.notice, mirror.check_ownership
            mirror.keep_current(log.synced)
            self._held.push_async_callback(mirror.flush)
            if not loaded:
                await mirror.wait_until_created()
        run = Run(log, setup, tools, self.settings, self.backends, self.stop, self.asker)
        return await run.until_stopped(loaded.problems if loaded else Problems()), home, log.state

    async def _refusal(self, home: Home, loaded: Loaded, lease: Lease) -> Stop | None:
        if self.role not in BY_A_WORKER:
            return None
        queue = self.settings.stayer_temporal_queue if self.role == "temporal" else None
        check = partial(refusal, queue=queue, has_crashed=bool(lease.predecessor))
        return await threads.run(partial(check, home, loaded, self.backends.clock.now()))

    async def _exists(self) -> bool:
        home = Home(self.dir, self.id or "")
        if self.id:
            if await threads.run(lambda: is_agent(home, []) or is_agent(home, home.backups())):
                return True
            await threads.run(partial(check_unused, home))
        mirror = await self._mirror(home, self.mirror_url)
        if mirror and not self.id:
            await mirror.check_access()
        # An outage raises, so that it never starts the agent afresh.
        return bool(mirror and self.id and await mirror.has_the_agent())

    def _claim_id(self, user: str) -> None:
        user_folder(self.dir, user)  # refuses a name that is too like another user's
        disk, now = self.backends.disk, self.backends.clock.now()
        self.id = self.id or claim_new_id(disk, self.dir, now).id

    async def _load(self, home: Home, *, is_new: bool) -> tuple[Loaded | None, Mirror | None]:
        def load_local() -> Loaded | None:
            return load(home, None if self.role == "run" else backups_after_a_clean_stop(home))

        try:
            loaded, is_unreadable = await threads.run(load_local), False
        except UsageError:
            if self.mirror_url in (None, "off") or home.checkpoint.exists():
                raise
            loaded, is_unreadable = None, True  # what is left of a deleted folder
        url = self.mirror_url or (loaded.state.options.mirror if loaded else None)
        mirror = await self._mirror(home, url, loaded)
        is_restored = mirror and not is_new and await mirror.catch_up(loaded, self.backends.disk)
        if loaded and mirror and self.role == "temporal" and not mirror.has_a_manifest:
            raise Pause("mirror", f"The mirror {url} lacks it, and the copy here may be old.")
        if is_restored:
            clear_backoff(home)  # it has gone on elsewhere, or was queued again there
        if is_restored or is_unreadable:
            loaded = await threads.run(partial(load, home))
        if loaded and mirror:
            where = (home, loaded.state, self.given, self.backends.disk)
            for text in await threads.run_to_end(partial(restore_workspace, *where), may_wait=True):
                self._is_restored = True
                self._notice(text)
        return loaded, mirror

    def _check(self, home: Home, loaded: Loaded | None) -> tuple[Setup, Stop | None]:
        """With the last stop, if that still holds and nothing is to be written."""
        inbox = [message for _, message in Inbox(home, self.backends.disk).waiting()]
        earlier = loaded.state if loaded else None
        setup = self.prepare(earlier, list(filter(None, inbox)), self._cleaner)
        if not loaded:
            return setup, None
        self.earlier, now = earlier, self.backends.clock.now()
        audit(home, loaded)
        may_go_on = setup.chat or self.stop.lifts(loaded.state.updated_at)
        if is_stopped(loaded.state) and not may_go_on:
            return setup, replace(STOPPED, detail="It was stopped, and stays so until --resume.")
        if inbox or (self.retry_failed and to_retry(loaded.state)):
            return setup, None
        return setup, unchanged_stop(home, loaded, setup, now, attended=bool(self.asker))

    async def _open(
        self, home: Home, lease: Lease, loaded: Loaded | None, setup: Setup, tools: dict[str, Tool]
    ) -> EventLog:
        def open_log() -> EventLog:
            state = replace(setup.state, identity=replace(setup.state.identity, id=home.id))
            stored = loaded or for_new_agent(home, state)
            writer = Writer(home, self.backends.disk, lease, stored, self._notice)
            self._held.push_async_callback(threads.run_to_end, writer.close)
            log = EventLog(state, writer, self.backends.clock, self._cleaner, self.observer)
            log.record(*opening.repairs(loaded) if loaded else [ev.Snapshot(state=state)])
            log.record(*opening.end_of_work(home, state, lease, is_restored=self._is_restored))
            log.record(*setup.revision.events, opening.run_started(setup, tuple(tools)))
            if self.retry_failed:
                ahead = replay(log.state, Inbox(home, self.backends.disk).unread(log.state))
                if failed := to_retry_on_resume(ahead):
                    log.record(ev.TasksReopened(task_ids=failed))
            return log

        self.log = await threads.run_to_end(open_log)
        return self.log

    async def _mirror(
        self, home: Home, url: str | None, loaded: Loaded | None = None
    ) -> Mirror | None:
        if not url:
            return None
        moves = self.given.get("temporal") or (loaded and loaded.state.options.temporal)
        is_required, make = (
            bool(moves) or self.role == "temporal",
            self.mirror_url is not None and self.role != "temporal",
        )
        where = (home, url, self.settings, self.stop, self._notice)
        return await threads.run(lambda: mirror_of(*where, make=make, is_required=is_required))

    def _notice(self, text: str, kind: type[ev.Notice] = ev.Notice) -> None:
        self.observer(kind(text=self._cleaner.text(text), at=self.backends.clock.now()))
