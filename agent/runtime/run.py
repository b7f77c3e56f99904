"""One run of an opened agent: wire up its parts, run the loop, and store how it stopped."""

import asyncio
import math
from contextlib import suppress
from dataclasses import replace

from agent.common import threads
from agent.common.errors import Pause
from agent.common.tracing import span
from agent.jobs.runner import JobRunner, is_running
from agent.llm.interface import Backends
from agent.runtime.decisions.approvals import no_longer_needed
from agent.runtime.event_log import EventLog
from agent.runtime.loop import Loop
from agent.runtime.performers import FilePerformer, Performers
from agent.runtime.performers.commands import BackgroundPerformer, CommandPerformer
from agent.runtime.performers.model import PromptSources, Requests, RunModel
from agent.runtime.performers.protection import Protection
from agent.runtime.performers.snapshots import Snapshots
from agent.runtime.performers.steps import PlanPerformer, StepPerformer
from agent.runtime.performers.tools import ToolPerformer
from agent.runtime.setup import Setup, sandbox_of, workspace_of
from agent.runtime.waiting import Asker, InboxReader, NotReadyError, Waiter
from agent.state import events as ev
from agent.state.attempt import Job
from agent.state.describe import doubts_of
from agent.state.model import AgentState, Stop
from agent.state.queries import is_finished, live_jobs
from agent.state.readiness import QUEUED, has_ended
from agent.state.stopping import GRACE_SECONDS, Interrupted, StopRequest, disk_failure, paused
from agent.store.checkpoint import Problems
from agent.store.inbox import clear_backoff
from agent.tools.context import Outputs
from agent.tools.declare import Tool


