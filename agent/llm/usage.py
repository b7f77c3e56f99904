"""The `usage` of a reply, in either wire format."""

from pydantic import AliasChoices, BaseModel, Field

from agent.llm.interface import Reply


class _Cache(BaseModel):
    cached_tokens: int | None = None
    cache_write_tokens: int | None = None


class ReportedUsage(BaseModel):
    input_tokens: int | None = Field(
        default=None, validation_alias=AliasChoices("input_tokens", "prompt_tokens")
    )
    output_tokens: int | None = Field(
        default=None, validation_alias=AliasChoices("output_tokens", "completion_tokens")
    )
    cache: _Cache | None = Field(
        default=None, validation_alias=AliasChoices("input_tokens_details", "prompt_tokens_details")
    )
    # OpenRouter's fields. Other servers use the same names for values of other types.
    cost: object = None
    cost_details: object = None
    is_byok: object = None

    def as_reply(self) -> Reply:
        """A reply that has these counts and no content yet."""
        cache = self.cache or _Cache()
        return Reply(
            input_tokens=self.input_tokens,
            output_tokens=self.output_tokens,
            cache_read_tokens=max(cache.cached_tokens or 0, 0),
            cache_write_tokens=max(cache.cache_write_tokens or 0, 0),
            cost=self._total_cost(),
        )

    def _total_cost(self) -> float | None:
        cost = _dollars(self.cost)
        if cost is not None and self.is_byok and isinstance(self.cost_details, dict):
            # With the user's own upstream key, `cost` is only OpenRouter's fee.
            cost += _dollars(self.cost_details.get("upstream_inference_cost")) or 0
        return cost


def _dollars(value: object) -> float | None:
    return float(value) if isinstance(value, int | float) and 0 <= value < 1e9 else None
