"""When a run stops at its deadline or a budget, record an account of where the work stands."""

from collections.abc import Awaitable
from contextlib import suppress
from pathlib import Path

from agent.common import threads
from agent.common.errors import Pause
from agent.common.output import last_lines
from agent.common.text import one_line
from agent.llm.client import size_of
from agent.llm.interface import ContextOverflowError
from agent.runtime.decisions.commands import how_it_ended
from agent.runtime.performers import RunContext
from agent.runtime.prompts import account
from agent.runtime.waiting import NotReadyError
from agent.state import events as ev
from agent.state.attempt import Job
from agent.state.limits import ACCOUNT_TOKENS
from agent.state.model import Stop
from agent.state.queries import is_finished, live_jobs
from agent.state.stopping import Interrupted, OutOfTimeError
from agent.store.job_files import JobFolder

LONGEST_WAIT = 300  # seconds for the model's account
MOST_COMMANDS = 20


async def run_with_an_account(run: RunContext, work: Awaitable[Stop]) -> Stop:
    try:
        return await work
    except Pause as error:
        if error.reason != "budget":
            raise
        pause = error
    except Interrupted:
        if not (run.stop.stop and run.stop.is_the_deadline):
            raise
        pause = Pause("deadline", run.stop.stop.detail)
    run.stop.allow_the_account()
    if not (run.state.account or is_finished(run.state) or run.setup.given.chat):
        jobs, folder = live_jobs(run.state)[:MOST_COMMANDS], run.paths.folder
        commands = await threads.run(lambda: [_how_it_stands(folder, job) for job in jobs])
        by_model = await _from_the_model(run, commands)
        run.log.record(by_model or ev.Accounted(text=account.from_the_state(run.state, commands)))
    raise pause


async def _from_the_model(run: RunContext, commands: list[str]) -> ev.Accounted | None:
    """Ask the model, if the time and the budget allow that. A failure leaves the pause as it is."""
    until, now, model = run.state.options.until, run.clock.now(), run.model
    seconds = min((until - now).total_seconds(), LONGEST_WAIT) if until else LONGEST_WAIT
    wait = ((run.state.quirks.not_before or now) - now).total_seconds()  # by a Retry-After
    if seconds <= max(wait, 0) or not (model.gives_accounts and run.state.usage.steps):
        return None

    async def ask() -> ev.Accounted | None:
        await model.connect()
        budget = min(model.context.budget, int(ACCOUNT_TOKENS * model.context.characters_per_token))
        prompt = account.prompt(run.state, commands, budget)
        reply, usage = await model.ask(prompt, size_of(prompt))
        if not (text := reply.text.strip()):
            run.log.record(ev.Spent(usage=usage))
        return ev.Accounted(text=text[: run.outputs.limit], usage=usage) if text else None

    try:
        with suppress(Pause, NotReadyError, OutOfTimeError, ContextOverflowError):
            return await run.waiter.wait(ask(), timeout=seconds)
    except Interrupted:
        if not run.stop.is_the_deadline:  # which may come during the account at a budget
            raise
    return None


def _how_it_stands(folder: Path, job: Job) -> str:
    exit, printed = JobFolder(folder, job).exit(), " ".join(last_lines(folder, job.name, 3))
    status = how_it_ended(exit, job) if exit else "not ended yet"
    return f"- `{one_line(job.command, 80)}` ({status}) {printed[-200:]}".rstrip()
