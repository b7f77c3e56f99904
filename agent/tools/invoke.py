"""Call a tool's function, and turn whatever it returns or raises into text."""

import asyncio
import inspect
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from agent import threads
from agent.state.clean import Cleaner, as_text
from agent.tools.containment import contained, describe, start_contained

# Calls that were cancelled, and whose threads or processes may run on for ever.
cut_off: set[object] = set()


async def invoke(function: Callable[..., Any], arguments: dict[str, Any]) -> object:
    """Raises only an Exception or CancelledError, whatever the function raises."""

    def call() -> object:
        with contained():
            return function(**arguments)

    thread = None if inspect.iscoroutinefunction(function) else threads.start(call)
    try:
        result = await asyncio.wrap_future(thread) if thread else call()
        return await start_contained(result) if inspect.isawaitable(result) else result
    except asyncio.CancelledError:
        if (task := asyncio.current_task()) and task.cancelling():
            running = thread if thread and not thread.done() else None
            cut_off.add(running)  # of an async tool, there is no telling when they have ended
            if running:
                running.add_done_callback(cut_off.discard)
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
