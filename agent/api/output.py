"""`output_type` and `--output-schema`: which shape a run's result must have."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from agent.api.config import Config
from agent.documents import read_json
from agent.errors import UsageError
from agent.state.model import AgentState
from agent.tools.output_type import OutputType

LARGEST_SCHEMA = 100_000  # characters


def output_type_of(given: Config, earlier: AgentState | None) -> OutputType | None:
    """With neither option, the schema that the agent remembers."""
    if given.output_type is not None:
        output = OutputType.of_type(given.output_type)
    elif given.output_schema is not None:
        output = OutputType.of_schema(_schema(given.output_schema))
    elif earlier and earlier.options.output_schema is not None:
        return OutputType(earlier.options.output_schema)
    else:
        return None
    if earlier and (stored := earlier.recovery.output) and not earlier.options.every:
        try:
            output.parse(stored)
        except ValueError as error:
            raise UsageError(
                f"The stored result of {earlier.identity.id} does not fit this output_type or "
                f"--output-schema ({error}). Resume without it, or --redo its last task."
            ) from None
    return output


def _schema(given: object) -> dict[str, Any]:
    found = read_json(Path(given)) if isinstance(given, str) else given
    try:
        if not isinstance(found, Mapping):
            raise TypeError('it is no object such as {"type": "number"}')
        if len(text := json.dumps(dict(found), allow_nan=False)) > LARGEST_SCHEMA:
            raise ValueError(f"it is over the limit of {LARGEST_SCHEMA:,} characters")
    except (TypeError, ValueError) as error:
        raise UsageError(f"--output-schema is not a usable JSON Schema: {error}.") from None
    schema: dict[str, Any] = json.loads(text)
    return schema
