"""Choose an agent's models, the servers that they are on, and the keys for those.

An agent keeps its provider, and a key is sent only to its own server.
"""

import asyncio
import hashlib
import ipaddress
import json
import os
import re
import signal
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from importlib.util import find_spec
from subprocess import DEVNULL, PIPE
from typing import Any, NamedTuple, get_args
from urllib.parse import urlsplit

from agent.common.errors import Pause, UsageError, missing_extra
from agent.common.network import Network
from agent.common.redaction import Redactor
from agent.common.settings import SHORTEST_KEY, Settings, check_key
from agent.common.text import one_line
from agent.llm.interface import Json, LanguageModel
from agent.state.options import Connection, Options, OtherModel, Provider, Wire

OPENAI_URL = "https://api.openai.com/v1"
ANTHROPIC_URL = "https://api.anthropic.com"
FIRST_URL = "https://inference-api.alcf.anl.gov/resource_server/sophia/vllm/v1"
MOCK = Connection(provider="mock", model="mock")
SCRIPTED = Connection(provider="scripted", model="scripted")
KEY_COMMAND_SECONDS = 120
TOOLS_ONLY_WITHOUT_REASONING = re.compile(r"gpt-5\.6-|gpt-6-(luna|sol)")  # in Chat Completions
_SET_BY_STAYER = ("model", "messages", "input", "system", "tools", "stream", "response_format")
_HEADER = re.compile(r"([\w!#$%&'*+.^`|~-]+)\s*:\s*([\t -~]*)", re.ASCII)
_SDK_OPTIONS = ("extra_body", "extra_headers", "extra_query")


class _ProviderSettings(NamedTuple):
    """Holds the names of a provider's settings, and its defaults."""

    url: str
    key: str | None
    default_url: str
    default_model: str | None


_PROVIDERS: dict[Provider, _ProviderSettings] = {
    "openai": _ProviderSettings("OPENAI_BASE_URL", "OPENAI_API_KEY", OPENAI_URL, "gpt-6-luna"),
    "first": _ProviderSettings("FIRST_API_BASE", "FIRST_API_KEY", FIRST_URL, "openai/gpt-oss-120b"),
    "ollama": _ProviderSettings("OLLAMA_HOST", None, "http://127.0.0.1:11434/v1", None),
    "anthropic": _ProviderSettings(
        "ANTHROPIC_BASE_URL", "ANTHROPIC_API_KEY", ANTHROPIC_URL, "claude-sonnet-5-6"
    ),
}
# ANTHROPIC_API_KEY selects nothing, since many people have it set for other programs.
_SELECTED_BY: dict[str, Provider] = {
    "OPENAI_API_KEY": "openai",
    "OPENAI_BASE_URL": "openai",
    "FIRST_API_KEY": "first",
    "OLLAMA_MODEL": "ollama",
}


class Model:
    """Names a model, its server and its key.

    What is left out comes from the environment or, for a fallback, from the model before it.
    With `base_url` or `api_key`, the provider is `openai` unless one is named. `settings` go into
    each request. `fallback` takes over in an outage. The key is never stored.
    """

    def __init__(
        self,
        name: str,
        *,
        provider: Provider | None = None,
        base_url: str | None = None,
        api_key: str | None = None,
        settings: Mapping[str, Any] | None = None,
        fallback: "Model | str | None" = None,
    ) -> None:
        optional = {"base_url": base_url, "api_key": api_key}
        texts = {"name": name} | {k: value for k, value in optional.items() if value is not None}
        for option, value in texts.items():
            if not (isinstance(value, str) and value.strip()):
                raise UsageError(f"A Model's {option} must be text, and not empty.")
        if provider not in (None, *get_args(Provider)):
            raise UsageError(f"A Model's provider is one of {', '.join(get_args(Provider))}.")
        if provider == "mock" and (base_url or api_key or settings or fallback):
            raise UsageError("The mock takes no base_url, api_key, settings or fallback.")
        try:
            self.api_key = api_key and check_key(api_key.strip())
        except ValueError as error:
            raise UsageError(f"Bad api_key: {error}.") from None
        self.name, self.provider = name.strip(), provider
        self.base_url = base_url and _checked_url(base_url.strip(), provider, "base_url")
        self.settings = request_settings({} if settings is None else settings, "settings")
        self.fallback = None if fallback is None else as_model(fallback, "fallback")

    def __repr__(self) -> str:
        return f"Model({self.name!r}, provider={self.provider!r}, base_url={self.base_url!r})"


