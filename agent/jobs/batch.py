"""Run commands as cluster jobs, which PSI/J submits to Slurm, PBS or LSF.

The same supervisor runs in a cluster job, and its folder is still the claim. So a job that was
submitted twice, around a crash, runs once: the second copy finds it claimed.
"""

import asyncio
import io
import json
import logging
import math
import re
import shlex
import shutil
import subprocess
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from contextvars import ContextVar
from datetime import timedelta
from functools import cached_property, partial
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace
from typing import IO, Any

from agent.common import threads
from agent.common.errors import Pause, UsageError, missing_extra
from agent.common.fs import Disk, start_of
from agent.common.settings import LARGEST_FILE, command_environment, config_file, env_files
from agent.common.text import one_line
from agent.common.threads import Clock
from agent.jobs.local import SUPERVISOR
from agent.state.attempt import Exit, Job, Resources
from agent.store.job_files import JobFolder

LAG = 90  # seconds for which a shared filesystem may not show a node's last write
SHORTEST_GAP = 2  # seconds between two queries
LONGEST_GAP = 30
DEADLINE = 120  # seconds for one of the scheduler's commands
SUBMIT_PROGRAMS = {"slurm": "sbatch", "pbs": "qsub", "lsf": "bsub"}
_EXIT_CODE_LINE = re.compile(r'^echo "\$\?" > ".*\.ec"$', re.MULTILINE)
# The environment that the job being submitted inherits. PSI/J would write it into the script.
_ENVIRONMENT: ContextVar[dict[str, str] | None] = ContextVar("environment", default=None)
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
_TRANSIENT = re.compile(
    r"timed out|temporarily|try again|unable to contact|(MaxSubmit|GrpSubmit)Job"
    r"|would exceed .*limit of jobs|pending job threshold",
    re.IGNORECASE,
)
_NO_PBS_HISTORY = "not configured to maintain job history"
_PBS_GONE = re.compile(r"Unknown Job Id (\d+)|(\d+)\S* Job has finished")

# In the main thread, importing PSI/J would take SIGCHLD. In any other it logs that it could not.
logging.getLogger("psij").addHandler(logging.NullHandler())


class _SchedulerDownError(Exception):
    """The scheduler failed to take a job, for a cause that is not the job's."""


class _RejectedError(Exception):
    """The scheduler did not take a job."""


def check_executor(name: str) -> None:
    if not find_spec("psij"):
        raise missing_extra(f"The executor {name}", "cluster")
    if not shutil.which(program := SUBMIT_PROGRAMS[name]):
        raise UsageError(f"The executor {name} needs `{program}`, which is not on the PATH.")


