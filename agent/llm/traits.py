"""Ask a server for its context size. Each kind of server reports it differently."""

import asyncio
import json
import re
from typing import TYPE_CHECKING, Any

from agent.llm.failures import AUTH_OUTAGE, StatusError, TransientError
from agent.llm.interface import Traits
from agent.llm.providers import ANTHROPIC_URL, is_openai_itself
from agent.state.options import Connection

if TYPE_CHECKING:
    from agent.llm.http_client import Client

OLLAMA_DEFAULT = 4096
HOSTED_AT_LEAST = 128_000
_SIZE, _UNITS = re.compile(r"(\d+(?:\.\d+)?)([MB])"), {"M": 1e6, "B": 1e9}
NATIVE_CALLS_FROM = 3.5e9  # parameters; a "3B" model has a little over 3 billion


async def learn_traits(client: "Client", connection: Connection) -> Traits:
    if is_openai_itself(connection.base_url) or connection.base_url == ANTHROPIC_URL:
        return Traits(HOSTED_AT_LEAST)
    try:
        if connection.provider == "ollama":
            return await _of_ollama(client, connection)
        async with asyncio.timeout(5):
            return await _from_model_list(client, connection)
    except TransientError:
        return Traits(was_down=True)
    except StatusError as error:
        is_down = error.status in (502, 503, 504) or AUTH_OUTAGE.search(error.text)
        return Traits(was_down=bool(is_down))
    except (TimeoutError, LookupError, TypeError, ValueError, AttributeError):
        return Traits()  # not every server reports it


async def _of_ollama(client: "Client", connection: Connection) -> Traits:
    root = connection.base_url.removesuffix("/v1")
    names = (connection.model, f"{connection.model}:latest")
    async with asyncio.timeout(300):
        await client.get(f"{root}/api/ps")  # fails unless this is Ollama itself
        # Only a loaded model has a size, and a request with no prompt loads it.
        await client.post(f"{root}/api/generate", {"model": connection.model})
        loaded = json.loads(await client.get(f"{root}/api/ps"))
    model: Any = next((one for one in loaded["models"] if one["name"] in names), {})
    size = _SIZE.fullmatch(model.get("details", {}).get("parameter_size", ""))
    parameters = float(size[1]) * _UNITS[size[2]] if size else None
    return Traits(
        int(model.get("context_length", OLLAMA_DEFAULT)),
        small=parameters is not None and parameters < NATIVE_CALLS_FROM,
        parameters=parameters,
        vision=await _ollama_has_vision(client, root, connection.model),
    )


async def _ollama_has_vision(client: "Client", root: str, model: str) -> bool | None:
    """Ask whether the model takes images, since some versions would drop one in silence."""
    try:
        async with asyncio.timeout(30):
            shown = await client.post(f"{root}/api/show", {"model": model})
        return "vision" in json.loads(shown)["capabilities"]
    except (StatusError, TimeoutError, LookupError, TypeError, ValueError):
        return None


async def _from_model_list(client: "Client", connection: Connection) -> Traits:
    url = connection.base_url + "/v1" * (connection.provider == "anthropic")
    if connection.provider == "first":  # .../{cluster}/{framework}/v1 has no list of its own
        url = url.rsplit("/", 2)[0] if "/resource_server/" in url else url
    listing = json.loads(await client.get(f"{url}/models"))
    models = listing["data"] if isinstance(listing, dict) else listing
    by_id = {model.get("id"): model for model in models}
    # OpenRouter does not list routing variants such as `:nitro`.
    model = by_id.get(connection.model) or by_id.get(connection.model.rpartition(":")[0], {})
    model = models[0] if len(models) == 1 else model
    meta = model.get("meta") or {}  # llama.cpp's
    size = (
        model.get("max_model_len")
        or meta.get("n_ctx")
        or model.get("context_length")
        or model.get("max_input_tokens")
        or (model.get("capabilities") or {}).get("context_window_tokens")
    )
    return Traits(int(size) if size else None, parameters=float(meta.get("n_params") or 0) or None)
