"""Begin a run: find or found the agent, take its lease, load it, and open a session on it."""

from collections.abc import Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from agent import threads
from agent.api import opening
from agent.api.equip import model_of, patience_of, workspace_of
from agent.api.mcp_servers import start_servers
from agent.api.outcome import Outcome, full_outcome, outcome_of
from agent.api.setup import Arguments, Setup, must_exist, prepare
from agent.api.standing import standing_stop
from agent.backends import Backends
from agent.errors import WRONG_PLACE, Pause, UsageError
from agent.llm.prices import priced
from agent.memory.names import user_folder
from agent.mirror.sync import Mirror, mirror_of
from agent.runtime.closing import disk_trouble, paused, see_through
from agent.runtime.event_log import EventLog, Observer
from agent.runtime.logger import open_logger
from agent.runtime.session import Asker, Session
from agent.settings import Settings
from agent.state import events as ev
from agent.state.clean import Cleaner
from agent.state.model import AgentState
from agent.state.queries import to_retry
from agent.stopping import Interrupted, StopRequest
from agent.store.acquire import take_lease
from agent.store.inbox import Inbox
from agent.store.layout import Home, claim_new_id
from agent.store.lease import Lease
from agent.store.ownership import check_unused, is_agent, remove_if_empty
from agent.store.recovery import Loaded, Problems, audit, for_new_agent, load
from agent.store.writer import Writer
from agent.tools.declare import Tool
from agent.tools.outputs import Outputs
from agent.tools.toolbox import toolbox


