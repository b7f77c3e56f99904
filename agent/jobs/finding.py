"""From a recorded job to its folder, wherever it runs."""

import asyncio
from collections.abc import Iterable
from pathlib import Path

from agent.jobs.batch import BatchJob
from agent.jobs.folder import JobFolder
from agent.state.model import Job


def folder_of(agent_folder: Path, job: Job) -> JobFolder:
    if job.executor == "local":
        return JobFolder(agent_folder, job)
    return BatchJob(agent_folder, job)


async def end_all(agent_folder: Path, jobs: Iterable[Job]) -> None:
    await asyncio.gather(*(folder_of(agent_folder, job).end() for job in jobs))