class Runtime:
    def __init__(
        self,
        log: EventLog,
        setup: Setup,
        tools: dict[str, Tool],
        backends: Backends,
        stop: StopRequest,
        asker: Asker | None,
    ) -> None:
        settings = setup.given.settings
        home, disk, clock = log.writer.home, backends.disk, backends.clock
        waiter = Waiter(log, stop, clock, no_wait=setup.given.no_wait)
        workspace, outputs = workspace_of(setup), Outputs(home.folder, disk, log.redactor)
        retry = min(
            settings.stayer_retry_seconds, GRACE_SECONDS if setup.given.no_wait else math.inf
        )
        self._log, self._stop, self._folder = log, stop, home.folder
        self._is_queueing = setup.given.role == "submit"
        self._setup = setup
        self._protection, self._snapshots = (
            Protection(log, setup),
            Snapshots(log, stop),
        )
        guards, sandbox = (self._protection, self._snapshots), sandbox_of(setup)
        self._jobs = JobRunner(
            home.folder,
            workspace.root,
            sandbox,
            disk,
            log.redactor,
            retry,
            log.notice,
            _own_keys(log.state),
            clock,
        )
        self._model = RunModel(log, waiter, setup.choice, settings, retry, backends)
        self._files = FilePerformer(log, waiter, workspace, self._snapshots)
        sources = PromptSources(log, workspace, setup.given.dir, disk, setup.reranker)
        requests = Requests(log, self._model, sources, outputs)
        performers = Performers(
            log,
            StepPerformer(
                log,
                clock,
                self._model,
                requests,
                sources,
                tools,
                outputs,
                setup.output_type,
                setup.given.chat,
            ),
            PlanPerformer(log, clock, requests, sources, tools),
            ToolPerformer(
                log, waiter, tools, workspace, outputs, *guards, setup.given.deps, setup.output_type
            ),
            CommandPerformer(log, waiter, self._jobs, outputs, *guards),
            BackgroundPerformer(log, waiter, self._jobs, outputs, home.folder),
            self._files,
            *guards,
        )
        self._inbox = InboxReader(log, stop)
        self._loop = Loop(log, waiter, self._inbox, performers, tools, asker)

    async def until_stopped(self, problems: Problems) -> Stop:
        state = self._log.state
        provider = {"gen_ai.provider.name": state.connection and state.connection.provider}
        with span("invoke_agent", name := state.identity.id, provider, agent_id=name) as current:
            stop = await self._run_and_close(problems)
            current.set({"stayer.status": stop.status, "stayer.reason": stop.reason})
            if stop.status in ("failed", "crashed"):
                current.fail(stop.reason)
            return stop

    async def _run_and_close(self, problems: Problems) -> Stop:
        try:
            stop = await self._until_it_stops(problems)
            is_over = stop.status == "crashed" or has_ended(replace(self._log.state, stop=stop))
            if self._stop.is_by_user and not is_over:
                stop = await self._interrupted()  # or a worker would go on with it
            await self._store(stop)
        except OSError as error:
            stop, recorded = disk_failure(error), self._log.state.stop
            if recorded and recorded.reason == "stopped":  # a worker would retry after a pause
                stop = replace(recorded, detail=stop.detail)
            with suppress(OSError):
                await self._log.salvage(ev.Stopped(stop=stop))
                await self._log.checkpoint()
        finally:
            ended = self._log.state.stop
            await self._jobs.close(is_done=ended is not None and ended.status == "completed")
            await self._model.close()
        return stop

    async def _until_it_stops(self, problems: Problems) -> Stop:
        log = self._log
        try:
            await log.write(lambda: log.writer.keep_damaged_files(problems))
            await log.checkpoint()  # so that the last stop's is never taken for a current one
            await log.write(log.writer.tidy)
            await self._protection.begin()
            log.record(*no_longer_needed(log.state))
            if doubts := self._accepted_doubts():
                log.record(ev.DoubtsAccepted(doubts=tuple(doubts)))
            if self._setup.given.ask_ahead:
                await self._loop.ask_ahead()
            if self._is_queueing:
                await self._inbox.read()
                if log.state.options.mirror_files:  # for a worker that lacks the workspace
                    await self._snapshots.begin()
                return QUEUED
            return await self._loop.run()
        except Pause as pause:
            if pause.reason == "held":  # the agent is another's now, so nothing more is written
                raise
            background = [one.job for one in log.state.background if not one.ended]
            return await self._naming_the_running(paused(pause), background)
        except NotReadyError as waiting:
            return waiting.stop
        except Interrupted:
            return await self._interrupted()
        except asyncio.CancelledError:
            await self._store(Stop(status="interrupted", reason="cancelled", exit_code=130))
            raise
        except OSError:
            raise
        except Exception as error:
            log.logger.error("bug", exc_info=True)
            detail = f"A bug in Stayer: {error!r}. The traceback is in {self._folder}/log.jsonl."
            return Stop(
                status="crashed", reason="bug", detail=log.redactor.text(detail), exit_code=70
            )

    def _accepted_doubts(self) -> list[str]:
        """An earlier release may have completed the agent in spite of some, and that stands."""
        stored, state = self._setup.state, self._log.state
        if self._setup.given.accept_changes and is_finished(state):
            return doubts_of(state)
        return doubts_of(stored) if stored.stop and stored.stop.status == "completed" else []

    async def _interrupted(self) -> Stop:
        stop, jobs = self._stop.stop, live_jobs(self._log.state)
        assert stop is not None
        if self._stop.ends_commands:
            await self._jobs.cancel(jobs)
        if self._stop.ends_commands or stop == QUEUED:
            return stop
        return await self._naming_the_running(stop, jobs)

    async def _naming_the_running(self, stop: Stop, jobs: list[Job]) -> Stop:
        running = await threads.run(lambda: sum(is_running(self._folder, job) for job in jobs))
        if running > 1:
            detail = f"{running} commands keep running: --resume collects them, --stop ends them."
        else:
            detail = "A command keeps running: --resume collects it, --stop ends it."
        return replace(stop, detail=f"{stop.detail} {detail}".lstrip()) if running else stop

    async def _store(self, stop: Stop) -> None:
        async def store() -> None:
            await self._protection.catch_up()
            await self._snapshots.close()
            if stop.has_a_report:
                await self._files.write_report(stop)
            if stop.status != "crashed":  # first, or a kill could leave it on a finished agent
                clear_backoff(self._log.writer.home)
            await self._inbox.record_the_end(stop)
            await self._log.checkpoint()

        await threads.uncancelled(asyncio.create_task(store()))


def _own_keys(state: AgentState) -> list[str]:
    """Commands inherit these, for programs of their own, unless they are the agent's."""
    models = (state.connection, state.options.summary_model, *state.options.fallback_models)
    keys = ["TEMPORAL_API_KEY", "TEMPORAL_TLS_CLIENT_KEY_DATA"] if state.options.temporal else []
    if any(one and one.provider == "anthropic" for one in models):
        keys.append("ANTHROPIC_API_KEY")
    return keys
