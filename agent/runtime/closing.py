"""Drive an opened run to its end, whatever that is, and store the stop under its name."""

import asyncio
from contextlib import suppress
from dataclasses import replace

from agent.errors import Pause
from agent.jobs.runner import is_running
from agent.runtime.loop import drive
from agent.runtime.session import Session
from agent.runtime.waiting import NotReadyError
from agent.state import events as ev
from agent.state.model import Stop
from agent.state.queries import live_jobs
from agent.stopping import Interrupted
from agent.store.recovery import Problems
from agent.views import markdown


async def see_through(session: Session, problems: Problems) -> Stop:
    try:
        stop = await _until_it_stops(session, problems)
        _close(session, stop)
    except OSError as error:
        stop = disk_trouble(error)
        with suppress(OSError):
            session.ledger.salvage(ev.Stopped(stop=stop))
            session.ledger.checkpoint()
    finally:
        await session.jobs.close()
        if session.model:
            await session.model.close()
    return stop


def paused(pause: Pause) -> Stop:
    return Stop(status="paused", reason=pause.reason, detail=str(pause), exit_code=pause.exit_code)


def disk_trouble(error: OSError) -> Stop:
    return paused(Pause("disk", f"Cannot write {error.filename}: {error.strerror}."))


async def _until_it_stops(session: Session, problems: Problems) -> Stop:
    ledger = session.ledger
    try:
        ledger.sync()
        ledger.writer.keep_evidence(problems)
        ledger.checkpoint()  # so that the last stop's checkpoint is never taken for a current one
        ledger.writer.tidy()
        return await drive(session)
    except Pause as pause:
        if pause.reason == "held":  # the agent is another's now, so nothing more is written
            raise
        return paused(pause)
    except NotReadyError as waiting:
        return waiting.stop
    except Interrupted:
        return await _interrupted(session)
    except asyncio.CancelledError:
        _close(session, Stop(status="interrupted", reason="cancelled", exit_code=130))
        raise
    except OSError:
        raise
    except Exception as error:
        ledger.log.error("bug", exc_info=True)
        detail = f"A bug in Stayer: {error!r}. The traceback is in {session.home.folder}/log.jsonl."
        return Stop(
            status="crashed", reason="bug", detail=ledger.cleaner.text(detail), exit_code=70
        )


async def _interrupted(session: Session) -> Stop:
    stop = session.stop.stop
    assert stop is not None
    jobs = live_jobs(session.state)
    if session.stop.ends_commands:
        await session.jobs.cancel(jobs)
        return stop
    running = sum(is_running(session.home.folder, job) for job in jobs)
    if running > 1:
        detail = f"{running} commands keep running: --resume collects them, --stop ends them."
        return replace(stop, detail=detail)
    detail = "A command keeps running: --resume collects it, --stop ends it."
    return replace(stop, detail=detail) if running else stop


def _close(session: Session, stop: Stop) -> None:
    if stop.status in ("completed", "failed"):
        markdown.write(session, stop)
    session.record(ev.Stopped(stop=stop))
    session.ledger.checkpoint()