@dataclass(frozen=True)
class Choice:
    connection: Connection
    why: str
    key: str | None = field(default=None, repr=False)
    network: Network = field(default_factory=Network)
    settings: Json = field(default_factory=dict)  # for each request
    key_command: str | None = None
    has_own_login: bool = False  # so the environment's headers are not for its server
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)
    fallbacks: tuple["Choice", ...] = ()
    summary: "Choice | None" = None
    remarks: tuple[str, ...] = ()
    model: LanguageModel | None = None  # in place of a client for the connection


class _NoKeyError(UsageError):
    """There is no key for a server that needs one."""


def as_model(given: object, option: str) -> Model:
    """Make the Model for a fallback or for summaries from a name or a Model."""
    if isinstance(given, str) and given.strip():
        return Model(given)
    if not isinstance(given, Model) or isinstance(given, LanguageModel) or given.provider == "mock":
        raise UsageError(f"{option} must be the name of a model on a server, or a Model of one.")
    return given


def with_fallbacks(model: Model | None) -> Iterator[Model]:
    while model:
        yield model
        model = model.fallback


def choose(
    settings: Settings, options: Options, asked: Provider | None, earlier: Connection | None
) -> Choice:
    settings.check_trust()
    provider, why = _provider(settings, asked, earlier)
    if provider == "mock":
        if options.api_key_command and not asked:
            raise UsageError("--api-key-command needs a provider. Name one with --provider.")
        return Choice(MOCK, why)
    kept = earlier if earlier and earlier.provider == provider else None
    variable, key = f"{provider.upper()}_MODEL", settings.model_keys.get("model")
    name = options.model or _value(settings, variable) or (kept and kept.model)
    if not (name := name or _PROVIDERS[provider].default_model):
        raise UsageError(f"Name the model with --model or {variable}.")
    if provider == "anthropic" and options.api:
        raise UsageError("--api does not go with the provider anthropic, which has its own.")
    url = options.base_url or _url(settings, provider) or (kept.base_url if kept else None)
    keyed = bool(kept and kept.keyed and kept.base_url == url)
    wanted = OtherModel(
        name=name, base_url=url, settings=options.model_settings, key_checksum=options.key_checksum
    )
    first = _served_by(provider, wanted, key, settings, options, keyed=keyed)
    first = replace(first, why="given as a Model" if key or options.base_url else why)
    return _with_other_models(first, settings, options)


def checksum_of(key: str) -> str:
    """Return a checksum that is too short to give anything of the key away."""
    return hashlib.sha256(key.encode()).hexdigest()[:4]


def is_openai_itself(url: str) -> bool:
    return f".{urlsplit(url).hostname}".endswith(".api.openai.com")


def request_settings(given: object, option: str) -> Json:
    """Check the settings for each request, given as a mapping or as the text of a JSON object."""
    try:
        found = json.loads(given) if isinstance(given, str) else given
        if not isinstance(found, Mapping):
            raise TypeError('it is no object such as {"temperature": 0}')
        settings: Json = json.loads(json.dumps(dict(found), allow_nan=False))
    except (ValueError, TypeError, RecursionError) as error:
        raise UsageError(f"{option} is not usable as JSON: {error}.") from None
    if taken := [name for name in _SET_BY_STAYER if name in settings]:
        raise UsageError(f"{option} cannot hold {', '.join(taken)}, which Stayer sets.")
    if taken := [name for name in _SDK_OPTIONS if name in settings]:
        raise UsageError(
            f"{option} go into the request's body as they are, so {taken[0]} has no effect."
        )
    return settings


