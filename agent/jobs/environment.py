"""A command's environment: the runner's, what `.env` adds, and nothing that waits for a person."""

import os
import re
from collections.abc import Container
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from agent import threads
from agent.jobs.bubblewrap import Policy
from agent.settings import (
    LARGEST_ENV_FILE,
    PROVIDER_SECRETS,
    command_environment,
    config_file,
    env_values,
    secrets_among,
)
from agent.state.attempt import Job
from agent.state.clean import Cleaner

_NAME = r"[A-Za-z_][A-Za-z_0-9]*"
_UNBUFFERED = {"PYTHONUNBUFFERED": "1", "GFORTRAN_UNBUFFERED_PRECONNECTED": "y"}
_UNATTENDED = {
    **dict.fromkeys(("PAGER", "GIT_PAGER", "MANPAGER"), "cat"),
    **dict.fromkeys(("EDITOR", "HGEDITOR", "SVN_EDITOR", "SSH_ASKPASS"), "false"),
    "GIT_ASKPASS": "",  # which turns off core.askPass too
    "GIT_TERMINAL_PROMPT": "0",
    "GCM_INTERACTIVE": "never",
    "DEBIAN_FRONTEND": "noninteractive",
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


class JobContext(NamedTuple):
    """What a job runs with, besides what its record says."""

    workspace: Path
    env: dict[str, str]
    secrets: list[str]  # to keep out of its output
    sandbox: Policy | None

    def order(self, job: Job) -> dict[str, object]:
        """What its supervisor needs to run it. It holds no secret."""
        return {**job.model_dump(), "workspace": str(self.workspace), "sandbox": self.sandbox}


class Environment:
    """The `.env` files are read again when they change, since a command may write one."""

    def __init__(self, workspace: Path, cleaner: Cleaner, withheld: Container[str]) -> None:
        self._files = (config_file(), Path(".env").absolute(), workspace / ".env")
        self._cleaner, self._withheld = cleaner, withheld
        self._versions: list[tuple[int, int] | None] = [None] * len(self._files)
        self._values: dict[str, str] = {}

    async def of(self, job: Job) -> dict[str, str]:
        if (versions := list(map(_version, self._files))) != self._versions:
            layers = await threads.run(lambda: list(map(_read, self._files)))
            self._values = {
                name: value
                for layer in layers
                for name, value in layer.items()
                if name not in self._withheld
            }
            self._versions = versions
            self._cleaner.learn_all(secrets_among((n, v.strip()) for n, v in self._values.items()))
        env = {n: value for n, value in command_environment().items() if n not in self._withheld}
        if job.by_model and job.sandboxed:  # nobody has approved it
            return _unattended(
                {n: v for n, v in env.items() if not secrets_among([(n, v.strip())])}
            )
        # A model's command gets only what it names, so that `env` does not list the files for it.
        names = re.findall(rf"\$\{{?({_NAME})", job.command) if job.by_model else self._values
        env |= {n: self._values[n] for n in names if n in self._values and not env.get(n)}
        return _unattended(env)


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


def _read(path: Path) -> dict[str, str]:
    """The workspace's file may be another program's, so a line that is no variable is no error."""
    if not (os.access(path, os.R_OK) and path.is_file()):
        return {}
    with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
        values = env_values(file.read(LARGEST_ENV_FILE))
    return {
        name: value
        for name, value in values.items()
        if value and "\0" not in value and re.fullmatch(_NAME, name)
        if name.upper() not in PROVIDER_SECRETS
    }
