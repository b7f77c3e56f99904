"""What a model that calls tools through a schema may call next.

A small model repeats itself, and invents paths, however it is told not to. A schema can rule both
out, and unlike a change to the prompt it leaves the server's cache whole.
"""

import re
from collections.abc import Sequence

from agent.llm.interface import Json
from agent.llm.schemas import portable
from agent.output_files import PREFIX
from agent.state.model import ENDING_TOOLS, AgentState, Message
from agent.state.queries import messages_of
from agent.state.task import Task
from agent.tools import evidence, files, planning
from agent.tools.declare import Tool

MOST_PATHS = 200  # in a larger workspace a path is free text
# The one pattern that is sent: it is written for llama.cpp's grammar, and steers the model.
_NEW_PATH = {"type": "string", "pattern": r'^[^/~"\\?*<> ][^"\\]*$'}
# Not write_file, with which it would make up the file that is missing.
_CORRECTING = {"read_file", "edit_file", "run_command", "edit_task"}
_REFERENCE = re.compile(rf"{PREFIX}[\w/-]+\.\w+")


def choices(
    tools: Sequence[Tool], state: AgentState, task: Task, names: list[str], page_bytes: int
) -> list[Json]:
    """Return the specs of the calls that are allowed. `names` lists the workspace's files."""
    messages, conversation = messages_of(state, task.id), task.conversation
    said = " ".join(message.content for message in messages)
    barred = set() if state.findings else {"recall_finding"}
    if not (conversation.summary or "search_history(" in said):
        barred.add("search_history")
    if conversation.repeats:
        replies = [one.calls for one in messages if one.calls][-conversation.repeats :]
        barred |= {call.name for calls in replies for call in calls} - set(ENDING_TOOLS)
    if state.quirks.small:
        barred |= _premature(task, messages, names, {tool.name for tool in tools} - barred)
    references = _REFERENCE.findall(said)
    paths = list(dict.fromkeys((*names, *references)))
    if len(paths) > MOST_PATHS or not all(path.isprintable() for path in paths):
        paths = []
    if paths and all(path in said for path in paths):
        barred.add("list_files")
    sizes = (len(one.content.encode()) for one in messages if one.role == "tool")
    paged = bool(references) or max(sizes, default=0) > page_bytes // 2  # it may have a next page
    swept, allowed = bool(state.tasks.graph.members), (t for t in tools if t.name not in barred)
    return [_narrowed(tool, paths, paged=paged, swept=swept) for tool in allowed]


def _premature(task: Task, messages: list[Message], names: list[str], tools: set[str]) -> set[str]:
    """List the tools to bar, as a small model answers before reading and gives up too soon."""
    is_first_error = messages[-1].failed and sum(one.failed for one in messages) == 1
    if (is_first_error or evidence.is_refusal(messages[-1])) and (useful := tools & _CORRECTING):
        return tools - useful
    is_first = not (task.conversation.summary or any(one.calls for one in messages))
    if is_first and "read_file" in tools and any(name in task.description for name in names):
        return {*ENDING_TOOLS, "search_files"}
    return set()


def _narrowed(tool: Tool, paths: list[str], *, paged: bool, swept: bool) -> Json:
    parameters = portable(tool.spec)["parameters"]
    properties = parameters["properties"]
    if tool.is_built_in:  # a grammar costs no tokens
        parameters["additionalProperties"] = False
    if tool.function is planning.add_task:
        for name in ("after", "inputs", "allow_failure"):
            del properties[name]
    if tool.function is planning.get_progress and not swept:
        properties.clear()
    if tool.function is files.read_file and not paged:
        del properties["offset"]
    if tool.function in (files.read_file, files.edit_file) and paths:
        properties["path"] = {"type": "string", "enum": paths}
    elif tool.function in (files.list_files, files.search_files) and paths:
        del properties["path"]  # all of so small a workspace fits in one result
    elif tool.function in files.TOOLS:
        properties["path"] = _NEW_PATH
    return tool.spec | {"parameters": parameters}
