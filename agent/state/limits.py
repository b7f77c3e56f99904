"""The limits on spending, counted over an agent's life."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from agent.errors import Pause
from agent.state.model import AgentState

DEFAULT_COST, DEFAULT_TOKENS = 25, 50_000_000


class Limit(NamedTuple):
    flag: str
    most: float
    used: float

    def format(self, amount: float) -> str:
        unit = self.flag.removeprefix("--max-")
        return format_dollars(amount) if unit == "cost" else f"{amount:,.0f} {unit}"

    def pause(self, under_way: int = 0) -> Pause | None:
        """None until it is reached."""
        if (used := self.used + under_way) < self.most:
            return None
        spent = f"{self.format(used)} used, and the limit is {self.format(self.most)}"
        return Pause("budget", f"{spent}. Resume with a higher {self.flag}.")


def format_dollars(amount: float) -> str:
    return f"${amount:,.2f}" if amount >= 0.1 or not amount else f"${amount:.2g}"


def format_spend(usage: Mapping[str, Any]) -> str:
    tokens = usage["input_tokens"] + usage["output_tokens"]
    cost = "" if usage["cost"] is None else f", {format_dollars(usage['cost'])}"
    return f"{usage['steps']:,} steps, {tokens:,} tokens{cost}"


def limits(state: AgentState) -> list[Limit]:
    """Those that were given, or else a default that stops a runaway bill."""
    options, usage = state.options, state.usage
    steps, tokens, cost = options.max_steps, options.max_tokens, options.max_cost
    if (connection := state.connection) and not (steps or tokens):
        is_paid = any(connection.price or ()) or state.quirks.charged
        if not is_paid and not (cost and connection.price):
            tokens = DEFAULT_TOKENS
        if is_paid or connection.reports_cost:
            cost = cost or DEFAULT_COST
    return [
        Limit(flag, most, used)
        for flag, most, used in (
            ("--max-steps", steps, usage.steps),
            ("--max-tokens", tokens, usage.tokens),
            ("--max-cost", cost, usage.cost),
            ("--max-jobs", options.max_jobs, state.commands_run),
        )
        if most
    ]
