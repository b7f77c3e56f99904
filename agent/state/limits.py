"""Say what an agent may still spend, and when it must stop so that it can still give an account."""

from dataclasses import replace
from datetime import datetime
from typing import NamedTuple

from agent.common.errors import Pause
from agent.common.text import format_dollars
from agent.common.times import format_duration, format_time
from agent.state.model import AgentState, Usage

DEFAULT_COST = 25
DEFAULT_TOKENS = 50_000_000
REPLY_TOKENS = 1000  # that a call is expected to write, at least
ACCOUNT_TOKENS = 4000  # of the request for an account
REMINDERS = (0.25, 0.1)  # the shares that are left when the model is told again


class Limit(NamedTuple):
    flag: str
    most: float
    used: float

    def format(self, amount: float) -> str:
        unit = self.flag.removeprefix("--max-")
        return format_dollars(amount) if unit == "cost" else f"{amount:,.0f} {unit}"

    @property
    def pause(self) -> Pause:
        spent = f"{self.format(self.used)} used, and the limit is {self.format(self.most)}"
        if self.used < self.most:
            spent = f"The limit of {self.format(self.most)} leaves no room for more work"
        return Pause("budget", f"{spent}. Resume with a higher {self.flag}.")


def limits(state: AgentState) -> list[Limit]:
    """Return the limits on the agent's whole life. A default one stops a runaway bill."""
    options, usage = state.options, state.usage
    steps, tokens, cost = options.max_steps, options.max_tokens, options.max_cost
    if (connection := state.connection) and not (steps or tokens):
        is_paid = any(connection.price or ()) or state.quirks.charged
        if not is_paid and not (cost and connection.price):
            tokens = DEFAULT_TOKENS
        if is_paid or connection.reports_cost:
            cost = cost or DEFAULT_COST
    every = (
        ("--max-steps", steps, usage.steps),
        ("--max-tokens", tokens, usage.tokens),
        ("--max-cost", cost, usage.cost),
        ("--max-jobs", options.max_jobs, state.commands_run),
    )
    return [Limit(flag, most, used) for flag, most, used in every if most]


def job_limit(state: AgentState) -> Pause | None:
    in_force = limits(state) if state.options.max_jobs else ()
    reached = (one for one in in_force if one.flag == "--max-jobs" and one.used >= one.most)
    return next((limit.pause for limit in reached), None)


def call_limit(state: AgentState, planned: Usage) -> Pause | None:
    """Return the pause for a limit on model calls that is reached, or that `planned` would pass."""
    afterwards = limits(replace(state, usage=state.usage + planned))
    for limit, then in zip(limits(state), afterwards, strict=True):
        if limit.flag != "--max-jobs" and (limit.used >= limit.most or then.used > then.most):
            return limit.pause
    return None


def one_call(state: AgentState, input_tokens: int, output_tokens: int = REPLY_TOKENS) -> Usage:
    """Return the usage of a call of this size, if none of it is cached."""
    usage = Usage(steps=1, input_tokens=input_tokens, output_tokens=output_tokens)
    return usage.at(price) if state.connection and (price := state.connection.price) else usage


def expected_call(state: AgentState, input_tokens: int) -> Usage:
    """Estimate a call from its size, and as no less than the agent's average call."""
    used, steps = state.usage, max(state.usage.steps, 1)
    read, written = used.input_tokens // steps, used.output_tokens // steps
    call = one_call(state, max(input_tokens, read), max(REPLY_TOKENS, written))
    return replace(call, cost=max(call.cost, used.cost / steps))


def what_is_left(state: AgentState, now: datetime) -> str:
    """Tell a model its deadline and its budget."""
    left = ", ".join(one.format(max(one.most - one.used, 0)) for one in limits(state))
    budget = f"Budget left: {left}." if left else ""
    if not (until := state.options.until):
        return budget
    time_left = format_duration((until - now).total_seconds())
    return f"The deadline is {format_time(until)}, in {time_left}. {budget}".rstrip()


def reminders_due(state: AgentState, now: datetime) -> int:
    """Count the `REMINDERS` that the scarcest of the time and the budgets has fallen to."""
    shares = [1 - one.used / one.most for one in limits(state)]
    if (until := state.options.until) and (began := state.options.until_given_at):
        shares.append((until - now) / (until - began))
    return sum(min(shares, default=1) <= share for share in REMINDERS)
