"""When a run stops at its deadline or a budget, record an account of where the work stands."""

from collections.abc import Awaitable
from contextlib import suppress

from agent.common import threads
from agent.common.errors import Pause
from agent.llm.client import size_of
from agent.llm.interface import ContextOverflowError
from agent.runtime.performers import RunContext
from agent.runtime.prompts import account
from agent.runtime.waiting import NotReadyError
from agent.state import events as ev
from agent.state.limits import ACCOUNT_TOKENS
from agent.state.model import Stop
from agent.state.queries import is_finished
from agent.state.stopping import Interrupted, OutOfTimeError
from agent.views.overview import command_output

LONGEST_WAIT = 300  # seconds for the model's account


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
        outputs = await threads.run(lambda: command_output(run.paths.folder, run.state))
        last_lines = {one["command"]: one["last_lines"] for one in outputs}
        by_model = await _from_the_model(run, last_lines)
        run.log.record(by_model or ev.Accounted(text=account.from_the_state(run.state, last_lines)))
    raise pause


async def _from_the_model(run: RunContext, last_lines: dict[str, list[str]]) -> ev.Accounted | None:
    """Ask the model, if the time and the budget allow that. A failure leaves the pause as it is."""
    until, now, model = run.state.options.until, run.clock.now(), run.model
    seconds = min((until - now).total_seconds(), LONGEST_WAIT) if until else LONGEST_WAIT
    if seconds <= 0 or not (model.gives_accounts and run.state.usage.steps):
        return None

    async def ask() -> ev.Accounted | None:
        await model.connect()
        budget = min(model.context.budget, int(ACCOUNT_TOKENS * model.context.characters_per_token))
        prompt = account.prompt(run.state, last_lines, budget)
        reply, usage = await model.ask(prompt, size_of(prompt))
        if not (text := reply.text.strip()):
            run.log.record(ev.Spent(usage=usage))
        return ev.Accounted(text=text[: run.outputs.limit], usage=usage) if text else None

    with suppress(Pause, NotReadyError, OutOfTimeError, ContextOverflowError):
        return await run.waiter.wait(ask(), timeout=seconds)
    return None
