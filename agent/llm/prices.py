"""Find what a model costs: from --price, from the reply, or from the `genai-prices` table.

That table also has each model's context window.
"""

import re
import threading
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, date, datetime, time
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from agent.common import threads
from agent.common.errors import UsageError
from agent.llm.interface import Reply
from agent.llm.providers import ANTHROPIC_URL, Choice, is_openai_itself
from agent.state.model import Usage
from agent.state.options import Connection, Options, Price

if TYPE_CHECKING:
    from genai_prices.types import PriceCalculation

SHORT_PROMPT = 32_000  # tokens; the table has no surcharge that starts lower
HOSTED_AT_LEAST = 128_000  # the window of a model of OpenAI or Anthropic that is not listed yet
# Nobody hosts these for free, so behind any gateway they cost about their maker's price.
_PROPRIETARY = re.compile(r"(?:[\w-]+[/.])*((?:gpt-(?!oss)|o\d|claude|gemini|grok).*)")
_looking_up = threading.Lock()  # so that agents that start together fill the cache once


def with_prices(
    choice: Choice, options: Options, earlier: Connection | None, *, charged: bool
) -> Choice:
    """Price each model. This may load the price table, so call it in a thread.

    --price holds for a fallback or summary model only if it is unlisted. `charged` says that the
    earlier model's replies have reported a cost.
    """

    def other(one: Choice) -> Choice:
        own = replace(options, price=None) if _listed(one.connection, options) else options
        return replace(one, connection=_priced(one.connection, own, None))

    connection = _priced(choice.connection, options, earlier, charged=charged)
    return replace(
        choice,
        connection=replace(connection, window=_listed_window(connection, options, earlier)),
        fallbacks=tuple(map(other, choice.fallbacks)),
        summary=choice.summary and other(choice.summary),
    )


async def with_cost(usage: Usage, reply: Reply, connection: Connection, options: Options) -> Usage:
    if reply.cost and not options.price:  # a gateway that does not know the cost may report 0
        return replace(usage, cost=reply.cost)
    if not (price := connection.price):
        return usage
    read = min(reply.cache_read_tokens, usage.input_tokens)
    written = min(reply.cache_write_tokens, usage.input_tokens - read)
    is_listed = connection.cache_price is not None
    if is_listed and (reply.tier or usage.input_tokens > SHORT_PROMPT):
        counts = {"input_tokens": usage.input_tokens, "output_tokens": usage.output_tokens}
        counts |= {"cache_read_tokens": read, "cache_write_tokens": written}
        look_up = partial(_listed_cost, connection, options, counts, reply.tier)
        if cost := await threads.run_to_end(look_up, keep_result=True):
            return replace(usage, cost=cost)
    read_price, write_price = connection.cache_price or (price[0], price[0])
    uncached = replace(usage, input_tokens=usage.input_tokens - read - written).at(price)
    return replace(usage, cost=uncached.cost + (read * read_price + written * write_price) / 1e6)


def _priced(
    connection: Connection, options: Options, earlier: Connection | None, *, charged: bool = False
) -> Connection:
    if options.price:
        return replace(connection, price=options.price)
    same = earlier if earlier and earlier.origin == connection.origin else None
    price, cache_price = (same.price, same.cache_price) if same else (None, None)
    if cache_price is None:
        price, cache_price = _listed(connection, options) or (price, None)
    reports_cost = _is_openrouter(connection) or bool(same and charged)
    if options.max_cost and price is None and not reports_cost:
        raise UsageError(
            f"--max-cost needs the price of {connection.model}, which is not known. Give it with "
            "--price IN,OUT in dollars per million tokens, or use --max-tokens."
        )
    return replace(connection, price=price, cache_price=cache_price, reports_cost=reports_cost)


def _is_openrouter(connection: Connection) -> bool:
    host = f".{urlsplit(connection.base_url).hostname}"
    return host.endswith(".openrouter.ai") or connection.model.startswith("openrouter/")


def _listed(connection: Connection, options: Options) -> tuple[Price, Price] | None:
    for name, seller in _listings(connection, options):
        with _looking_up:
            if prices := _prices(name, datetime.now(UTC).date(), **seller):
                return prices
    return None


def _listed_window(
    connection: Connection, options: Options, earlier: Connection | None
) -> int | None:
    if earlier and earlier.origin == connection.origin and earlier.window:
        return earlier.window  # so that a resume need not load the table
    for name, seller in _listings(connection, options):
        with _looking_up, suppress(LookupError):
            if window := _looked_up(name, {"input_tokens": 1}, **seller).model.context_window:
                return window
    is_hosted = is_openai_itself(connection.base_url) or connection.base_url == ANTHROPIC_URL
    return HOSTED_AT_LEAST if is_hosted else None


def _listed_cost(
    connection: Connection, options: Options, counts: dict[str, int], tier: dict[str, str]
) -> float | None:
    """Price one call. A reseller's listing may lack its tier, so then the dearest one counts."""
    day, costs = datetime.now(UTC).date(), []
    for name, seller in _listings(connection, options):
        with suppress(LookupError):
            costs.append(_highest_cost(name, day, counts, price_context=tier, **seller))
        if costs and not tier:
            break
    return max(costs, default=None)


def _listings(connection: Connection, options: Options) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield each name and seller to try in `calc_price`. Most local servers have none."""
    if connection.provider not in ("openai", "anthropic"):
        return
    url = connection.base_url
    model = connection.model.removeprefix("models/")  # Gemini takes a name with or without it
    is_free = model.endswith(":free")
    names = [model]
    if "/" in model and not is_free:
        names.append(model.partition(":")[0])  # without an OpenRouter variant
    if url.startswith("https://"):
        yield from ((name, {"provider_api_url": url}) for name in names)
    if is_openai_itself(url) or options.max_cost:
        yield from ((name, {"provider_id": "openai"}) for name in names)
    if proprietary := _PROPRIETARY.match(names[-1]):
        if "/" in model:
            yield from ((name, {"provider_id": "openrouter"}) for name in names)
        if not is_free:
            yield proprietary[1], {}  # the maker's own name, without a gateway's prefixes


@lru_cache(256)
def _prices(model: str, day: date, **seller: Any) -> tuple[Price, Price] | None:
    def per_million(**counts: int) -> float:
        return _highest_cost(model, day, counts, **seller) * 1000

    try:  # a small request, since some models charge more for a very long one
        return (per_million(input_tokens=1000), per_million(output_tokens=1000)), (
            per_million(input_tokens=1000, cache_read_tokens=1000),
            per_million(input_tokens=1000, cache_write_tokens=1000),
        )
    except LookupError:
        return None


def _highest_cost(model: str, day: date, counts: dict[str, int], **terms: Any) -> float:
    """Price a call at its dearest hour, since some prices fall at night, or raise LookupError."""
    hours = (datetime.combine(day, time(hour), UTC) for hour in range(24))
    costs = (_looked_up(model, counts, genai_request_timestamp=hour, **terms) for hour in hours)
    return float(max(cost.total_price for cost in costs))


def _looked_up(model: str, counts: dict[str, int], **terms: Any) -> "PriceCalculation":
    import genai_prices  # its tables take 20 MB

    return genai_prices.calc_price(genai_prices.Usage(**counts), model, **terms)
