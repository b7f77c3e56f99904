"""What a model that calls tools through a schema may call next.

A small model repeats itself, and invents paths, however it is told not to. A schema can rule both
out, and unlike a change to the prompt it leaves the server's cache whole.
"""

import re
from collections.abc import Sequence
from itertools import islice

from agent.llm.interface import Json
from agent.llm.schemas import portable
from agent.state.model import AgentState, Task
from agent.state.queries import messages_of
from agent.tools import files, planning
from agent.tools.declare import Tool
from agent.tools.outputs import PREFIX
from agent.tools.workflow import ESSENTIAL
from agent.tools.workspace import Workspace

MOST_PATHS = 200  # in a larger workspace a path is free text
# The one pattern that is sent: it is written for llama.cpp's grammar, and steers the model.
_NEW_PATH = {"type": "string", "pattern": r'^[^/~"\\?*<> ][^"\\]*$'}
_SAVED_OUTPUT = re.compile(rf'path="({PREFIX}[^"]+)"')


def choices(
    tools: Sequence[Tool], state: AgentState, task: Task, workspace: Workspace
) -> list[Json]:
    messages, work = messages_of(state, task.id), state.tasks[task.id].work
    said = " ".join(message.content for message in messages)
    barred = set() if state.findings else {"recall_finding"}
    if not (work and work.summary):
        barred.add("search_history")
    if work and work.repeats:
        replies = [message.calls for message in messages if message.calls][-work.repeats :]
        barred |= {call.name for calls in replies for call in calls} - set(ESSENTIAL)
    paths, paged = _paths(workspace, said), "offset=" in said
    if paths and all(path in said for path in paths):
        barred.add("list_files")
    swept, allowed = "get_progress(task=" in said, (t for t in tools if t.name not in barred)
    return [_narrowed(tool, paths, paged=paged, swept=swept) for tool in allowed]


def _paths(workspace: Workspace, said: str) -> list[str]:
    """Every file that could be meant, or none if they are too many to list."""
    names = list(map(workspace.name_of, islice(workspace.files(workspace.root), MOST_PATHS + 1)))
    hidden = set(re.findall(r"(?<![\w.])\.\w[\w./-]*\w", said))
    names += sorted(name for name in hidden if (workspace.root / name[:200]).is_file())
    names += _SAVED_OUTPUT.findall(said)
    usable = len(names) <= MOST_PATHS and all(name.isprintable() for name in names)
    return list(dict.fromkeys(names)) if usable else []


def _narrowed(tool: Tool, paths: list[str], *, paged: bool, swept: bool) -> Json:
    parameters = portable(tool.spec)["parameters"]
    properties = parameters["properties"]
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