def ollama_url(host: str) -> str:
    """Read OLLAMA_HOST as Ollama does: the port is 11434 only where there is no scheme."""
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


async def fetch_key(command: str, folder: str, redactor: Redactor) -> str:
    """Run `--api-key-command`, and return the last line that it prints."""
    process = await asyncio.create_subprocess_shell(
        command, cwd=folder, stdin=DEVNULL, stdout=PIPE, stderr=PIPE, start_new_session=True
    )
    try:
        out, err = await asyncio.wait_for(process.communicate(), KEY_COMMAND_SECONDS)
    except TimeoutError:
        raise _login_error(f"gave no key in {KEY_COMMAND_SECONDS} s") from None
    finally:
        if process.returncode is None:
            with suppress(OSError):
                os.killpg(process.pid, signal.SIGKILL)
    key = out.decode(errors="replace").strip().rpartition("\n")[2].strip()
    if process.returncode:
        stderr = one_line(redactor.text(err.decode(errors="replace")), 300)
        raise _login_error(f"ended with exit code {process.returncode} ({stderr})")
    try:
        check_key(key)
    except ValueError:
        raise _login_error("printed no usable key on its last line") from None
    if len(key) >= SHORTEST_KEY:
        redactor.learn(key)
    return key


def _provider(
    settings: Settings, asked: Provider | None, earlier: Connection | None
) -> tuple[Provider, str]:
    if asked:
        return asked, "asked for with --provider"
    if earlier:
        if earlier.provider == "scripted":
            raise UsageError(
                "This agent ran on a ScriptedModel. Pass one again, or name a --provider."
            )
        return earlier.provider, "the agent keeps its provider"
    for name, provider in _SELECTED_BY.items():
        if _value(settings, name):
            return provider, f"{name} is set"
    return "mock", "no provider is configured"


def _served_by(
    provider: Provider,
    wanted: OtherModel,
    own_key: str | None,
    settings: Settings,
    options: Options,
    *,
    keyed: bool = False,
) -> Choice:
    source, api = _PROVIDERS[provider], options.api or "chat"
    usual_url = _url(settings, provider) or source.default_url
    url = _checked_url(wanted.base_url or usual_url, provider, "base_url")
    # The environment's key is for the environment's server, whatever server the agent has.
    key = own_key or (_key(settings, source) if url == usual_url else None)
    if wanted.key_checksum not in (None, key and checksum_of(key)) and not options.api_key_command:
        raise _NoKeyError(
            f"This agent uses {provider} at {url}, and has no key for it: it had that of a Model. "
            "Pass the Model again, or name a --provider to use the environment's server and key."
        )
    needs_key = keyed or url in (OPENAI_URL, ANTHROPIC_URL) or provider == "first"
    if key is None and needs_key and not options.api_key_command:
        names = source.key if url == usual_url else f"{source.key} and {source.url}"
        advice = f" Set {names} in the environment or in .env, or choose another --provider."
        raise _NoKeyError(
            f"This agent uses {provider} at {url}, and has no key for it."
            f"{advice if source.key else ''} From Python, a Model takes an api_key."
        )
    wire: Wire = "responses" if is_openai_itself(url) and not options.api else api
    if provider == "anthropic":
        if not find_spec("anthropic"):
            raise missing_extra("The provider anthropic", "anthropic")
        wire = "messages"
    network = Network.of(settings.variables)
    network.check(url)
    has_own_login = bool(own_key) or (url != usual_url and not options.api_key_command)
    return Choice(
        Connection(provider=provider, model=wanted.name, base_url=url, api=wire, keyed=bool(key)),
        why="",
        key=key,
        network=network,
        settings=wanted.settings,
        key_command=options.api_key_command,
        has_own_login=has_own_login,
        headers=_headers(settings.variables) if provider == "openai" and not has_own_login else {},
    )


