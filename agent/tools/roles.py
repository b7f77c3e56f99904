"""The tools that a task may call. A review may look, and may not change anything itself."""

from collections.abc import Mapping

from agent.state.task import Task
from agent.tools.declare import Tool

_FOR_A_REVIEW = frozenset(
    "read_file list_files search_files view_image search_history get_progress recall_finding "
    "run_command check_command stop_command add_task remember_finding forget_finding ask_user "
    "notify_user mark_task_complete mark_task_failed".split()
)
_BY_ROLE: dict[str | None, frozenset[str]] = {
    "review": _FOR_A_REVIEW,
    "output": _FOR_A_REVIEW - {"add_task", "run_command", "check_command", "stop_command"},
}
# A turn of a chat has no plan to change, and its reply is its way to ask or tell the user.
FOR_A_CHAT = frozenset(
    "read_file list_files search_files view_image write_file edit_file search_history "
    "run_command check_command stop_command".split()
)


def tools_for(task: Task, tools: Mapping[str, Tool]) -> Mapping[str, Tool]:
    """Nothing says whether a user's tool only reads, so a review gets none of those."""
    if not (names := _BY_ROLE.get(task.definition.role)):
        return tools
    return {name: tool for name, tool in tools.items() if name in names and tool.is_built_in}
