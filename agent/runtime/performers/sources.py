"""Read what a prompt needs beyond the agent's state."""

import re
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from agent.common import threads
from agent.common.errors import UsageError
from agent.common.git import git_state
from agent.common.text import one_line
from agent.common.threads import Clock
from agent.memory.recall import for_an_agent
from agent.memory.store import UserStore
from agent.runtime.event_log import EventLog
from agent.runtime.prompts import SHOWN_FILES, Surroundings
from agent.runtime.prompts.feedback import Work
from agent.runtime.prompts.trimming import MOST_PATHS, ends_on_one_line
from agent.runtime.setup import Setup
from agent.state import events as ev
from agent.state.briefing import outline
from agent.state.queries import Past, has_a_workspace
from agent.state.task import Task
from agent.views.report import changed_files
from agent.workspace.access import Workspace
from agent.workspace.worktree import Worktree

MOST_COMMANDS = 30  # that a review is shown
_OF_COMMANDS = (
    '"run_command"',
    '"job_started"',
    '"ending_proposed"',
    '"planned"',
    '"cycle_started"',
)
MOST_MEMORY = 4000  # characters


@dataclass
class StableParts:
    """These parts of a system prompt are read once for an attempt, so that it stays the same."""

    plan: list[str]
    memory: list[str]  # never journaled, so that --forget reaches it


class PromptSources:
    """A prompt gets its view of the workspace, and the user's memory, from here."""

    def __init__(self, log: EventLog, setup: Setup, workspace: Workspace, clock: Clock) -> None:
        self._log, self._setup, self._workspace, self._clock = log, setup, workspace, clock
        self._parts: dict[object, StableParts] = {}

    async def surroundings(self, task: Task | None) -> Surroundings:
        """Look at the workspace, for the first message of a task or, given None, of planning."""
        log, state, root = self._log, self._log.state, self._workspace.root
        is_a_review = task and task.definition.role == "review"

        def look() -> Surroundings:
            work = Work()
            if is_a_review:
                commands = list(islice(_commands(log.past), MOST_COMMANDS))
                work = Work(changed_files(log.writer.paths, state, log.redactor), commands)
            python = _python(root) if "run_command" in state.tool_names else ""
            git = git_state(root) if has_a_workspace(state) else ""
            names = self._names(SHOWN_FILES + 1)
            links = Worktree(branch).linked_folders if (branch := state.options.branch) else []
            return Surroundings(self._clock.now(), names, git, python, links, work)

        return await threads.run(look)

    async def paths(self, said: str) -> list[str]:
        """List the files that a call could name: the visible ones, and hidden ones in `said`."""

        def find() -> list[str]:
            hidden = set(re.findall(r"(?<![\w.])\.\w[\w./-]*\w", said))
            there = (name for name in hidden if (self._workspace.root / name[:200]).is_file())
            return [*self._names(MOST_PATHS + 1), *sorted(there)]

        return await threads.run(find)

    async def stable_parts(self, task: Task | None, budget: int) -> StableParts:
        """Return the parts for this attempt at a task or, given None, for planning."""
        state = self._log.state
        name = (task.id, task.turn) if task else (state.cycle.number, state.goals_planned)
        if task and task.definition.role == "chat":  # its opening has the memory
            return StableParts([], [])
        if name not in self._parts:
            notices: list[str] = []
            memory = await threads.run(lambda: self._memory(budget, notices))
            for text in notices:
                self._log.notice(text)
            tasks = self._log.state.tasks
            live = {(one.id, one.turn) for one in tasks.in_progress()}
            self._parts = {key: parts for key, parts in self._parts.items() if key in live}
            self._parts[name] = StableParts(outline(tasks, task) if task else [], memory)
        return self._parts[name]

    def _names(self, limit: int) -> list[str]:
        if not has_a_workspace(self._log.state):
            return []
        workspace = self._workspace
        return list(map(workspace.name_of, islice(workspace.files(workspace.root), limit)))

    def _memory(self, budget: int, notices: list[str]) -> list[str]:
        state, redactor, setup = self._log.state, self._log.redactor, self._setup
        user, disk = state.identity.user, self._log.writer.disk
        url = state.connection.base_url if state.connection else ""
        try:
            store = UserStore(setup.given.dir, user, disk, redactor, notices.append)
            lines = for_an_agent(
                store, state.goals[-1], min(budget // 10, MOST_MEMORY), url, setup.reranker
            )
        except (UsageError, OSError) as error:
            notices.append(f"Going on without the user's memory: {error}")
            return []
        return list(map(redactor.text, lines))


def _commands(past: Past) -> Iterator[str]:
    """Describe this goal's commands, the latest first, each with both ends of its result."""
    results: dict[str, str] = {}  # by task, of the command whose start comes next
    for event in past(lambda line: any(kind in line for kind in _OF_COMMANDS)):
        match event:
            case ev.Planned() | ev.CycleStarted():
                return
            case ev.CallFinished(name="run_command", content=result):
                results[event.task_id] = result
            case ev.EndingProposed(ending=ending) if event.seconds:
                results[event.task_id] = f"{ending.status}: {ending.result}"
            case ev.JobStarted(job=job, is_check=False):
                result = results.pop(event.task_id, "outcome unknown")
                yield f"- `{one_line(job.command, 200)}`: {ends_on_one_line(result, 240)}"


def _python(root: Path) -> str:
    """Say which Python a command gets, and name an unused environment in the workspace."""
    program = Path(shutil.which("python") or shutil.which("python3") or "")
    said = f"`{program.name}` is {program}." if program.name else "No Python is on the PATH."
    for name in (".venv", "venv"):
        is_active = program.parent.resolve() == (root / name / "bin").resolve()
        if (root / name / "pyvenv.cfg").exists() and not is_active:
            return f"{said} The environment {name} is not active."
    return said