class BatchExecutor:
    """Runs one run's jobs on a scheduler, with one query for all and retries in an outage."""

    def __init__(
        self,
        name: str,
        agent_folder: Path,
        disk: Disk,
        retry_seconds: float,
        announce: Callable[[str], None],
        clock: Clock,
    ) -> None:
        self._files, self._disk = partial(JobFolder, agent_folder), disk
        self._scheduler = _BatchScheduler(name, agent_folder / "scheduler")
        self._retry_seconds, self._announce, self._clock = retry_seconds, announce, clock
        self._thread_limit = asyncio.Semaphore(8)
        self._submitting, self._asking = asyncio.Lock(), asyncio.Lock()
        self._watched: set[str] = set()
        self._endings: Endings = {}  # of the jobs that were watched when the last query began
        self._asked_at = -math.inf
        self._failures: dict[str, tuple[float, str]] = {}  # since when, and what was said

    async def start(
        self, job: Job, order: dict[str, Any], env: dict[str, str], secrets: list[str]
    ) -> str | None:
        """Submit the job and return its id. If it is refused, that is its exit, and it has none."""
        order = order | {"format_version": 1}
        order["secret_names"] = [name for name, value in env.items() if value in secrets]
        async with self._thread_limit:
            await threads.run(partial(self._write_order, job, order, secrets))
        try:
            return await self._submit(job, env)
        except _RejectedError as error:
            refused = Exit(ended="scheduler", detail=f"was refused: {error}")
            await threads.run(partial(self._files(job).end_unstarted, refused))
            return None

    async def wait(self, job: Job) -> Exit:
        files = self._files(job)
        if files.is_packed:
            return files.exit() or Exit(ended="lost")
        if files.is_elsewhere:
            return Exit(ended="elsewhere")
        began, asked = time.monotonic(), set()
        try:
            while not ((exit := files.exit()) and _is_final(exit, files)):
                asked.add(native_id := self._native_id(job))
                files.check_space(age := time.monotonic() - began)
                ending = await self._ending(native_id, 0 if exit else age)
                ended = ending is not None and native_id == self._native_id(job)
                if ended and (exit := await threads.run(partial(self._exit_after, job, ending))):
                    break
                await asyncio.sleep(min(0.1 + age / 20, 5))
        finally:
            self._watched -= asked
        await threads.run(partial(self._tidy, job))
        return exit

    async def cancel(self, job: Job) -> None:
        """End the job. If the scheduler does not answer, the job finds itself cancelled."""
        files, cancelled = self._files(job), Exit(ended="cancelled")
        if files.exit() or files.is_packed or files.is_elsewhere:
            return
        if not await threads.run(partial(files.end_unstarted, cancelled)):
            files.request_cancel()
        for native_id in filter(None, {self._native_id(job), job.native_id}):
            with suppress(TimeoutError):
                await asyncio.wait_for(threads.run(partial(self._scheduler.cancel, native_id)), 5)
        if not files.exit():  # the scheduler may kill its supervisor before that can say so
            await threads.run(partial(files.write_exit, cancelled))

    async def _submit(self, job: Job, env: dict[str, str]) -> str:
        """Submit a job, through any outage. Give up once a working scheduler has refused twice."""
        import tenacity  # --show imports this module, and never submits

        through_outages = tenacity.AsyncRetrying(
            retry=tenacity.retry_if_exception_type(_SchedulerDownError),
            wait=lambda attempt: _gap_after(attempt.idle_for),
            sleep=self._clock.sleep,
        )
        twice = tenacity.AsyncRetrying(
            retry=tenacity.retry_if_exception_type(_RejectedError),
            stop=tenacity.stop_after_attempt(2),
            reraise=True,
        )
        async with self._submitting:
            return await twice(through_outages, self._submit_once, job, env)

    async def _submit_once(self, job: Job, env: dict[str, str]) -> str:
        self._check_deadline("submit")
        order = self._files(job).order
        try:
            native_id = await threads.run(partial(self._scheduler.submit, job, order, env))
        except _RejectedError as error:
            if _TRANSIENT.search(str(error)) or not await self._ask():
                self._note_failure("submit", str(error))
                raise _SchedulerDownError from error
            self._failures.pop("submit", None)
            raise
        self._failures.pop("submit", None)
        return native_id

    async def _ending(self, native_id: str, age: float) -> str | None:
        """Return how the scheduler ended a job, "" if it ended otherwise, or None if it goes on."""
        self._watched.add(native_id)
        async with self._asking:
            if time.monotonic() - self._asked_at >= _gap_after(age):
                await self._ask()
        self._check_deadline("query")
        return self._endings.get(native_id)

    async def _ask(self) -> bool:
        watched = sorted(self._watched)
        try:
            known = await threads.run(partial(self._scheduler.query, list(filter(None, watched))))
        except (ValueError, KeyError) as error:
            self._note_failure("query", str(error))
            return False
        finally:
            self._asked_at = time.monotonic()
        self._endings = {name: known.get(name, "") for name in watched}
        if self._failures.pop("query", None):
            self._announce("The scheduler answers again.")
        return True

    def _note_failure(self, kind: str, said: str) -> None:
        if not self._failures:
            self._announce(f"The scheduler failed ({one_line(said, 200)}). Trying again.")
        self._failures.setdefault(kind, (self._clock.now().timestamp(), one_line(said, 200)))

    def _check_deadline(self, kind: str) -> None:
        since, said = self._failures.get(kind, (math.inf, ""))
        if self._clock.now().timestamp() - since >= self._retry_seconds:
            raise Pause("scheduler", f"The scheduler is not answering ({said}). Its jobs go on.")

    def _write_order(self, job: Job, order: dict[str, Any], secrets: list[str]) -> None:
        order["secret_places"] = list(_places_of(secrets, Path(order["workspace"])))
        self._disk.replace(self._files(job).order, [json.dumps(order).encode()])

    def _tidy(self, job: Job) -> None:
        self._files(job).order.unlink(missing_ok=True)
        self._scheduler.tidy(job, self._native_id(job))

    def _native_id(self, job: Job) -> str:
        """Return the id of the copy that has claimed the job, or else the recorded id."""
        owner = self._files(job).owner()
        return (owner and owner.native_id) or job.native_id or ""

    def _exit_after(self, job: Job, ending: str | None) -> Exit | None:
        """Return the exit of a job that the scheduler has ended, unless its record may yet come."""
        files = self._files(job)
        if exit := files.exit():
            if _is_final(exit, files) or (exit.ended == "exited" and not ending):
                return exit
            detail = ending or "was cancelled, was preempted or ran out of time"
            exit = exit.model_copy(update={"ended": "scheduler", "detail": detail})
            return files.write_exit(exit)
        if not files.is_claimed and (error := self._scheduler.start_error(job)):
            ending = ending or f"could not start: {error}"
        exit = Exit(ended="scheduler", detail=ending) if ending else Exit(ended="lost")
        if not files.is_claimed:
            return files.exit() if files.end_unstarted(exit) else None
        if ending or time.time() - (files.heartbeat() or 0) > LAG:
            return files.write_exit(exit)
        return None


