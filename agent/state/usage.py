"""What model calls have used and cost."""

from dataclasses import dataclass, replace

from pydantic import NonNegativeFloat, NonNegativeInt

from agent.state.base import Frozen
from agent.state.options import Price


@dataclass(frozen=True, kw_only=True, slots=True)
class Usage(Frozen):
    steps: NonNegativeInt = 0
    input_tokens: NonNegativeInt = 0
    output_tokens: NonNegativeInt = 0
    cost: NonNegativeFloat = 0  # in dollars, of the calls whose price was known

    @property
    def tokens(self) -> int:
        return self.input_tokens + self.output_tokens

    def at(self, price: Price) -> "Usage":
        return replace(
            self, cost=(self.input_tokens * price[0] + self.output_tokens * price[1]) / 1e6
        )

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(
            steps=self.steps + other.steps,
            input_tokens=self.input_tokens + other.input_tokens,
            output_tokens=self.output_tokens + other.output_tokens,
            cost=self.cost + other.cost,
        )
