"""Ask a server for the context size that it really serves. Each kind tells it its own way."""

import asyncio
import re
from typing import Any

import openai

from agent.llm.failures import AUTH_OUTAGE
from agent.llm.interface import Traits
from agent.llm.providers import is_openai_itself
from agent.state.options import Connection

OLLAMA_DEFAULT = 4096
OPENAI_AT_LEAST = 128_000
_UNDER_3B = re.compile(r"[\d.]+M|[12](\.\d+)?B")


async def learn_traits(client: openai.AsyncOpenAI, connection: Connection) -> Traits:
    if is_openai_itself(connection.base_url):
        return Traits(OPENAI_AT_LEAST)
    try:
        if connection.provider == "ollama":
            return await _of_ollama(client, connection)
        async with asyncio.timeout(5):
            return Traits(await _from_model_list(client, connection))
    except openai.APIConnectionError:
        return Traits(was_down=True)
    except openai.APIStatusError as error:
        is_down = error.status_code in (502, 503, 504) or AUTH_OUTAGE.search(error.response.text)
        return Traits(was_down=bool(is_down))
    except (openai.APIError, TimeoutError, LookupError, TypeError, ValueError, AttributeError):
        return Traits()  # not every server tells


async def _of_ollama(client: openai.AsyncOpenAI, connection: Connection) -> Traits:
    root = connection.base_url.removesuffix("/v1")
    names = (connection.model, f"{connection.model}:latest")
    async with asyncio.timeout(300):
        await client.get(f"{root}/api/ps", cast_to=object)  # fails unless this is Ollama itself
        # Only a loaded model has a size, and a request with no prompt loads it.
        await client.post(f"{root}/api/generate", body={"model": names[0]}, cast_to=object)
        loaded: Any = await client.get(f"{root}/api/ps", cast_to=object)
    model: Any = next((one for one in loaded["models"] if one["name"] in names), {})
    small = _UNDER_3B.fullmatch(model.get("details", {}).get("parameter_size", ""))
    return Traits(int(model.get("context_length", OLLAMA_DEFAULT)), bool(small))


async def _from_model_list(client: openai.AsyncOpenAI, connection: Connection) -> int | None:
    url = connection.base_url
    if connection.provider == "first":  # .../{cluster}/{framework}/v1 has no list of its own
        url = url.rsplit("/", 2)[0] if "/resource_server/" in url else url
    listing: Any = await client.get(f"{url}/models", cast_to=object)
    models = listing["data"] if isinstance(listing, dict) else listing
    by_id = {model.get("id"): model for model in models}
    # OpenRouter does not list routing variants such as `:nitro`.
    model = by_id.get(connection.model) or by_id.get(connection.model.rpartition(":")[0], {})
    model = models[0] if len(models) == 1 else model
    size = (
        model.get("max_model_len")
        or (model.get("meta") or {}).get("n_ctx")
        or model.get("context_length")
        or (model.get("capabilities") or {}).get("context_window_tokens")
    )
    return int(size) if size else None