class _BatchScheduler:
    """Calls the scheduler and PSI/J. Every method blocks, so it is called in a thread."""

    def __init__(self, name: str, folder: Path) -> None:
        self.name, self._folder, self._has_history = name, folder, True

    @cached_property
    def _executor(self) -> Any:
        return _psij_executor(self.name, self._folder)

    def submit(self, job: Job, order: Path, env: dict[str, str]) -> str:
        """Submit the job, and return the scheduler's id for it."""
        import psij

        program, *arguments = (*SUPERVISOR, str(order))
        spec = psij.JobSpec(program, arguments, stderr_path=self._errors(job))
        spec.resources, spec.attributes = _request(job)
        submitted = psij.Job(spec)
        if self.name != "pbs":  # whose script would say -N="name", and qsub takes -N name
            vars(submitted)["name"] = f"stayer-{job.name.partition('-')[0]}"
        token = _ENVIRONMENT.set(env)
        try:
            self._executor.submit(submitted)
        except psij.SubmitException as error:
            raise _RejectedError(error.message) from None
        finally:
            _ENVIRONMENT.reset(token)
            (self._executor.work_directory / f"{submitted.id}.job").unlink(missing_ok=True)
        return str(submitted.native_id)

    def cancel(self, native_id: str) -> None:
        _run(self._executor.get_cancel_command(native_id))

    def query(self, native_ids: list[str]) -> Endings:
        """Ask about these jobs. Raise ValueError or KeyError if the scheduler gives no answer.

        PSI/J's own poller fails every job after three failed queries, and its parsers raise on
        reasons that they do not know. So the answers are read here.
        """
        if self.name == "pbs":  # PSI/J asks for JSON, which OpenPBS up to 23.06 writes wrongly
            command = ["qstat", "-f", *(["-x"] if self._has_history else []), *native_ids]
        else:
            command = self._executor.get_status_command(native_ids)
        # Without --all, squeue leaves out hidden partitions.
        code, out, err = _run([*command, "--all"] if self.name == "slurm" else command)
        if self._has_history and _NO_PBS_HISTORY in err:  # it then lists nothing, and exits 0
            self._has_history = False
            return self.query(native_ids)
        return {"slurm": _slurm, "pbs": _pbs, "lsf": _lsf}[self.name](native_ids, code, out, err)

    def start_error(self, job: Job) -> str:
        """Return what was printed if the supervisor itself could not start."""
        with suppress(OSError):
            return self._errors(job).read_text(errors="replace").strip()[-500:]
        return ""

    def tidy(self, job: Job, native_id: str) -> None:
        leftovers = (f"{native_id}.{kind}" for kind in ("out", "ec", "nodefile"))
        for path in (self._errors(job), *map(self._executor.work_directory.joinpath, leftovers)):
            with suppress(OSError):
                path.unlink()

    def _errors(self, job: Job) -> Path:
        return Path(self._executor.work_directory, f"{job.name}.err")


def _gap_after(seconds: float) -> float:
    """Return the seconds between two polls of something that has taken this long so far."""
    return min(max(seconds / 10, SHORTEST_GAP), LONGEST_GAP)


def _is_final(exit: Exit, files: JobFolder) -> bool:
    """Return whether an exit needs no query. Only the scheduler can explain another's signal."""
    by_a_signal = exit.ended == "exited" and not 0 <= (exit.code or 0) <= 128
    return not (by_a_signal or (exit.ended == "cancelled" and not files.is_cancelled))


