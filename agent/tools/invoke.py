"""Call a tool's function, and turn whatever it returns or raises into text."""

import asyncio
import inspect
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from agent.state.clean import Cleaner, as_text
from agent.tools.containment import call_back, contained, describe

# Calls that were cancelled, and whose threads or processes may run on for ever.
cut_off: set[object] = set()


async def invoke(function: Callable[..., Any], arguments: dict[str, Any]) -> object:
    """Call a tool's function, and note it in `cut_off` if a cancellation may leave it running."""
    returned: Future[None] = Future()

    def call() -> object:
        try:
            return function(**arguments)
        finally:
            returned.set_result(None)

    try:
        return await call_back(call, may_block=not inspect.iscoroutinefunction(function))
    except asyncio.CancelledError:
        if (task := asyncio.current_task()) and task.cancelling():
            # Of an async tool, there is no telling when they have ended.
            cut_off.add(None if returned.done() else returned)
            returned.add_done_callback(cut_off.discard)
        raise


@contained()  # a generator, a serializer or `__str__` is the user's code too
def result_text(result: object, cleaner: Cleaner) -> str:
    if isinstance(result, str):
        return result
    if result is None:
        return "Done."
    value = cleaner.value(result.model_dump() if isinstance(result, BaseModel) else result)
    try:
        value = to_jsonable_python(value, fallback=_json_fallback, inf_nan_mode="strings")
    except ValueError:
        value = _json_fallback(value)
    return as_text(value)


def _json_fallback(value: Any) -> object:
    with suppress(Exception):
        return value.tolist()  # NumPy and similar arrays
    with suppress(Exception):
        return str(value)
    return object.__repr__(value)


def error_text(error: BaseException) -> str:
    return f"Error: {describe(error)}"
