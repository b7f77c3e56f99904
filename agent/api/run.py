"""Carry out one call of `Agent.arun`: choose, check, open and run the agent, and notify."""

from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path

from agent.api.branching import name_taken, new_branch, remarks_on, reserved
from agent.api.callbacks import Delivery, announcer, ask
from agent.api.config import Config
from agent.api.notify import FailureNotifier, Notifier, RunNotifier
from agent.api.results import Outcome, outcome_of
from agent.api.setup import prepare
from agent.common import threads
from agent.common.errors import WRONG_PLACE, Pause, UsageError, cannot_write
from agent.common.redaction import Redactor
from agent.llm.interface import Backends
from agent.memory.records import user_folder, user_name
from agent.runtime import opening
from agent.runtime.event_log import EventLog
from agent.runtime.opening import OpenAgent, open_agent
from agent.runtime.run import Runtime
from agent.runtime.setup import OfferedTools, Setup, tools_of
from agent.state import events as ev
from agent.state.apply import replay
from agent.state.model import AgentState, Stop
from agent.state.options import Branch, Options
from agent.state.queries import to_retry, to_retry_on_resume
from agent.state.readiness import BY_A_WORKER, is_stopped
from agent.state.stopping import STOPPED, Interrupted, StopRequest, disk_failure, paused
from agent.store import catalog
from agent.store.checkpoint import Loaded, Problems, audit
from agent.store.inbox import Inbox, clear_backoff
from agent.store.layout import AgentPaths, claim_new_id
from agent.store.mirror import Mirror
from agent.store.mirror_files import summaries
from agent.store.ownership import check_unused, is_agent
from agent.workspace.worktree import Worktree


