"""Which commands run in the sandbox, and what is said when it is the likely cause of a failure."""

import re

from agent.prompt import feedback
from agent.state import sandbox_policy
from agent.state.attempt import Job
from agent.state.exits import Exit
from agent.state.model import AgentState
from agent.state.task import Task

_FILES = re.compile(r"read-only file ?system|readonly database|device or resource busy", re.I)
_NETWORK = re.compile(
    r"network is unreachable|name resolution|resolve host|name or service not known|ENETUNREACH"
    r"|connection refused|ECONNREFUSED|EAI_AGAIN|(failed|unable|n't|not) (to )?connect",
    re.I,
)
_DENIED = re.compile(r"permission denied|operation not permitted|no such process", re.I)
# Commands that fail with no message, or as if a hidden file had never been there.
_ONLINE = re.compile(r"\b(curl|wget|nc|ssh|scp|ping|(pip3?|npm|conda) install)\b|://")
_HIDDEN = re.compile(r"\bcheckpoints\b|/tmp/|\.(ssh|aws|netrc|kube|docker)\b|\bs(batch|run)\b")
_ENV_FILE = re.compile(r"(?<!\w)\.env\b")  # it reads as empty, so nothing need fail


def is_confined(state: AgentState, task: Task, job: Job) -> bool:
    options, defined = state.options, task.definition
    if not job.by_model and task.attempt and task.attempt.ending:
        return sandbox_policy.confines_the_check(options, defined, job.command)
    if not defined.run:
        return sandbox_policy.confines_the_model(options, defined) and not job.outside
    # A model's command that the sandbox let start without approval stays in it.
    attempt = (state.tasks.get(task.parent) or task).attempt
    began_in_it = bool(job.by_model and attempt and attempt.sandboxed and not options.yes)
    return began_in_it or sandbox_policy.confines_the_run(options, defined)


def guards_originals(state: AgentState, job: Job) -> bool:
    """Whether the person's files that the history cannot restore are read-only to the job."""
    options = state.options
    return job.sandboxed and job.by_model and options.sandbox is None and options.history


def with_sandbox_note(state: AgentState, job: Job, exit: Exit | None, output: str) -> str:
    if not job.sandboxed:
        return output
    has_failed = bool(exit and exit.ended == "exited" and not exit.succeeded)
    is_offline = _NETWORK.search(output) or (has_failed and _ONLINE.search(job.command))
    causes = [feedback.NO_NETWORK] if is_offline and not state.options.network else []
    if _FILES.search(output):
        causes += [feedback.READ_ONLY, *[feedback.ORIGINALS] * guards_originals(state, job)]
    is_hidden = _ENV_FILE.search(job.command) or (has_failed and _HIDDEN.search(job.command))
    if is_hidden or _DENIED.search(output):
        causes.append(feedback.HIDDEN)
    if not causes:
        return output
    advice = feedback.ASK_FOR_OUTSIDE if job.by_model else feedback.WIDEN_THE_SANDBOX
    return f"{output.rstrip()}\n{feedback.SANDBOXED.format(' '.join(causes), advice)}".lstrip()
