"""`Model`: which model an agent uses, where it is served, and with what key."""

from collections.abc import Iterator, Mapping
from typing import Any, get_args

from agent.errors import UsageError
from agent.llm.interface import LanguageModel
from agent.llm.providers import checked_url, request_settings
from agent.settings import check_key
from agent.state.options import Provider


class Model:
    """What is left out comes from the environment or, for a fallback, from the model before it.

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
        self.base_url = base_url and checked_url(base_url.strip(), provider, "base_url")
        self.settings = request_settings({} if settings is None else settings, "settings")
        self.fallback = None if fallback is None else as_model(fallback, "fallback")

    def __repr__(self) -> str:
        return f"Model({self.name!r}, provider={self.provider!r}, base_url={self.base_url!r})"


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