class Run:
    """A run has `dir` if it is a turn of a chat, which is kept apart from the agents."""

    def __init__(
        self,
        config: Config,
        backends: Backends,
        stop: StopRequest,
        failures: FailureNotifier,
        dir: Path | None = None,
    ) -> None:
        self.id: str | None = None
        self.is_unchanged = False  # whether it ended with the agent's last stop, which still holds
        self._dir, self._redactor = dir or config.dir, Redactor(config.settings.secrets)
        self._config, self._backends, self._stop, self._failures = config, backends, stop, failures
        self._delivery = Delivery(config.on_event, lambda: self._log and self._log.logger)
        self._notifier = RunNotifier(self._delivery, lambda: self.state, bool(config.on_request))
        self._announce = announcer(self._notifier, self._redactor, backends.clock)
        self._earlier: AgentState | None = None  # as it was found
        self._setup: Setup | None = None
        self._log: EventLog | None = None
        self._new_branch: Branch | None = None

    @property
    def state(self) -> AgentState | None:
        """Return the agent's state, or None if it has not been opened for writing."""
        return self._log.state if self._log else None

    @property
    def options(self) -> Options | None:
        return self._setup.options if self._setup else None

    async def run(self, id: str | None, resume: str | bool) -> Outcome:
        self._stop.note_start()
        self.id, self._stop.is_a_resume = id, bool(resume)
        return await threads.cancelled_once(self._run_and_notify(resume))

    async def _run_and_notify(self, resume: str | bool) -> Outcome:
        try:
            outcome = await self._choose_and_run(resume)
        except Exception as error:
            await self._notify(self._failures.send_error, error)
            raise
        else:
            await self._notify_if_unrecorded(outcome)
            return outcome
        finally:
            await self._delivery.finish(self._stop)

    async def _choose_and_run(self, resume: str | bool) -> Outcome:
        config = self._config
        if resume and not self.id:
            chosen = await threads.run(partial(_which_to_resume, resume, config))
            if isinstance(chosen, Outcome):
                return chosen
            self.id = chosen
        if config.notify:  # in a thread, since importing Apprise is slow
            self._notifier.sender = await threads.run(partial(Notifier, config.notify))
        stop, state = await self._until_stopped()
        output_type = self._setup.output_type if self._setup else None
        outcome = await threads.run(partial(outcome_of, stop, self._paths, state, output_type))
        await self._notifier.close(outcome, self._earlier)
        return outcome

    @property
    def _paths(self) -> AgentPaths:
        return AgentPaths(self._dir, self.id or "")

    async def _until_stopped(self) -> tuple[Stop, AgentState | None]:
        """Return the stop and, unless the agent could not be run, the state that it is left in."""
        try:
            return await self._open_and_run()
        except UsageError as error:  # it may quote a tools file's error, with a workspace's secret
            error.args = (self._redactor.text(str(error)),)
            raise error from None
        except Pause as pause:
            return paused(pause), None
        except Interrupted:
            assert self._stop.stop is not None
            return self._stop.stop, None
        except OSError as error:
            if error.errno in WRONG_PLACE:
                raise cannot_write(error) from None
            return disk_failure(error), None

    async def _open_and_run(self) -> tuple[Stop, AgentState | None]:
        config, tools = self._config, None
        async with AsyncExitStack() as held:
            if is_new := not await self._exists():  # it is checked before its folder is made
                setup = await threads.run(partial(self._prepare, None))
                if not setup.options.worktree:  # or its MCP servers would start in the checkout
                    tools = await tools_of(setup, held, self._stop, self._backends.clock)
                await threads.run_to_end(partial(self._claim_id, setup), may_wait=True)
            where = (self._paths, config.settings, self._backends, self._announce, self._stop)
            opened = open_agent(*where, given=config.options, role=config.role, is_new=is_new)
            agent = await held.enter_async_context(opened)
            if agent.found and (stop := await self._why_not_to_run(agent, agent.found)):
                state = self._earlier if self.is_unchanged else None
            else:
                stop = await self._run(agent, None if agent.found else tools)
                state = self.state
        if agent.mirror and agent.mirror.lacks_required_work:
            behind = f"The mirror is behind, so other machines cannot go on with {self.id}."
            if config.role == "submit":
                behind += f" Once it answers, use --queue --resume {self.id}."
            stop = paused(Pause("mirror", behind))
        return stop, state

    async def _exists(self) -> bool:
        paths, config = self._paths, self._config
        if self.id:
            if await threads.run(partial(is_agent, paths)):
                return True
            await threads.run(partial(check_unused, paths))
        if (url := config.options.get("mirror")) in (None, "off"):
            return False
        where = (paths, url, config.settings, self._stop, self._announce)
        mirror = await threads.run(lambda: Mirror(*where, make=config.queue is None))
        if not self.id:
            await mirror.check_access()
        # An outage raises, so that it never starts the agent afresh.
        return bool(self.id and await mirror.has_the_agent())

    def _prepare(self, earlier: AgentState | None, inbox: Sequence[ev.Event] = ()) -> Setup:
        self._setup = prepare(self._config, self._backends.clock, earlier, inbox, self._redactor)
        self._earlier = earlier
        return self._setup

    def _claim_id(self, setup: Setup) -> None:
        user_folder(self._dir, setup.state.identity.user)  # refuses one too like another user's
        disk, now = self._backends.disk, self._backends.clock.now()
        branch = new_branch(setup) if setup.options.worktree else None

        def claim_branch(id: str) -> bool:
            self._new_branch = branch and reserved(branch, AgentPaths(self._dir, id), branch.base)
            return not branch or bool(self._new_branch)

        if self.id and not claim_branch(self.id):
            raise name_taken(self.id)
        self.id = self.id or claim_new_id(disk, self._dir, now, claim_branch).id

    def _prepare_in_a_worktree(self, agent: OpenAgent, setup: Setup) -> Setup:
        """Make a new agent's worktree, which goes again if the agent is never stored."""
        if not self._new_branch:  # an earlier start was killed before its first record
            self._claim_id(setup)
        branch = self._new_branch
        assert branch
        worktree = Worktree(branch)

        def remove_if_unused() -> None:
            if not (is_agent(agent.paths) or any(worktree.uncommitted())):
                worktree.remove(with_branch=True)

        agent.held.push_async_callback(threads.run_to_end, remove_if_unused)
        worktree.make()
        given = replace(
            self._config, options=self._config.options | {"branch": branch.model_dump()}
        )
        self._setup = prepare(given, self._backends.clock, None, (), self._redactor)
        self._setup.remarks.extend(remarks_on(worktree, self._setup))
        return self._setup

    async def _why_not_to_run(self, agent: OpenAgent, loaded: Loaded) -> Stop | None:
        """Check a stored agent. Return a stop if it is to be left as it is."""
        config, stop = self._config, None
        if agent.mirror:
            await agent.restore_workspace(config.options)
        if config.role in BY_A_WORKER:
            now, has_crashed = self._backends.clock.now(), bool(agent.lease.predecessor)
            check = partial(opening.refusal, queue=config.queue, has_crashed=has_crashed)
            stop = await threads.run(partial(check, agent.paths, loaded, now))
            if stop and loaded.problems.unrecorded:  # the mirror is not to get a damaged copy
                return stop
        if not stop:
            await agent.restore_worktree()
        if not stop and (stop := await threads.run(partial(self._stop_that_holds, loaded))):
            self.is_unchanged = True
            clear_backoff(agent.paths)
        if stop and agent.mirror:
            await agent.mirror.send(loaded.state, loaded.end)
        return stop

    def _stop_that_holds(self, loaded: Loaded) -> Stop | None:
        """Check the options, and return the last stop if nothing has changed that could lift it."""
        paths, state, config = self._paths, loaded.state, self._config
        inbox = [message for _, message in Inbox(paths, self._backends.disk).waiting()]
        setup = self._prepare(state, list(filter(None, inbox)))
        now = self._backends.clock.now()
        audit(paths, loaded)
        if is_stopped(state) and not (config.chat or self._stop.lifts(state.updated_at)):
            if state.stop and state.stop.reason == "safety":
                return state.stop
            return replace(STOPPED, detail="It was stopped, and stays so until --resume.")
        if inbox or (self._stop.is_a_resume and to_retry(state)):
            return None
        return opening.unchanged_stop(paths, loaded, setup, now, attended=bool(config.on_request))

    async def _run(self, agent: OpenAgent, tools: OfferedTools | None) -> Stop:
        config, mirror = self._config, agent.mirror
        setup = self._setup or await threads.run(partial(self._prepare, None))
        if setup.options.worktree and not setup.options.branch:
            making = partial(self._prepare_in_a_worktree, agent, setup)
            setup = await threads.run_to_end(making, may_wait=True)
        if tools is None:
            is_marked = config.role in BY_A_WORKER and setup.tool_files
            with opening.marked_as_importing(agent.paths) if is_marked else nullcontext():
                tools = await tools_of(setup, agent.held, self._stop, self._backends.clock)
        log = await agent.open_log(setup.state, self._redactor, self._notifier)
        await threads.run_to_end(partial(self._record_start, log, setup, tuple(tools)))
        self._log = log
        tools.attach(log)
        if mirror:
            await log.sync()
            mirror.announce, log.writer.check_mirror = log.notice, mirror.check_ownership
            mirror.keep_current(log.synced)
            agent.held.push_async_callback(mirror.flush)
            if not agent.found:
                await mirror.wait_until_created()
        asker = partial(ask, config.on_request, self._delivery.warn) if config.on_request else None
        runtime = Runtime(log, setup, tools, self._backends, self._stop, asker)
        return await runtime.until_stopped(agent.found.problems if agent.found else Problems())

    def _record_start(self, log: EventLog, setup: Setup, tool_names: tuple[str, ...]) -> None:
        log.record(*setup.revision.events, opening.run_started(setup, tool_names))
        if self._stop.is_a_resume:
            ahead = replay(log.state, Inbox(self._paths, self._backends.disk).unread(log.state))
            if failed := to_retry_on_resume(ahead):
                log.record(ev.TasksReopened(task_ids=failed))

    async def _notify_if_unrecorded(self, outcome: Outcome) -> None:
        """Notify of a pause that is not in the agent's journal, which `RunNotifier` misses."""
        last_stop = self._earlier and self._earlier.stop
        if self.state or (last_stop and last_stop.reason == outcome.reason):
            if self._config.notify:
                await threads.run(self._failures.clear)
        elif outcome.status == "paused" and outcome.reason not in ("held", "queued"):
            await self._notify(self._failures.send, f"paused ({outcome.reason})", outcome.detail)

    async def _notify(self, send: Callable[..., None], *arguments: object) -> None:
        notices: list[str] = []
        if self._config.notify:
            await threads.run(partial(send, *arguments, notices.append))
        for text in notices:
            self._announce(text)


