"""Start, await and cancel commands, wherever they run. Nothing here blocks the event loop."""

import asyncio
import json
import re
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import astuple, replace
from functools import cache, partial
from pathlib import Path

from agent.common import secret_shapes, settings, threads
from agent.common.errors import Pause
from agent.common.fs import Disk
from agent.common.network import Proxies
from agent.common.redaction import Redactor
from agent.common.text import one_line
from agent.common.threads import Clock
from agent.jobs.batch import BatchExecutor
from agent.jobs.bubblewrap import Policy
from agent.jobs.local import LocalExecutor
from agent.jobs.proxy import SITE_PROXIES
from agent.jobs.sandbox import Sandbox, remove_temporary_files
from agent.jobs.shell import strict_script
from agent.state.attempt import Exit, Job
from agent.state.options import Branch
from agent.store.job_files import JobFolder
from agent.store.job_files import is_running as is_running
from agent.workspace.borrowing import environment_in

_NAME = r"[A-Za-z_][A-Za-z_0-9]*"
_UNBUFFERED = {"PYTHONUNBUFFERED": "1", "GFORTRAN_UNBUFFERED_PRECONNECTED": "y"}
_UNATTENDED = {
    **dict.fromkeys(("PAGER", "GIT_PAGER", "MANPAGER"), "cat"),
    **dict.fromkeys(("EDITOR", "HGEDITOR", "SVN_EDITOR", "SSH_ASKPASS"), "false"),
    "GIT_ASKPASS": "",  # which turns off core.askPass too
    "GIT_TERMINAL_PROMPT": "0",
    "GCM_INTERACTIVE": "never",
    "DEBIAN_FRONTEND": "noninteractive",
    "npm_config_update_notifier": "false",  # or the sandbox names a host that no work needs
    "VIMINIT": "call timer_start(2000, {-> execute('cquit')})",  # it fires once vim is idle
}
_DROPPED = """
    VISUAL GIT_EDITOR GIT_SEQUENCE_EDITOR SUDO_EDITOR KUBE_EDITOR GH_EDITOR
    SUDO_ASKPASS SSH_ASKPASS_REQUIRE GPG_TTY
""".split()
# As `git -c` passes them. Unlike GIT_EDITOR, they give way to an editor that the command chooses.
_GIT_EDITORS = (
    "'core.editor=${VISUAL:-$EDITOR}' "
    r"""'sequence.editor=sh -c "$(git var GIT_EDITOR) \"\$@\"" editor'"""
)


class JobRunner:
    """Starts, awaits and cancels all the commands of one run of an agent."""

    def __init__(
        self,
        folder: Path,
        workspace: Path,
        sandbox: Sandbox,
        disk: Disk,
        redactor: Redactor,
        retry_seconds: float,
        announce: Callable[[str], None],
        withheld: Container[str] = (),  # variables, beside the keys that no command ever gets
        clock: Clock | None = None,
        variables: Mapping[str, str] | None = None,  # the settings, which may name a site's proxy
        branch: Branch | None = None,
    ) -> None:
        self._folder, self._workspace, self._disk = folder, workspace, disk
        self._redactor, self._announce = redactor, announce
        self._variables = variables or {}
        self._local = LocalExecutor(folder)
        options = folder, disk, retry_seconds, announce, clock or Clock()
        self._batch = cache(lambda name: BatchExecutor(name, *options))
        self._environment = _Environment(branch.origin if branch else workspace, redactor, withheld)
        self._branch = branch
        self._sandbox, self._warnings = sandbox, set[str]()
        self._native_ids: dict[str, str] = {}  # of the jobs that this run has queued
        self._making_folder = asyncio.Lock()
        self._writes: set[Future[None]] = set()

    async def is_started(self, job: Job) -> bool:
        """Return whether a supervisor or a scheduler has the job already."""
        job = self._with_id(job)
        return JobFolder(self._folder, job).is_claimed or is_running(self._folder, job)

    async def start(
        self, job: Job, read_only: Iterable[str] = (), hosts: Sequence[str] = ()
    ) -> str | None:
        """Start a job unless it has been started, and return the scheduler's id, if any.

        `read_only` has more paths for the sandbox to guard, from this job alone. It may reach
        `hosts`.
        """
        job, files = self._with_id(job), JobFolder(self._folder, job)
        if job.claimed or job.native_id or files.is_claimed:
            return job.native_id
        async with self._making_folder:  # no job starts before the folder has been synced
            if not files.path.parent.is_dir():
                await self._write(partial(self._disk.make_folder, files.path.parent))
        env = await self._environment.of(job)
        env = environment_in(self._branch, env) if self._branch else env
        policy = await self._policy(job, read_only) if job.sandboxed else None
        if policy and not policy["network"] and (hosts or job.by_model):  # a model can ask for more
            policy["hosts"] = list(hosts)
            if hosts and (site := await threads.run(partial(Proxies.of, self._variables))).listed:
                env[SITE_PROXIES] = json.dumps(astuple(site))
        order = job.model_dump() | {"folder": str(files.path), "workspace": str(self._workspace)}
        order |= {"sandbox": policy, "script": strict_script(job)}  # it holds no secret
        if native_id := await self._executor(job).start(job, order, env, self._redactor.secrets):
            self._native_ids[job.name] = native_id
        return native_id

    async def wait(self, job: Job) -> Exit:
        """Wait for the job's exit, in this run or a later one. Cancelling leaves it running."""
        exit = await self._executor(job).wait(self._with_id(job))
        await self._write(partial(JobFolder(self._folder, job).pack, exit, self._disk))
        self._native_ids.pop(job.name, None)
        if exit.remark:
            self._announce(f"`{one_line(job.command, 80)}`: {exit.remark}")
        return exit

    async def output(self, job: Job, exit: Exit, limit: int, head_share: float = 0.5) -> str:
        """Return at most `limit` bytes of the output, with the reference to the rest."""
        files = JobFolder(self._folder, job)
        read = partial(files.output, exit, limit, head_share)
        text = read() if files.is_tiny else await threads.run(read)
        return f"{text.rstrip()}\n[{exit.remark}]".lstrip("\n") if exit.remark else text

    async def cancel(self, jobs: Iterable[Job]) -> None:
        await asyncio.gather(*(self._executor(job).cancel(self._with_id(job)) for job in jobs))

    async def close(self, *, is_done: bool = False) -> None:
        """Wait for the jobs that are being packed, and leave the commands running."""
        if is_done:
            await threads.run(partial(remove_temporary_files, self._folder))
        await asyncio.gather(*map(asyncio.wrap_future, self._writes), return_exceptions=True)
        await self._local.close()

    def _executor(self, job: Job) -> LocalExecutor | BatchExecutor:
        return self._local if job.executor == "local" else self._batch(job.executor)

    async def _policy(self, job: Job, read_only: Iterable[str]) -> Policy:
        policy, warnings = await threads.run(partial(self._sandbox.policy, self._folder, job))
        policy["read_only"] += read_only
        for text in warnings - self._warnings:
            self._announce(text)
        self._warnings |= warnings
        return policy

    def _with_id(self, job: Job) -> Job:
        native_id = self._native_ids.get(job.name)
        return replace(job, native_id=native_id) if native_id else job

    async def _write(self, work: Callable[[], None]) -> None:
        self._writes.add(writing := threads.start(work))
        await asyncio.wrap_future(writing)
        self._writes.remove(writing)  # it stays for `close` if the caller was cancelled


