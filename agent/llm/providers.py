"""Choose an agent's model. An agent keeps its provider, and a key is sent only to its server."""

import ipaddress
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from agent.errors import UsageError
from agent.network import Network
from agent.settings import Settings
from agent.state.options import Connection, Options, Provider

OPENAI_URL = "https://api.openai.com/v1"
MOCK = Connection(provider="mock", model="mock")


@dataclass(frozen=True)
class Choice:
    connection: Connection
    why: str
    key: str | None = field(default=None, repr=False)
    network: Network = field(default_factory=Network)


@dataclass(frozen=True)
class _Source:
    """The names of a provider's settings, and its defaults."""

    url: str
    model: str
    key: str | None
    default_url: str
    default_model: str | None
    selected_by: tuple[str, ...]


_SOURCES: dict[Provider, _Source] = {
    "openai": _Source(
        "OPENAI_BASE_URL",
        "OPENAI_MODEL",
        "OPENAI_API_KEY",
        OPENAI_URL,
        "gpt-6-luna",
        selected_by=("OPENAI_API_KEY", "OPENAI_BASE_URL"),
    ),
    "first": _Source(
        "FIRST_API_BASE",
        "FIRST_MODEL",
        "FIRST_API_KEY",
        "https://inference-api.alcf.anl.gov/resource_server/sophia/vllm/v1",
        "openai/gpt-oss-120b",
        selected_by=("FIRST_API_KEY",),
    ),
    "ollama": _Source(
        "OLLAMA_HOST",
        "OLLAMA_MODEL",
        None,
        "http://127.0.0.1:11434/v1",
        None,
        selected_by=("OLLAMA_MODEL",),
    ),
}


def choose(
    settings: Settings, options: Options, asked: Provider | None, earlier: Connection | None
) -> Choice:
    if asked:
        provider, why = asked, "asked for with --provider"
    elif earlier:
        provider, why = earlier.provider, "the agent keeps its provider"
    else:
        provider, why = _first_set(settings)
    if provider == "mock":
        if options.api_key_command and not asked:
            raise UsageError("--api-key-command needs a provider. Name one with --provider.")
        return Choice(MOCK, why)

    source = _SOURCES[provider]
    kept = earlier if earlier and earlier.provider == provider else None
    set_url = _url(settings, source)
    url = set_url or (kept.base_url if kept else source.default_url)
    # With no URL set, the key is the default server's, whatever server the agent had.
    key = _value(settings, source.key) if set_url or url == source.default_url else None
    needs_key = url == OPENAI_URL or provider == "first"
    needs_key |= bool(kept and kept.keyed and kept.base_url == url)
    if key is None and needs_key and not options.api_key_command:
        names = (
            source.key if set_url or url == source.default_url else f"{source.key} and {source.url}"
        )
        raise UsageError(
            f"This agent uses {provider} at {url}, and has no key for it. "
            f"Set {names} in the environment or in .env, or choose another --provider."
        )
    model = options.model or _value(settings, source.model) or (kept and kept.model)
    if not (model := model or source.default_model):
        raise UsageError(f"Name the model with --model or {source.model}.")
    api = options.api or ("responses" if is_openai_itself(url) else "chat")
    connection = Connection(provider=provider, model=model, base_url=url, api=api, keyed=bool(key))
    network = Network.of(settings.variables)
    network.check(url)
    return Choice(connection, why, key, network)


def is_openai_itself(url: str) -> bool:
    return f".{urlsplit(url).hostname}".endswith(".api.openai.com")


def _first_set(settings: Settings) -> tuple[Provider, str]:
    for provider, source in _SOURCES.items():
        for name in source.selected_by:
            if _value(settings, name):
                return provider, f"{name} is set"
    return "mock", "no provider is configured"


def _value(settings: Settings, name: str | None) -> str | None:
    return getattr(settings, name.lower()) if name else None


def _url(settings: Settings, source: _Source) -> str | None:
    if not (given := _value(settings, source.url)):
        return None
    try:
        url = ollama_url(given) if source.url == "OLLAMA_HOST" else given.rstrip("/")
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
            raise ValueError("it should start with http:// or https:// and name a host")
        if parts.username or parts.query or len(url.split()) > 1:
            raise ValueError("it cannot hold a login, a query or a space")
    except ValueError as error:
        raise UsageError(f"{source.url} is not a usable URL: {error}.") from None
    return url


def ollama_url(host: str) -> str:
    """OLLAMA_HOST as Ollama reads it: the port is 11434 only where there is no scheme."""
    scheme, _, rest = host.rpartition("://")
    address, _, path = rest.partition("/")
    if address.count(":") > 1 and not address.startswith("["):
        address = f"[{address}]"
    parts = urlsplit(f"//{address}")
    name = parts.hostname or "127.0.0.1"
    if ":" in name:
        name = "[::1]" if ipaddress.ip_address(name).is_unspecified else f"[{name}]"
    port = parts.port or {"": 11434, "https": 443}.get(scheme, 80)
    base = f"{scheme or 'http'}://{'127.0.0.1' if name == '0.0.0.0' else name}:{port}/{path}"
    return base.rstrip("/").removesuffix("/v1") + "/v1"
