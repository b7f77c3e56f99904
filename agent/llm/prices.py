"""What a model costs. Cached input is counted in full, so the sum errs on the high side."""

from contextlib import suppress

from agent.errors import UsageError
from agent.llm.providers import is_openai_itself
from agent.state.options import Connection, Options, Price


def priced(connection: Connection, options: Options, earlier: Connection | None) -> Connection:
    price = options.price or _listed(connection, options, earlier)
    if options.max_cost and price is None:
        raise UsageError(
            f"--max-cost needs the price of {connection.model}, which is not known. Give it with "
            "--price IN,OUT in dollars per million tokens, or use --max-tokens."
        )
    return connection.but(price=price)


def _listed(connection: Connection, options: Options, earlier: Connection | None) -> Price | None:
    if earlier and earlier.price and earlier.origin == connection.origin:
        return earlier.price
    is_gpt = connection.model.startswith("gpt-") and "oss" not in connection.model
    openais = is_openai_itself(connection.base_url) or is_gpt
    if connection.provider != "openai" or not (openais or options.max_cost):
        return None
    from genai_prices import Usage, calc_price  # its tables take 20 MB

    # A small request, since some models charge more for a very long one.
    usage, url = Usage(input_tokens=1000, output_tokens=1000), connection.base_url
    with suppress(LookupError):
        found = calc_price(usage, connection.model, provider_api_url=url)
        return float(found.input_price * 1000), float(found.output_price * 1000)
    with suppress(LookupError):
        found = calc_price(usage, connection.model, provider_id="openai")
        return float(found.input_price * 1000), float(found.output_price * 1000)
    return None
