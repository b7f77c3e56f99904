"""Run an opened agent once: begin, run the loop, and store how it stopped."""

import asyncio
from contextlib import suppress
from dataclasses import replace

from agent.common import threads
from agent.common.errors import Pause
from agent.common.tracing import span
from agent.jobs.runner import is_running
from agent.llm.interface import Backends
from agent.runtime.decisions.approvals import no_longer_needed
from agent.runtime.event_log import EventLog
from agent.runtime.loop import Loop
from agent.runtime.performers import RunContext
from agent.runtime.performers.account import run_with_an_account
from agent.runtime.performers.commits import commit_ended_tasks, commit_unfinished_tasks
from agent.runtime.performers.tasks import save_report
from agent.runtime.setup import Setup
from agent.runtime.waiting import Asker, NotReadyError
from agent.state import events as ev
from agent.state.attempt import Job
from agent.state.conclusion import doubts_of
from agent.state.model import LIMITED, Stop
from agent.state.queries import is_finished, live_jobs
from agent.state.readiness import QUEUED, has_ended
from agent.state.stopping import Interrupted, StopRequest, disk_failure, paused
from agent.store.checkpoint import Problems
from agent.store.inbox import clear_backoff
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
        self._run, self._log = RunContext(log, setup, tools, backends, stop), log
        self._loop = Loop(self._run, asker)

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
            stop = await self._begin_and_loop(problems)
            is_over = stop.status == "crashed" or has_ended(replace(self._log.state, stop=stop))
            if self._run.stop.is_by_user and not is_over:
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
            await self._run.jobs.close(is_done=ended is not None and ended.status == "completed")
            await self._run.model.close()
        return stop

    async def _begin_and_loop(self, problems: Problems) -> Stop:
        log, given = self._log, self._run.setup.given
        try:
            await log.write(lambda: log.writer.keep_damaged_files(problems))
            await log.checkpoint()  # so that the last stop's is never taken for a current one
            await log.write(log.writer.tidy)
            await self._run.protection.begin()
            log.record(*no_longer_needed(log.state))
            if doubts := self._accepted_doubts():
                log.record(ev.DoubtsAccepted(doubts=tuple(doubts)))
            if given.ask_ahead:
                await self._loop.ask_ahead()
            if given.role == "submit":
                await self._run.inbox.read()
                if log.state.options.mirror_files:  # for a worker that lacks the workspace
                    await self._run.snapshots.begin()
                return QUEUED
            return await run_with_an_account(self._run, self._loop.run())
        except Pause as pause:
            if pause.reason == "held":  # the agent is another's now, so nothing more is written
                raise
            return await self._naming_the_running(paused(pause), live_jobs(log.state))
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
            where = f"The traceback is in {self._run.paths.folder}/log.jsonl."
            detail = log.redactor.text(f"A bug in Stayer: {error!r}. {where}")
            return Stop(status="crashed", reason="bug", detail=detail, exit_code=70)

    def _accepted_doubts(self) -> list[str]:
        """List the doubts that the user accepts now, or that an earlier completion overrode."""
        stored, state = self._run.setup.state, self._log.state
        if self._run.setup.given.accept_changes and is_finished(state):
            return doubts_of(state)
        return doubts_of(stored) if stored.stop and stored.stop.status == "completed" else []

    async def _interrupted(self) -> Stop:
        stop, jobs = self._run.stop.stop, live_jobs(self._log.state)
        assert stop is not None
        if self._run.stop.ends_commands:
            await self._run.jobs.cancel(jobs)
        if self._run.stop.ends_commands or stop == QUEUED:
            return stop
        return await self._naming_the_running(stop, jobs)

    async def _naming_the_running(self, stop: Stop, jobs: list[Job]) -> Stop:
        folder = self._run.paths.folder
        running = await threads.run(lambda: sum(is_running(folder, job) for job in jobs))
        if running > 1:
            detail = f"{running} commands keep running: --resume collects them, --stop ends them."
        else:
            detail = "A command keeps running: --resume collects it, --stop ends it."
        return replace(stop, detail=f"{stop.detail} {detail}".lstrip()) if running else stop

    async def _store(self, stop: Stop) -> None:
        async def store() -> None:
            await self._run.protection.catch_up()
            await self._run.snapshots.close()
            await commit_ended_tasks(self._run)
            if stop.reason in LIMITED:
                await commit_unfinished_tasks(self._run)
            if stop.has_a_report:
                await save_report(self._run, stop)
            if stop.status != "crashed":  # first, or a kill could leave it on a finished agent
                clear_backoff(self._run.paths)
            await self._run.inbox.record_the_end(stop)
            await self._log.checkpoint()

        await threads.uncancelled(asyncio.create_task(store()))
