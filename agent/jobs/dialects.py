"""What each scheduler's status command says of a job.

PSI/J's own poller fails every job after three failed queries, and its parsers raise on reasons that
they do not know. So the answers are read here.
"""

import json
import re

# For each job that is known: None while it is queued or running, or how the scheduler ended it,
# which is "" if it did not.
Endings = dict[str, str | None]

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
# A temporary refusal of a job: a busy scheduler, or a cap on queued jobs.
TRANSIENT = re.compile(
    r"timed out|temporarily|try again|unable to contact|(MaxSubmit|GrpSubmit)Job"
    r"|would exceed .*limit of jobs|pending job threshold",
    re.IGNORECASE,
)
NO_PBS_HISTORY = "not configured to maintain job history"
_PBS_GONE = re.compile(r"Unknown Job Id (\d+)|(\d+)\S* Job has finished")


def _slurm(asked: list[str], code: int, out: str, err: str) -> Endings:
    if code:
        raise ValueError(err)
    rows = (line.split() for line in out.splitlines()[1:])
    return {row[0]: _SLURM_ENDS.get(row[1]) for row in rows if row[1:]}


def _pbs(asked: list[str], code: int, out: str, err: str) -> Endings:
    """Reads `qstat -f`, which queries each job in turn, and so may answer for only some."""
    if code and not asked:
        raise ValueError(err)
    known: Endings = {"".join(number): "" for number in _PBS_GONE.findall(err)}
    for listing in re.split(r"^Job Id: ", out.replace("\n\t", ""), flags=re.MULTILINE)[1:]:
        # The first of each name counts: a later one may be a line of an exported variable.
        job = dict(reversed(re.findall(r"^    (\S+) = (.*)", listing, re.MULTILINE)))
        how = f"was ended by PBS ({job.get('comment', 'no reason given')})"
        ending = "" if job.get("Exit_status") == "0" else how
        known[_pbs_number(listing)] = ending if job["job_state"] in ("F", "X") else None
    if missing := [name for name in asked if _pbs_number(name) not in known]:
        said = "\n".join(line for line in err.splitlines() if not _PBS_GONE.search(line))
        raise ValueError(said or f"qstat said nothing of {missing[0]}")
    return {name: known[_pbs_number(name)] for name in asked}


def _pbs_number(native_id: str) -> str:
    """Return an id's number, since the server's name after it may be given in full or not."""
    return re.split(r"\D", native_id, maxsplit=1)[0]


def _lsf(asked: list[str], code: int, out: str, err: str) -> Endings:
    if not out.strip().startswith("{"):
        raise ValueError(err or out)
    endings: Endings = {}
    for job in json.loads(out).get("RECORDS", ()):
        if "ERROR" not in job:
            reason = job.get("EXIT_REASON") or job.get("KILL_REASON") or "no reason given"
            ends = {"DONE": "", "EXIT": f"was ended by LSF ({reason})"}
            endings[job["JOBID"]] = ends.get(job["STAT"])
    return endings


# Each reads the answer of its scheduler's status command, and raises ValueError if there was none.
READERS = {"slurm": _slurm, "pbs": _pbs, "lsf": _lsf}
SUBMIT_PROGRAMS = {"slurm": "sbatch", "pbs": "qsub", "lsf": "bsub"}
