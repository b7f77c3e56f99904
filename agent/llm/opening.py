"""Create the model for a chosen provider. It connects at its first request."""

from dataclasses import replace
from datetime import datetime

from agent.llm.fallback import SECONDS_BEFORE_FALLBACK, Member, ModelGroup
from agent.llm.interface import LanguageModel
from agent.llm.mock import MockModel
from agent.llm.providers import Choice
from agent.llm.remote import RemoteModel
from agent.llm.retries import RetryPolicy
from agent.llm.shared_backoff import SharedBackoffs
from agent.llm.traced import TracedModel
from agent.state.clean import Cleaner
from agent.state.options import Options


def open_model(
    choice: Choice,
    options: Options,
    retries: RetryPolicy,
    cleaner: Cleaner,
    deadline: float,
    down_until: dict[int, datetime] | None = None,
    backoffs: SharedBackoffs | None = None,
) -> LanguageModel:
    def opened(one: Choice, policy: RetryPolicy) -> LanguageModel:
        model = one.model
        if one.connection.provider == "mock":
            model = MockModel(options.mock_delay, policy.clock)
        model = model or RemoteModel(one, options.workspace, policy, cleaner, deadline, backoffs)
        return TracedModel(model, one.connection)

    if not (choice.fallbacks or choice.summary):
        return opened(choice, retries)
    seconds = min(retries.seconds, SECONDS_BEFORE_FALLBACK if choice.fallbacks else 0)
    briefly = replace(retries, seconds=seconds, held_until=None, is_hard_limit=True)

    def member(place: int, one: Choice) -> Member:
        return Member(place, one.connection.model, opened(one, briefly))

    chain = [member(*one) for one in enumerate((choice, *choice.fallbacks))]
    summary = member(len(chain), choice.summary) if choice.summary else None
    return ModelGroup(chain, summary, retries, {} if down_until is None else down_until)
