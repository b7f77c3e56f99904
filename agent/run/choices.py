"""What a model that calls tools through a schema may call next.

A small model repeats itself, and invents paths, however it is told not to. A schema can rule both
out, and unlike a change to the prompt it leaves the server's cache whole.
"""

from collections.abc import Sequence
from typing import Any

from agent.state.model import Message
from agent.tools.declare import Tool
from agent.tools.files import TOOLS as FILE_TOOLS
from agent.tools.workflow import ESSENTIAL

Json = dict[str, Any]

_BOUNDS = ("pattern", "format", "minLength", "maxLength", "minItems", "maxItems")
_RELATIVE_PATH = {"type": "string", "pattern": r'^[^/~"\\][^"\\]*$'}


def choices(tools: Sequence[Tool], messages: Sequence[Message], *, repeating: bool) -> list[Json]:
    latest = next((message.calls for message in reversed(messages) if message.calls), ())
    barred = {call.name for call in latest if repeating} - set(ESSENTIAL)
    return [_narrowed(tool) for tool in tools if tool.name not in barred]


def _narrowed(tool: Tool) -> Json:
    parameters = _unbounded(tool.spec["parameters"])
    if tool.function in FILE_TOOLS:
        parameters["properties"]["path"] = _RELATIVE_PATH
    return tool.spec | {"parameters": parameters}


def _unbounded(node: Any) -> Any:
    """Ollama refuses a whole schema for one bound that it cannot compile. Ours are checked later."""
    if isinstance(node, list):
        return list(map(_unbounded, node))
    if not isinstance(node, dict):
        return node
    bounds = _BOUNDS if isinstance(node.get("type"), str) else ()
    return {key: _unbounded(value) for key, value in node.items() if key not in bounds}
