"""What each scheduler's status command says of a job.

PSI/J's own poller fails every job after three failed queries, and its parsers raise on reasons that
they do not know. So it gives the commands, and the answers are read here.
"""

import json
import re
from collections.abc import Callable
from typing import NamedTuple

# For each job that is known: None while it is queued or running, or how the scheduler ended it,
# which is "" if it did not.
Verdicts = dict[str, str | None]

_SLURM_ENDS = {
    "CD": "",
    "F": "",
    "CA": "was cancelled",
    "PR": "was preempted",
    "TO": "ran out of time",
    "DL": "ran out of time",
    "OOM": "ran out of memory",
    "NF": "lost its node",
    "BF": "lost its node",
}
# A refusal of a job that passes with time: a busy scheduler, or a cap on queued jobs.
PASSING = re.compile(
    r"timed out|temporarily|try again|unable to contact|(MaxSubmit|GrpSubmit)Job"
    r"|would exceed .*limit of jobs|pending job threshold",
    re.IGNORECASE,
)


def _slurm(code: int, out: str, err: str) -> Verdicts:
    if code:
        raise ValueError(err)
    rows = (line.split() for line in out.splitlines()[1:])
    return {row[0]: _SLURM_ENDS.get(row[1]) for row in rows if row[1:]}


def _pbs(code: int, out: str, err: str) -> Verdicts:
    if code and "Unknown Job Id" not in err:
        raise ValueError(err)
    verdicts: Verdicts = {}
    for name, job in json.loads(out or "{}", strict=False).get("Jobs", {}).items():
        how = f"was ended by PBS ({job.get('comment', 'no reason given')})"
        verdicts[name] = (
            None if job["job_state"] not in "FX" else how * (job.get("Exit_status") != 0)
        )
    return verdicts


def _lsf(code: int, out: str, err: str) -> Verdicts:
    if not out.strip().startswith("{"):
        raise ValueError(err or out)
    verdicts: Verdicts = {}
    for job in json.loads(out).get("RECORDS", ()):
        if "ERROR" not in job:
            reason = job.get("EXIT_REASON") or job.get("KILL_REASON") or "no reason given"
            verdicts[job["JOBID"]] = {"DONE": "", "EXIT": f"was ended by LSF ({reason})"}.get(
                job["STAT"]
            )
    return verdicts


class Dialect(NamedTuple):
    submit: str
    read: Callable[[int, str, str], Verdicts]  # raises ValueError if there was no answer
    status_flags: tuple[str, ...] = ()


DIALECTS = {
    "slurm": Dialect("sbatch", _slurm, ("--all",)),  # or it leaves out hidden partitions
    "pbs": Dialect("qsub", _pbs),
    "lsf": Dialect("bsub", _lsf),
}