@dataclass
class Launch:
    dir: Path
    id: str | None  # None for a new agent that is named for the time
    given: Arguments
    retry_failed: bool
    settings: Settings
    backends: Backends
    stop: StopRequest
    observer: Observer | None
    asker: Asker | None
    ledger: EventLog | None = None
    earlier: AgentState | None = None  # as it was found

    def __post_init__(self) -> None:
        self._cleaner = Cleaner(self.settings.secrets)
        self._served: list[Tool] | None = None

    async def run(self) -> Outcome:
        try:
            async with AsyncExitStack() as held:
                return await self._run(held)
        except UsageError as error:  # it may quote a tools file's error, with a workspace's secret
            raise UsageError(self._cleaner.text(str(error))) from None
        except Pause as pause:
            stop = paused(pause)
        except Interrupted:
            assert self.stop.stop is not None
            stop = self.stop.stop
        except OSError as error:
            if error.errno in WRONG_PLACE:
                raise UsageError(f"Cannot write {error.filename}: {error.strerror}.") from None
            stop = disk_trouble(error)
        home = Home(self.dir, self.id) if self.id else None
        return outcome_of(stop, home if home and home.checkpoint.exists() else None)

    async def _run(self, held: AsyncExitStack) -> Outcome:
        home, setup = await self._find_or_found(held)
        lease = await self._take(home, held)
        loaded, mirror = await self._load(home, is_new=setup is not None)
        mail = [message for _, message in Inbox(home, self.backends.disk).waiting()]
        if loaded or not setup:
            setup = await self._prepare(loaded.state if loaded else None, list(filter(None, mail)))
        if loaded:
            self.earlier = loaded.state
            audit(home, loaded)
            going_on = mail or (self.retry_failed and to_retry(loaded.state))
            attended, no_wait, now = bool(self.asker), self.given.no_wait, self.backends.clock.now()
            stop = standing_stop(home, loaded, setup, now, attended=attended, no_wait=no_wait)
            if stop and not going_on:
                if mirror:
                    await mirror.send(loaded.state, loaded.end)
                return await full_outcome(stop, home, loaded.state)
        setup = await self._with_servers(setup, held)
        if mirror:
            await mirror.claim()
        writer = Writer(home, self.backends.disk, lease, loaded or for_new_agent(home, setup.state))
        held.callback(writer.close)
        session = self._open(home, writer, setup, loaded.problems if loaded else None)
        if mirror:
            session.ledger.sync()
            mirror.announce, writer.check_elsewhere = session.ledger.notice, mirror.check_ownership
            mirror.keep_current(session.ledger.synced)
            held.push_async_callback(mirror.flush)
            if not loaded:
                await mirror.await_founding()
        stop = await see_through(session, loaded.problems if loaded else Problems())
        return await full_outcome(stop, home, session.state)

    async def _load(self, home: Home, *, is_new: bool) -> tuple[Loaded | None, Mirror | None]:
        given = self.given.options.get("mirror")
        try:
            loaded = load(home)
        except UsageError:
            if given in (None, "off") or home.checkpoint.exists():
                raise
            loaded = None  # what is left of a deleted folder
        mirror = self._mirror(home, given or (loaded.state.options.mirror if loaded else None))
        if mirror and not is_new and await mirror.catch_up(loaded, self.backends.disk):
            return load(home), mirror
        return loaded or load(home), mirror

    def _mirror(self, home: Home, url: str | None) -> Mirror | None:
        is_given = "mirror" in self.given.options
        return mirror_of(home, url, self.settings, self.stop, self._notice, make=is_given)

    def _notice(self, text: str, kind: type[ev.Notice] = ev.Notice) -> None:
        if self.observer:
            self.observer(kind(text=self._cleaner.text(text), at=self.backends.clock.now()))

    async def _prepare(self, earlier: AgentState | None, mail: Sequence[ev.Event] = ()) -> Setup:
        now = self.backends.clock.now()
        setup = prepare(self.given, earlier, mail, self.settings, self._cleaner, now)
        if not (choice := setup.choice):
            return setup
        state = setup.state
        price = partial(priced, choice.connection, setup.options, state.connection)
        connection = await threads.run(partial(price, charged=state.quirks.charged))
        return replace(setup, choice=replace(choice, connection=connection))

    async def _with_servers(self, setup: Setup, held: AsyncExitStack) -> Setup:
        if self._served is None:
            self._served = await start_servers(setup, held, self.stop, self._cleaner)
        own, named_now = [*setup.own_tools, *self._served], must_exist(self.given, setup.state)
        return replace(setup, tools=toolbox(own, setup.options.without, named_now))

    async def _find_or_found(self, held: AsyncExitStack) -> tuple[Home, Setup | None]:
        """A new agent's setup is checked before its folder is made."""
        home = Home(self.dir, self.id) if self.id else None
        if home and is_agent(home, home.backups()):
            return home, None
        if home:
            check_unused(home)
        mirror = self._mirror(home or Home(self.dir, ""), self.given.options.get("mirror"))
        if home and mirror and await mirror.has_the_agent():  # an outage must not start it afresh
            return home, None
        if mirror and not home:
            await mirror.check_access()
        setup = await self._with_servers(await self._prepare(None), held)
        user_folder(self.dir, setup.state.identity.user)  # refuses a name too like another's
        home = home or claim_new_id(self.backends.disk, self.dir, self.backends.clock.now())
        self.id = home.id
        return home, setup

    async def _take(self, home: Home, held: AsyncExitStack) -> Lease:
        self.backends.disk.make_folder(home.folder)
        held.callback(remove_if_empty, home.folder)
        lease = await take_lease(home, self.settings.stayer_lease_seconds, self.stop, self._notice)
        held.callback(lease.release)
        return lease

    def _open(self, home: Home, writer: Writer, setup: Setup, problems: Problems | None) -> Session:
        state = replace(setup.state, identity=replace(setup.state.identity, id=home.id))
        log = open_logger(home.folder, self._cleaner)
        ledger = self.ledger = EventLog(
            state, writer, self.backends.clock, self._cleaner, log, self.observer
        )
        ledger.record(*opening.repairs(state, problems) if problems else [ev.Snapshot(state=state)])
        ledger.record(*setup.revision.events, opening.run_started(setup))
        if self.retry_failed and (failed := to_retry(ledger.state)):
            ledger.record(ev.TasksReopened(task_ids=failed))
        return Session(
            home,
            self.backends,
            ledger,
            self.stop,
            workspace_of(setup, self.dir),
            Outputs(home.folder, self.backends.disk, self._cleaner),
            setup.tools,
            partial(
                model_of,
                setup.choice,
                ledger,
                self.settings,
                self.backends,
                no_wait=self.given.no_wait,
            ),
            self.asker,
            self.given.no_wait,
            patience_of(self.settings, no_wait=self.given.no_wait),
        )
