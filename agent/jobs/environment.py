"""A command's environment: the runner's, what `.env` adds, and nothing that waits for a person."""

import re
from collections.abc import Container
from contextlib import suppress
from pathlib import Path

from agent import threads
from agent.errors import Pause
from agent.settings import (
    PROVIDER_SECRETS,
    command_environment,
    config_file,
    refusal_of,
    secrets_among,
    workspace_lines,
)
from agent.settings.env_file import Line
from agent.state import shapes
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


class Environment:
    """The `.env` files are read again when they change, since a command may write one."""

    def __init__(self, workspace: Path, cleaner: Cleaner, withheld: Container[str]) -> None:
        self._files = (config_file(), Path(".env").absolute(), workspace / ".env")
        self._cleaner, self._withheld = cleaner, withheld
        self._versions: list[tuple[int, int] | None] = [None] * len(self._files)
        self._lines: dict[str, Line] = {}
        self._untrusted: set[str] = set()

    async def of(self, job: Job) -> dict[str, str]:
        if (versions := list(map(_version, self._files))) != self._versions:
            self._lines, self._untrusted = await threads.run(self._read)
            self._versions = versions
            self._cleaner.learn_all(secrets_among((n, one.value) for n, one in self._lines.items()))
        env = {n: value for n, value in command_environment().items() if n not in self._withheld}
        if job.by_model and job.sandboxed:  # nobody has approved it
            return _unattended({n: v for n, v in env.items() if not _is_secret(n, v)})
        # A model's command gets only what it names, so that `env` does not list the files for it.
        names = re.findall(rf"\$\{{?({_NAME})", job.command) if job.by_model else self._lines
        lines = [self._lines[name] for name in names if name in self._lines and not env.get(name)]
        if untrusted := [line for line in lines if line.name in self._untrusted]:
            raise Pause("workspace", f"A .env changed during the run. {refusal_of(untrusted)}")
        return _unattended(env | {line.name: line.value for line in lines})

    def _read(self) -> tuple[dict[str, Line], set[str]]:
        lines = {
            line.name: line
            for path in self._files
            for line in workspace_lines(path)
            if re.fullmatch(_NAME, line.name)
            if line.name not in self._withheld and line.name.upper() not in PROVIDER_SECRETS
        }
        return lines, {name for name, line in lines.items() if not line.is_trusted}


def _is_secret(name: str, value: str) -> bool:
    return bool(secrets_among([(name, value)]) or shapes.find(f"{name}={value}"))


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