def _places_of(secrets: list[str], workspace: Path) -> Iterator[tuple[str, int, int]]:
    """Yield the file, length and checksum by which a node finds each secret that is in a file."""
    for path in (config_file(), Path(".env").absolute(), *env_files(workspace)):
        data = start_of(path, LARGEST_FILE)
        for secret in (one.encode(errors="replace") for one in secrets):
            if secret in data:
                yield str(path), len(secret), zlib.crc32(secret)


def _run(command: list[str], stdin: str = "") -> tuple[int, str, str]:
    """Run a scheduler's command, without the variables of a job around us or of a filter."""
    env = {
        name: value
        for name, value in (_ENVIRONMENT.get() or command_environment()).items()
        if name.startswith("SLURM_CONF") or not name.startswith(("SLURM_", "SQUEUE_", "SCANCEL_"))
    }
    try:
        ran = subprocess.run(
            command,
            env=env | {"SBATCH_NO_REQUEUE": "1"},  # a second start would only find the job claimed
            input=stdin,
            capture_output=True,
            errors="replace",
            timeout=DEADLINE,
            start_new_session=True,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return 1, "", str(error)
    return ran.returncode, ran.stdout, ran.stderr


def _psij_executor(name: str, folder: Path) -> Any:
    from psij.executors.batch import lsf, pbs, slurm
    from psij.executors.batch.batch_scheduler_executor import BatchSchedulerExecutorConfig

    def checked(command: list[str]) -> str:
        if command[0] == "bsub":  # it reads #BSUB lines only from its standard input
            code, out, err = _run(command[:-1], Path(command[-1]).read_text())
        else:
            code, out, err = _run(command)
        if code:
            raise subprocess.CalledProcessError(code, command, output=f"{out}{err}".strip())
        return out

    # Its scripts cannot take a path that needs quotes, so then they go to its own ~/.psij.
    work = folder if shlex.quote(str(folder)) == str(folder) else None
    kinds = {"slurm": slurm.SlurmJobExecutor, "pbs": pbs.PBSJobExecutor, "lsf": lsf.LsfJobExecutor}
    base: Any = kinds[name]

    class Executor(base):  # type: ignore[misc]
        _NAME_ = name
        _VERSION_ = None
        _run_command = staticmethod(checked)  # its own has no deadline, and passes on our keys

        def _start_queue_poll_thread(self) -> object:
            """Start no poller, since PSI/J's would hold a thread and every job until the exit."""
            return SimpleNamespace(register_job=lambda job: None)

        def generate_submit_script(self, job: object, context: object, file: IO[str]) -> None:
            """Write a script with no exit code file, which could appear after we tidy up."""
            super().generate_submit_script(job, context, script := io.StringIO())
            file.write(_EXIT_CODE_LINE.sub("true", script.getvalue()))

    return Executor(url=None, config=BatchSchedulerExecutorConfig(work_directory=work))


def _request(job: Job) -> tuple[Any, Any]:
    import psij

    wanted = job.resources or Resources()
    by_process = job.executor != "slurm"  # PSI/J's other scripts count processes, and not cores
    resources = psij.ResourceSpecV1(
        node_count=wanted.nodes,
        processes_per_node=wanted.cpus if by_process else None,
        cpu_cores_per_process=None if by_process else wanted.cpus,
        gpu_cores_per_process=wanted.gpus,
        memory=wanted.memory,
    )
    options = {f"{job.executor}.{key}": value for key, value in (wanted.options or {}).items()}
    attributes: Any = psij.JobAttributes(
        queue_name=wanted.queue, account=wanted.account, custom_attributes=dict(options)
    )
    # PSI/J's default is ten minutes. With None the queue's own applies, but LSF's script needs one.
    seconds = wanted.time or job.timeout or (86400 if job.executor == "lsf" else None)
    attributes.duration = seconds and timedelta(minutes=math.ceil(seconds / 60))
    is_sized = wanted.nodes or wanted.cpus or wanted.gpus or wanted.memory
    return resources if is_sized else None, attributes


def _slurm(asked: list[str], code: int, out: str, err: str) -> Endings:
    if code:
        raise ValueError(err)
    rows = (line.split() for line in out.splitlines()[1:])
    return {row[0]: _SLURM_ENDS.get(row[1]) for row in rows if row[1:]}


def _pbs(asked: list[str], code: int, out: str, err: str) -> Endings:
    """Read `qstat -f`, which queries each job in turn, and so may answer for only some."""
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
