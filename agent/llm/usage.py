"""The `usage` of a reply, in the Chat Completions or the Responses format."""

from pydantic import BaseModel

from agent.llm.interface import Reply


class _Cache(BaseModel):
    cached_tokens: int | None = None
    cache_write_tokens: int | None = None


class ReportedUsage(BaseModel):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: _Cache | None = None
    input_tokens: int | None = None
    output_tokens: int | None = None
    input_tokens_details: _Cache | None = None
    # OpenRouter's fields. Other servers use the same names for values of other types.
    cost: object = None
    cost_details: object = None
    is_byok: object = None

    def as_reply(self) -> Reply:
        """Return a reply that has these counts and no content yet."""
        cache = self.prompt_tokens_details or _Cache()
        counts = self.prompt_tokens, self.completion_tokens
        # Some gateways send both formats' names, with zeros under those that they do not use.
        if not any(counts) and (self.input_tokens, self.output_tokens) != (None, None):
            cache = self.input_tokens_details or _Cache()
            counts = self.input_tokens, self.output_tokens
        return Reply(
            input_tokens=counts[0],
            output_tokens=counts[1],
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
