"""Begin a run: find or found the agent, take its lease, load it, and open a session on it."""

from collections.abc import Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from agent.errors import WRONG_PLACE, Pause, UsageError
from agent.memory.names import user_folder
from agent.run import opening
from agent.run.closing import disk_trouble, paused, see_through
from agent.run.equip import model_of, patience_of, workspace_of
from agent.run.holding import take_lease
from agent.run.ledger import Ledger, Observer
from agent.run.log import open_log
from agent.run.mcp_servers import start_servers
from agent.run.mirroring import Mirror, mirror_of
from agent.run.outcome import Outcome, outcome_of
from agent.run.session import Asker, Session
from agent.run.setup import Given, Setup, must_exist, prepare
from agent.run.standing import standing_stop
from agent.run.stopping import Interrupted, StopRequest
from agent.settings import Settings
from agent.state import events as ev
from agent.state.clean import Cleaner
from agent.state.model import AgentState
from agent.state.queries import to_retry
from agent.store.inbox import Inbox
from agent.store.layout import Home, claim_new_id
from agent.store.lease import Lease
from agent.store.ownership import check_unused, is_agent, remove_if_empty
from agent.store.recovery import Loaded, Trouble, audit, load, unborn
from agent.store.writer import Writer
from agent.tools.declare import Tool
from agent.tools.outputs import Outputs
from agent.tools.toolbox import toolbox
from agent.world import World


@dataclass
class Launch:
    dir: Path
    id: str | None  # None for a new agent that is named for the time
    given: Given
    retry_failed: bool
    settings: Settings
    world: World
    stop: StopRequest
    observer: Observer | None
    asker: Asker | None
    ledger: Ledger | None = None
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
        mail = [letter for _, letter in Inbox(home, self.world.disk).waiting()]
        if loaded or not setup:
            setup = self._prepare(loaded.state if loaded else None, list(filter(None, mail)))
        if loaded:
            self.earlier = loaded.state
            audit(home, loaded)
            going_on = mail or (self.retry_failed and to_retry(loaded.state))
            attended, no_wait, now = bool(self.asker), self.given.no_wait, self.world.clock.now()
            stop = standing_stop(home, loaded, setup, now, attended=attended, no_wait=no_wait)
            if stop and not going_on:
                if mirror:
                    await mirror.send(loaded.state, loaded.end)
                return outcome_of(stop, home, loaded.state)
        setup = await self._with_servers(setup, held)
        if mirror:
            await mirror.claim()
        writer = Writer(home, self.world.disk, lease, loaded or unborn(home, setup.state))
        held.callback(writer.close)
        session = self._open(home, writer, setup, loaded.trouble if loaded else None)
        if mirror:
            session.ledger.sync()
            mirror.announce, writer.check_elsewhere = session.ledger.notice, mirror.check_ownership
            mirror.keep_current(session.ledger.synced)
            held.push_async_callback(mirror.flush)
            if not loaded:
                await mirror.await_founding()
        stop = await see_through(session, loaded.trouble if loaded else Trouble())
        return outcome_of(stop, home, session.state)

    async def _load(self, home: Home, *, is_new: bool) -> tuple[Loaded | None, Mirror | None]:
        given = self.given.options.get("mirror")
        try:
            loaded = load(home)
        except UsageError:
            if given in (None, "off") or home.checkpoint.exists():
                raise
            loaded = None  # what is left of a deleted folder
        mirror = self._mirror(home, given or (loaded.state.options.mirror if loaded else None))
        if mirror and not is_new and await mirror.catch_up(loaded, self.world.disk):
            return load(home), mirror
        return loaded or load(home), mirror

    def _mirror(self, home: Home, url: str | None) -> Mirror | None:
        is_given = "mirror" in self.given.options
        return mirror_of(home, url, self.settings, self.stop, self._notice, make=is_given)

    def _notice(self, text: str, kind: type[ev.Notice] = ev.Notice) -> None:
        if self.observer:
            self.observer(kind(text=self._cleaner.text(text), at=self.world.clock.now()))

    def _prepare(self, earlier: AgentState | None, mail: Sequence[ev.Event] = ()) -> Setup:
        now = self.world.clock.now()
        return prepare(self.given, earlier, mail, self.settings, self._cleaner, now)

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
        setup = await self._with_servers(self._prepare(None), held)
        user_folder(self.dir, setup.state.identity.user)  # refuses a name too like another's
        home = home or claim_new_id(self.world.disk, self.dir, self.world.clock.now())
        self.id = home.id
        return home, setup

    async def _take(self, home: Home, held: AsyncExitStack) -> Lease:
        self.world.disk.make_folder(home.folder)
        held.callback(remove_if_empty, home.folder)
        lease = await take_lease(home, self.settings.stayer_lease_seconds, self.stop, self._notice)
        held.callback(lease.release)
        return lease

    def _open(self, home: Home, writer: Writer, setup: Setup, trouble: Trouble | None) -> Session:
        state = setup.state.but(identity=setup.state.identity.but(id=home.id))
        log = open_log(home.folder, self._cleaner)
        ledger = self.ledger = Ledger(
            state, writer, self.world.clock, self._cleaner, log, self.observer
        )
        ledger.record(*opening.repairs(state, trouble) if trouble else [ev.Snapshot(state=state)])
        ledger.record(*setup.revision.events, opening.run_started(setup))
        if self.retry_failed and (failed := to_retry(ledger.state)):
            ledger.record(ev.TasksReopened(task_ids=failed))
        return Session(
            home,
            self.world,
            ledger,
            self.stop,
            workspace_of(setup, self.dir),
            Outputs(home.folder, self.world.disk, self._cleaner),
            setup.tools,
            partial(
                model_of,
                setup.choice,
                ledger,
                self.settings,
                self.world,
                no_wait=self.given.no_wait,
            ),
            self.asker,
            self.given.no_wait,
            patience_of(self.settings, no_wait=self.given.no_wait),
        )
