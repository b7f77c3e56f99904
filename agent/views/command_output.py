"""The last lines of the commands that are running."""

from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from agent.job_output import last_lines
from agent.jobs.runner import is_running
from agent.state.background import handle_of
from agent.state.model import AgentState
from agent.state.queries import live_jobs

MOST_COMMANDS, MOST_LINES = 20, 10


def command_output(folder: Path, state: AgentState) -> list[dict[str, Any]]:
    """Return the last lines of the first commands that have any: a sweep may have thousands."""
    return list(islice(_outputs(folder, state), MOST_COMMANDS))


def _outputs(folder: Path, state: AgentState) -> Iterator[dict[str, Any]]:
    for task in state.tasks.in_progress():
        for job in live_jobs(state, task):
            if (lines := last_lines(folder, job.name, MOST_LINES)) and is_running(folder, job):
                yield {
                    "task_id": task.id,
                    "job": handle_of(job),
                    "command": job.command,
                    "background": job.background,
                    "last_lines": lines,
                }