def is_queued(folder: Path, job: Job) -> bool:
    return is_running(folder, job) and not JobFolder(folder, job).is_claimed


async def cancel_all(folder: Path, jobs: Iterable[Job]) -> None:
    """End the commands of an agent that has no run."""
    local = LocalExecutor(folder)
    batch = cache(lambda name: BatchExecutor(name, folder, Disk(), 0, lambda text: None, Clock()))
    executors = ((local if job.executor == "local" else batch(job.executor), job) for job in jobs)
    await asyncio.gather(*(executor.cancel(job) for executor, job in executors))


class _Environment:
    """Gives a command the runner's variables and those of `.env`, but none that await a person.

    The `.env` files are read again when they change, since a command may write one.
    """

    def __init__(self, workspace: Path, redactor: Redactor, withheld: Container[str]) -> None:
        self._files = (settings.config_file(), Path(".env").absolute(), workspace / ".env")
        self._redactor, self._withheld = redactor, withheld
        self._versions: list[tuple[int, int] | None] = [None] * len(self._files)
        self._lines: dict[str, settings.Line] = {}
        self._untrusted: set[str] = set()

    async def of(self, job: Job) -> dict[str, str]:
        if (versions := list(map(_version, self._files))) != self._versions:
            self._lines, self._untrusted = await threads.run(self._read)
            self._versions = versions
            values = ((name, line.value) for name, line in self._lines.items())
            self._redactor.learn_all(settings.secrets_among(values))
        env = {n: v for n, v in settings.command_environment().items() if n not in self._withheld}
        if job.by_model and job.sandboxed:  # nobody has approved it
            return _unattended({n: v for n, v in env.items() if not _is_secret(n, v)})
        # A model's command gets only what it names, so that `env` does not list the files for it.
        names = re.findall(rf"\$\{{?({_NAME})", job.command) if job.by_model else self._lines
        lines = [self._lines[name] for name in names if name in self._lines and not env.get(name)]
        if untrusted := [line for line in lines if line.name in self._untrusted]:
            refusal = settings.refusal_of(untrusted)
            raise Pause("workspace", f"A .env changed during the run. {refusal}")
        return _unattended(env | {line.name: line.value for line in lines})

    def _read(self) -> tuple[dict[str, settings.Line], set[str]]:
        lines = {
            line.name: line
            for path in self._files
            for line in settings.workspace_lines(path)
            if re.fullmatch(_NAME, line.name) and line.name not in self._withheld
            if line.name.upper() not in settings.PROVIDER_SECRETS
        }
        return lines, {name for name, line in lines.items() if not line.is_trusted}


def _is_secret(name: str, value: str) -> bool:
    return bool(settings.secrets_among([(name, value)]) or secret_shapes.find(f"{name}={value}"))


def _unattended(env: dict[str, str]) -> dict[str, str]:
    kept = {name: value for name, value in env.items() if name not in _DROPPED}
    accepting = {n: env[n] for n in ("EDITOR", "GIT_EDITOR") if env.get(n) in ("true", ":")}
    git = f"{env.get('GIT_CONFIG_PARAMETERS', '')} {_GIT_EDITORS}".lstrip()
    return _UNBUFFERED | kept | _UNATTENDED | accepting | {"GIT_CONFIG_PARAMETERS": git}


def _version(path: Path) -> tuple[int, int] | None:
    with suppress(OSError):
        stat = path.stat()
        return stat.st_ctime_ns, stat.st_size
    return None
