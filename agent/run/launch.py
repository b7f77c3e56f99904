"""Begin a run: find or found the agent, take its lease, load it, and open a session on it."""

import asyncio
from collections.abc import Sequence
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from agent.errors import WRONG_PLACE, Pause, UsageError
from agent.memory.names import user_folder
from agent.run import opening
from agent.run.closing import disk_trouble, paused, see_through
from agent.run.equip import model_of, workspace_of
from agent.run.ledger import Ledger, Observer
from agent.run.log import open_log
from agent.run.mcp_servers import start_servers
from agent.run.outcome import Outcome, outcome_of
from agent.run.session import Asker, Session
from agent.run.setup import Given, Setup, prepare
from agent.run.stopping import Interrupted, StopRequest
from agent.settings import Settings
from agent.state import events as ev
from agent.state.clean import Cleaner
from agent.state.model import AgentState, Stop
from agent.state.queries import is_finished, live_jobs, to_retry, wake_at
from agent.store.catalog import is_agent
from agent.store.inbox import Inbox
from agent.store.layout import Home, claim_new_id
from agent.store.lease import Lease
from agent.store.recovery import Loaded, Trouble, audit, load, unborn
from agent.store.writer import Writer
from agent.tools.declare import Tool
from agent.tools.jobs import JobFolder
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
        loaded = load(home)
        mail = [letter for _, letter in Inbox(home, self.world.disk).waiting()]
        if loaded or not setup:
            setup = self._prepare(loaded.state if loaded else None, list(filter(None, mail)))
        if loaded:
            self.earlier = loaded.state
            audit(home, loaded)
            if not mail and (stop := self._standing_stop(home, loaded, setup)):
                return outcome_of(stop, home, loaded.state)
        setup = await self._with_servers(setup, held)
        writer = Writer(home, self.world.disk, lease, loaded or unborn(home, setup.state))
        held.callback(writer.close)
        session = self._open(home, writer, setup, loaded.trouble if loaded else None)
        stop = await see_through(session, loaded.trouble if loaded else Trouble())
        return outcome_of(stop, home, session.state)

    def _prepare(self, earlier: AgentState | None, mail: Sequence[ev.Event] = ()) -> Setup:
        now = self.world.clock.now()
        return prepare(self.given, earlier, mail, self.settings, self._cleaner, now)

    async def _with_servers(self, setup: Setup, held: AsyncExitStack) -> Setup:
        if self._served is None:
            self._served = await start_servers(setup, held, self.stop, self._cleaner)
        own, named_now = [*setup.own_tools, *self._served], self.given.options.get("without", ())
        return replace(setup, tools=toolbox(own, setup.options.without, named_now))

    async def _find_or_found(self, held: AsyncExitStack) -> tuple[Home, Setup | None]:
        """A new agent's setup is checked before its folder is made."""
        home = Home(self.dir, self.id) if self.id else None
        if home and (home.journal.is_dir() or home.checkpoint.exists() or home.backups()):
            if not is_agent(home, home.backups()):
                raise UsageError(f"{home.checkpoint} is not Stayer's. Choose another --id.")
            return home, None
        setup = await self._with_servers(self._prepare(None), held)
        user_folder(self.dir, setup.state.identity.user)  # refuses a name too like another's
        home = home or claim_new_id(self.world.disk, self.dir, self.world.clock.now())
        self.id = home.id
        return home, setup

    async def _take(self, home: Home, held: AsyncExitStack) -> Lease:
        self.world.disk.make_folder(home.folder)
        held.callback(_remove_if_empty, home.folder)
        lease = Lease(home, self.settings.stayer_lease_seconds)
        announced = False
        while not lease.try_to_take():
            self.stop.check()
            if lease.watched and self.observer and not announced:
                announced = True
                text = f"Held by {lease.watched}; watching it for {lease.watched.duration:g} s."
                self.observer(ev.Notice(text=text, at=self.world.clock.now()))
            await asyncio.sleep(0.05)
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
        )

    def _standing_stop(self, home: Home, loaded: Loaded, setup: Setup) -> Stop | None:
        """An agent that cannot go on is left byte for byte as it is, however often it is asked."""
        state, trouble, stop = loaded.state, loaded.trouble, loaded.state.stop
        untouched = loaded.settled and not (trouble.faults or trouble.remarks)
        if not (stop and untouched and setup.options == state.options) or setup.revision.events:
            return None
        other_model = setup.choice and setup.choice.connection != state.connection
        if (self.retry_failed and to_retry(state)) or other_model:
            return None
        due, jobs = wake_at(state), [JobFolder(home.folder, job) for job in live_jobs(state)]
        asleep = (due is None or due > self.world.clock.now()) and all(
            job.is_running for job in jobs
        )
        stands = {
            "done": is_finished(state) and (home.folder / "report.md").exists(),
            "task": state.cycle.next_at is None,
            "approval": self.asker is None and asleep,
            "question": self.asker is None and asleep,
            "budget": asleep,
        }
        if stop.status == "sleeping":
            return stop if self.given.no_wait and asleep and (due or jobs) else None
        return stop if stands.get(stop.reason) else None


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()