def _headers(variables: Mapping[str, str]) -> dict[str, str]:
    """Read the headers as OpenAI's SDK does, but from variables that include those of `.env`."""
    named = {"openai-organization": "OPENAI_ORG_ID", "openai-project": "OPENAI_PROJECT_ID"}
    lines = [(name, f"{header}: {variables.get(name, '')}") for header, name in named.items()]
    custom = "OPENAI_CUSTOM_HEADERS"
    lines += [(custom, line) for line in variables.get(custom, "").split("\n") if line.strip()]
    headers = {}
    for variable, line in lines:
        if not (header := _HEADER.fullmatch(line.strip())):
            form = "lines of `Name: value`, in ASCII" if variable == custom else "ASCII text"
            raise UsageError(f"Bad setting {variable}: it is sent as a header, so it takes {form}.")
        if header[2]:
            headers[header[1].lower()] = header[2]
    return headers


def _with_other_models(first: Choice, settings: Settings, options: Options) -> Choice:
    """Add the fallbacks and the summary model, except any whose key only an earlier run had."""
    remarks: list[str] = []

    def beside(before: Choice, other: OtherModel, role: str) -> Choice | None:
        try:
            return _beside(before, other, settings.model_keys.get(role), settings, options)
        except _NoKeyError:
            if not other.key_checksum:
                raise
            remarks.append(
                f"{other.name} is left out: its key was not stored. Pass its Model again."
            )
            return None

    chain = [first]
    for number, other in enumerate(options.fallback_models, 1):
        chain += filter(None, [beside(chain[-1], other, f"fallback {number}")])
    summary = beside(first, options.summary_model, "summary") if options.summary_model else None
    for one in chain:
        name = one.connection.model
        if one.connection.api == "chat" and TOOLS_ONLY_WITHOUT_REASONING.match(name):
            said = f"{name} takes tools in Chat Completions only with its reasoning turned off."
            remarks.append(f"{said} To keep it on, give --api responses.")
    return replace(first, fallbacks=tuple(chain[1:]), summary=summary, remarks=tuple(remarks))


def _beside(
    before: Choice, other: OtherModel, key: str | None, settings: Settings, options: Options
) -> Choice:
    """Give another model the server and key of the one before it, unless it has its own."""
    connection = before.connection
    provider = other.provider or ("openai" if other.base_url else connection.provider)
    assert provider != "scripted"
    if provider == connection.provider:
        other = replace(other, base_url=other.base_url or connection.base_url)
    is_same_server = provider == connection.provider and other.base_url == connection.base_url
    if is_same_server and not other.key_checksum:
        connection = replace(connection, model=other.name)
        return replace(before, connection=connection, settings=other.settings)
    api = options.api if other.base_url == connection.base_url else None
    return _served_by(
        provider, other, key, settings, replace(options, api=api, api_key_command=None)
    )


def _value(settings: Settings, name: str | None) -> str | None:
    return getattr(settings, name.lower()) if name else None


def _key(settings: Settings, source: _ProviderSettings) -> str | None:
    try:
        return (key := _value(settings, source.key)) and check_key(key)
    except ValueError as error:
        raise UsageError(f"Bad setting {source.key}: {error}.") from None


def _url(settings: Settings, provider: Provider) -> str | None:
    name = _PROVIDERS[provider].url
    return (given := _value(settings, name)) and _checked_url(given, provider, name)


def _checked_url(given: str, provider: Provider | None, name: str) -> str:
    try:
        url = ollama_url(given) if provider == "ollama" else given.rstrip("/")
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
            raise ValueError("it should start with http:// or https:// and name a host")
        if parts.username or parts.query or len(url.split()) > 1:
            raise ValueError("it cannot hold a login, a query or a space")
    except ValueError as error:
        raise UsageError(f"{name} is not a usable URL: {error}.") from None
    return url.removesuffix("/v1") if provider == "anthropic" else url  # its SDK adds that


def _login_error(what: str) -> Pause:
    return Pause("login", f"The --api-key-command {what}. Log in again, or fix the command.")
