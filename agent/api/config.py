"""Check the keywords of `Agent` and turn them into a `Config`, without loading the runtime."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from agent.api.callbacks import Observer, OnRequest
from agent.api.temporal import checked_address
from agent.common.errors import UsageError
from agent.common.settings import SHORTEST_KEY, Settings, load_settings
from agent.llm.interface import LanguageModel
from agent.state.options import NOT_STORED, STORED, Option, OtherModel, Provider, UnstoredOptions
from agent.state.readiness import Role
from agent.store.bucket import mirror_url
from agent.store.layout import check_id

if TYPE_CHECKING:
    from agent.memory.recall import ChatOpening

_OF_THE_MODEL = ("model", "provider", "model_settings", "fallback_model", "summary_model")


@dataclass(frozen=True, kw_only=True, repr=False)  # it holds secrets
class Config(UnstoredOptions):
    """A config holds all that one `Agent` object was given, once that has been checked."""

    dir: Path
    settings: Settings
    goal: str | None
    options: dict[str, Any]  # those that an agent remembers, and that were given
    functions: Sequence[Callable[..., Any]]
    on_event: Observer | None
    on_request: OnRequest | None
    scripted: LanguageModel | None
    role: Role = "run"
    queue: str | None = None  # that a Temporal worker has taken the agent from
    chat: "ChatOpening | None" = None  # if the run is a turn of a chat
    requests_made: int = 0  # by earlier turns, so that no number is used twice


@dataclass(frozen=True, repr=False)
class _GivenModel:
    provider: Provider | None
    options: dict[str, Any] = field(default_factory=dict)
    keys: dict[str, str] = field(default_factory=dict)  # by role
    scripted: LanguageModel | None = None


def configure(keywords: Mapping[str, Any]) -> Config:
    """Check the keywords of `Agent`, and sort them by whether they are stored."""
    _check_keywords(keywords)
    model = _given_model(*(keywords[name] for name in _OF_THE_MODEL))
    keys = {key: "an api_key" for key in model.keys.values() if len(key) >= SHORTEST_KEY}
    settings = load_settings(trust=keywords["trust"]).with_secrets(keys)
    settings = settings.model_copy(update={"model_keys": model.keys})
    if notify := keywords["notify"] or settings.stayer_notify:
        settings = settings.with_secrets({notify: "STAYER_NOTIFY"})
    tools, mirror = as_list(keywords["tools"]), keywords["mirror"]
    if not all(callable(one) or isinstance(one, str | os.PathLike) for one in tools):
        raise UsageError("tools takes functions, and paths of files.")
    given = {name: keywords[name] for name in STORED if name not in _OF_THE_MODEL} | {
        "tools": [one for one in tools if not callable(one)] or None,
        "mirror": None if mirror is None else mirror_url(mirror),
        "temporal": checked_address(keywords["temporal"]),
        "price": price.split(",") if isinstance(price := keywords["price"], str) else price,
    }
    options = {
        name: _as_stored(STORED[name], one) for name, one in given.items() if one is not None
    }
    if address := options.get("temporal"):
        options["temporal_queue"] = None if address == "off" else settings.stayer_temporal_queue
    if model.provider:
        options["mock"] = model.provider == "mock"
    if keywords["deps"] is not None:
        options["deps"] = True
    if notify:
        options["notify"] = True
    for_this_call: dict[str, Any] = {name: keywords[name] for name in NOT_STORED} | {
        "dir": settings.folder(keywords["dir"], must_exist=bool(keywords["resume"]) and not mirror),
        "provider": model.provider,
        "notify": notify,
    }
    if isinstance(schema := keywords["output_schema"], str | os.PathLike):
        for_this_call["output_schema"] = _absolute(schema)
    return Config(
        **for_this_call,
        settings=settings,
        goal=keywords["goal"],
        options=options | model.options,
        functions=list(filter(callable, tools)),
        on_event=keywords["on_event"],
        on_request=keywords["on_request"],
        scripted=model.scripted,
    )


def _check_keywords(keywords: Mapping[str, Any]) -> None:
    if keywords["resume"] and any(keywords[name] for name in ("goal", "plan", "id")):
        raise UsageError("Resuming takes no goal, plan or id: the agent has its own.")
    for name, kind in (("notify", str), ("user", str), ("trust", bool)):
        if not isinstance(keywords[name], kind | None):
            raise UsageError(f"Bad option {name}: it takes a {kind.__name__}.")
    if isinstance(keywords["price"], str) and keywords["price"].count(",") != 1:
        raise UsageError("Bad option price: it takes two numbers, IN,OUT, such as 3,15.")
    if keywords["id"] is not None:
        check_id(keywords["id"])
    if keywords["output_type"] is not None and keywords["output_schema"] is not None:
        raise UsageError("output_type and output_schema do not go together.")
    check_callbacks(on_event=keywords["on_event"], on_request=keywords["on_request"])


def check_callbacks(**callbacks: object) -> None:
    for name, callback in callbacks.items():
        if not (callback is None or callable(callback)):
            raise UsageError(f"{name} must be a function.")


def _as_stored(option: Option, given: object) -> object:
    """Return a given value with its paths made absolute, and as a list if the option is one."""
    if not (option.is_list or (option.is_list_or_switch and isinstance(given, Iterable))):
        return _absolute(given) if option.path and not (option.off and given == "off") else given
    values = as_list(given)
    if option.off and "off" in values:
        if len(values) > 1:
            raise UsageError("`off` clears the list, so it stands alone. For a file, write ./off.")
        return []
    if option.path:
        return list(map(os.fspath if option.path == "pattern" else _absolute, values))
    return values


def _absolute(path: object) -> str:
    if not isinstance(path, str | os.PathLike):
        raise UsageError(f"An option that takes a path was given {path!r}.")
    given = Path(path).expanduser()
    typed = Path(os.path.abspath(given))  # noqa: PTH100
    # Resolved, a descriptor's path would name something that the user never typed.
    is_descriptor = typed.is_relative_to("/dev/fd") or typed == Path("/dev/stdin")
    is_special = os.path.exists(given) and not (given.is_file() or given.is_dir())  # noqa: PTH110
    return str(typed if is_descriptor or is_special else given.resolve())


def as_list(given: object) -> list[Any]:
    if isinstance(given, Iterable) and not isinstance(given, str):
        return list(given)
    return [] if given is None else [given]


def _given_model(
    model: object, provider: Provider | None, settings: object, fallback: object, summary: object
) -> _GivenModel:
    """Take the given models apart into options, which are stored, and keys, which are not.

    A `Model` replaces the remembered settings and fallbacks. A name changes only the name.
    """
    if isinstance(model, str | None) and (settings, fallback, summary) == (None, None, None):
        return _GivenModel(provider, {} if model is None else {"model": model})
    # Only now, so that looking at an agent does not wait for these.
    from agent.llm.providers import Model, as_model, checksum_of, request_settings, with_fallbacks

    if isinstance(model, LanguageModel):
        if any(one is not None for one in (provider, settings, fallback, summary)):
            raise UsageError("A ScriptedModel takes no provider, model_settings or other model.")
        return _GivenModel(None, scripted=model)
    options: dict[str, Any] = {} if model is None else {"model": model}
    keys: dict[str, str] = {}

    def stored(other: Model, role: str) -> OtherModel:
        keys.update({role: other.api_key} if other.api_key else {})
        fields = {
            name: getattr(other, name) for name in ("name", "provider", "base_url", "settings")
        }
        return OtherModel(**fields, key_checksum=other.api_key and checksum_of(other.api_key))

    if isinstance(model, Model):
        if provider and model.provider not in (None, provider):
            raise UsageError(f"provider is {provider}, and that of the Model is {model.provider}.")
        if model.fallback and fallback is not None:
            raise UsageError("fallback_model is given, and the Model has a fallback too.")
        has_a_server = model.base_url or model.api_key
        provider = provider or model.provider or ("openai" if has_a_server else None)
        own = stored(model, "model")
        options = {"model": own.name, "model_settings": own.settings}
        if has_a_server:
            options |= {"base_url": own.base_url, "key_checksum": own.key_checksum}
        fallback = fallback if fallback is not None else model.fallback or "off"
    elif not isinstance(model, str | None):
        raise UsageError("model must be a model's name, or a Model.")
    if settings is not None:
        more = request_settings(settings, "model_settings (--model-settings)")
        options["model_settings"] = options.get("model_settings", {}) | more
    if fallback is not None:
        chain = with_fallbacks(None if fallback == "off" else as_model(fallback, "fallback_model"))
        options["fallback_models"] = [stored(m, f"fallback {n}") for n, m in enumerate(chain, 1)]
    if summary is not None:
        other = None if summary == "off" else as_model(summary, "summary_model")
        if other and other.fallback:
            raise UsageError("summary_model takes no fallback: the agent's model is that.")
        options["summary_model"] = other and stored(other, "summary")
    return _GivenModel(provider, options, keys)
