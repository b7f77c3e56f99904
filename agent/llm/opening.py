"""From a choice of provider to a model that can be asked."""

from agent.llm.interface import Model
from agent.llm.mock import MockModel
from agent.llm.providers import Choice
from agent.llm.retries import Patience
from agent.state.clean import Cleaner


def open_model(
    choice: Choice, patience: Patience, cleaner: Cleaner, deadline: float, mock_delay: float
) -> Model:
    if choice.connection.provider == "mock":
        return MockModel(mock_delay, patience.clock)
    from agent.llm.remote import RemoteModel  # the SDK takes most of a second to import

    return RemoteModel(choice, patience, cleaner, deadline)
