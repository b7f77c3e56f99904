"""Create the model for a chosen provider. It connects at its first request."""

from agent.llm.interface import Model
from agent.llm.mock import MockModel
from agent.llm.providers import Choice
from agent.llm.remote import RemoteModel
from agent.llm.retries import RetryPolicy
from agent.state.clean import Cleaner
from agent.state.options import Options


def open_model(
    choice: Choice, options: Options, retries: RetryPolicy, cleaner: Cleaner, deadline: float
) -> Model:
    if choice.connection.provider == "mock":
        return MockModel(options.mock_delay, retries.clock)
    return RemoteModel(choice, options, retries, cleaner, deadline)