def _which_to_resume(part: str | bool, given: Config) -> str | Outcome:
    """Return the agent's id, or the outcome that says why none is resumed."""
    dir, mirror, user = given.dir, given.options.get("mirror"), given.user
    if isinstance(part, str) and not mirror:
        return catalog.find_by_part(dir, part, user_name(user)).id
    try:
        agents = summaries(given.settings, dir, mirror)
    except (Pause, UsageError) as error:  # a local copy can go on without the mirror
        agents = catalog.summaries(dir)
        if not _is_here(part, [one.id for one in agents], dir, mirror):
            if isinstance(error, UsageError):
                raise
            return Outcome("paused", error.reason, str(error), error.exit_code)
    if isinstance(part, str):
        users = {one.id: one.user for one in agents}
        return catalog.choose(users, part, f"{dir} or the mirror", user_name(user))
    if not (agents := catalog.of_user(agents, name := None if user is None else user_name(user))):
        whose = f" of {name}" if name else ""
        return Outcome("completed", "nothing", f"There is no agent{whose} in {dir}.", 0)
    others = [f"{one.id} ({one.status})" for one in agents[1:] if one.status != "completed"]
    if agents[0].status == "completed" and others:
        detail = (
            f"The latest agent, {agents[0].id}, is complete. These are not: "
            f"{', '.join(others)}. Name one with --resume ID."
        )
        return Outcome("paused", "choice", detail, 3)
    return agents[0].id


def _is_here(part: str | bool, names: list[str], dir: Path, mirror: str | None) -> bool:
    if isinstance(part, str):
        return any(catalog.is_short_for(part, name) for name in names)
    latest = catalog.must_load(AgentPaths(dir, names[0])) if names else None
    return bool(latest and latest.state.options.mirror == mirror)
