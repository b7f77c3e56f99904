"""A command that runs while its task goes on."""

from dataclasses import dataclass

from pydantic import NonNegativeInt

from agent.state.attempt import Job
from agent.state.base import Frozen


@dataclass(frozen=True, kw_only=True, slots=True)
class Background(Frozen):
    job: Job
    task_id: str
    turn: NonNegativeInt  # of the attempt that started it, with which it ends
    read: NonNegativeInt = 0  # bytes of its output that the model has been given
    ended: bool = False  # and the model has been told


def handle_of(job: Job) -> str:
    """Return the name by which the model and the user know a job."""
    return f"job-{job.name.partition('-')[0]}"
