"""Submit and cancel through PSI/J. Every call here blocks, and is made in a thread."""

import io
import logging
import math
import re
import shlex
import shutil
import subprocess
import threading
from contextlib import suppress
from contextvars import ContextVar
from datetime import timedelta
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace
from typing import IO, Any

from agent.errors import UsageError, missing_extra
from agent.jobs.dialects import NO_PBS_HISTORY, READERS, SUBMIT_PROGRAMS, Endings
from agent.jobs.fork_server import SUPERVISOR
from agent.settings import command_environment
from agent.state.attempt import Job
from agent.state.resources import Resources

DEADLINE = 120
_EXIT_CODE_LINE = re.compile(r'^echo "\$\?" > ".*\.ec"$', re.MULTILINE)
# The environment that the job being submitted inherits. PSI/J would write it into the script.
_ENVIRONMENT: ContextVar[dict[str, str] | None] = ContextVar("environment", default=None)

# In the main thread, importing PSI/J would take SIGCHLD. In any other it logs that it could not.
logging.getLogger("psij").addHandler(logging.NullHandler())


class RefusedError(Exception):
    """The scheduler did not take a job."""


def check_executor(name: str) -> None:
    if not find_spec("psij"):
        raise missing_extra(f"The executor {name}", "cluster")
    if not shutil.which(program := SUBMIT_PROGRAMS[name]):
        raise UsageError(f"The executor {name} needs `{program}`, which is not on the PATH.")


def run(command: list[str], stdin: str = "") -> tuple[int, str, str]:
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


class Submitter:
    def __init__(self, name: str, folder: Path) -> None:
        self.name, self._folder, self._has_history = name, folder, True
        self._made: Any = None
        self._making = threading.Lock()

    @property
    def _executor(self) -> Any:
        with self._making:
            self._made = self._made or _psij_executor(self.name, self._folder)
        return self._made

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
            raise RefusedError(error.message) from None
        finally:
            _ENVIRONMENT.reset(token)
            (self._executor.work_directory / f"{submitted.id}.job").unlink(missing_ok=True)
        return str(submitted.native_id)

    def cancel(self, native_id: str) -> None:
        run(self._executor.get_cancel_command(native_id))

    def query(self, native_ids: list[str]) -> Endings:
        """Raises ValueError or KeyError if the scheduler gave no answer."""
        code, out, err = run(self._status_command(native_ids))
        if self._has_history and NO_PBS_HISTORY in err:  # it then lists nothing, and exits 0
            self._has_history = False
            return self.query(native_ids)
        return READERS[self.name](native_ids, code, out, err)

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

    def _status_command(self, native_ids: list[str]) -> list[str]:
        if self.name == "pbs":  # PSI/J asks for JSON, which OpenPBS up to 23.06 writes wrongly
            return ["qstat", "-f", *(["-x"] if self._has_history else []), *native_ids]
        command: list[str] = self._executor.get_status_command(native_ids)
        # Without --all, squeue leaves out hidden partitions.
        return [*command, "--all"] if self.name == "slurm" else command

    def _errors(self, job: Job) -> Path:
        return Path(self._executor.work_directory, f"{job.name}.err")


def _psij_executor(name: str, folder: Path) -> Any:
    from psij.executors.batch import lsf, pbs, slurm
    from psij.executors.batch.batch_scheduler_executor import BatchSchedulerExecutorConfig

    def checked(command: list[str]) -> str:
        if command[0] == "bsub":  # it reads #BSUB lines only from its standard input
            code, out, err = run(command[:-1], Path(command[-1]).read_text())
        else:
            code, out, err = run(command)
        if code:
            raise subprocess.CalledProcessError(code, command, output=f"{out}{err}".strip())
        return out

    # Its scripts cannot take a path that needs quotes, so then they go to its own ~/.psij.
    work = folder if shlex.quote(str(folder)) == str(folder) else None
    kinds = {"slurm": slurm.SlurmJobExecutor, "pbs": pbs.PBSJobExecutor, "lsf": lsf.LsfJobExecutor}
    base: Any = kinds[name]

    class Executor(base):  # type: ignore[misc]
        _NAME_, _VERSION_ = name, None
        _run_command = staticmethod(checked)  # its own has no deadline, and passes on our keys

        def _start_queue_poll_thread(self) -> object:
            """We do not use its poller, which would hold a thread and every job until the exit."""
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
