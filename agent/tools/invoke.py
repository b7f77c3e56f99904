"""Call a tool's function, and turn whatever it returns or raises into text."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from agent import threads
from agent.state.clean import Cleaner, as_text
from agent.tools.declare import ToolError


async def invoke(function: Callable[..., Any], arguments: dict[str, Any]) -> object:
    try:
        if inspect.iscoroutinefunction(function):
            return await function(**arguments)
        result = await threads.aside(lambda: function(**arguments))
        return await result if inspect.isawaitable(result) else result
    except (SystemExit, KeyboardInterrupt) as error:  # asyncio would let these end the run
        raise ToolError(f"the tool tried to end the program: {error!r}") from error


def result_text(result: object, cleaner: Cleaner) -> str:
    if isinstance(result, str):
        return result
    if result is None:
        return "Done."
    value = cleaner.value(result.model_dump() if isinstance(result, BaseModel) else result)
    try:
        value = to_jsonable_python(value, fallback=_stand_in, inf_nan_mode="strings")
    except ValueError:
        value = _stand_in(value)
    return as_text(value)


def _stand_in(value: Any) -> object:
    with suppress(Exception):
        return value.tolist()  # NumPy and its kin
    with suppress(Exception):
        return str(value)
    return object.__repr__(value)


def error_text(error: BaseException) -> str:
    if isinstance(error, ToolError):
        return f"Error: {error}"
    return f"Error: {type(error).__name__}: {_stand_in(error)}"
