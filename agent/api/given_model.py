"""Take an agent's `Model`s apart: into options, which are stored, and keys, which are not."""

from dataclasses import dataclass, field
from typing import Any

from agent.errors import UsageError
from agent.llm.interface import LanguageModel
from agent.state.options import OtherModel, Provider


@dataclass(frozen=True, repr=False)
class GivenModel:
    provider: Provider | None
    options: dict[str, Any] = field(default_factory=dict)
    keys: dict[str, str] = field(default_factory=dict)  # by role
    scripted: LanguageModel | None = None


def given_model(
    model: object, provider: Provider | None, settings: object, fallback: object, summary: object
) -> GivenModel:
    """A `Model` replaces the remembered settings and fallbacks. A name changes only the name."""
    if isinstance(model, str | None) and (settings, fallback, summary) == (None, None, None):
        return GivenModel(provider, {} if model is None else {"model": model})
    # Only now, so that looking at an agent does not wait for these.
    from agent.llm.model import Model, as_model, with_fallbacks
    from agent.llm.providers import checksum_of, request_settings

    if isinstance(model, LanguageModel):
        if any(one is not None for one in (provider, settings, fallback, summary)):
            raise UsageError("A ScriptedModel takes no provider, model_settings or other model.")
        return GivenModel(None, scripted=model)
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
    return GivenModel(provider, options, keys)
