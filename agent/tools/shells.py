"""What is known of the shell that a plan names. None stands for the default, bash."""

import shlex
from pathlib import PurePath

_SCANNED = {"sh", "dash", "ash", "bash"}  # `shell_syntax` knows where these evaluate a value
_OTHERS = {"zsh", "ksh", "ksh93", "mksh"}


def is_like_sh(shell: str | None) -> bool:
    """Whether it treats quotes and variables as sh does."""
    return _program(shell) in _SCANNED | _OTHERS


def evaluates_more(shell: str | None) -> bool:
    """Whether it evaluates more than bash does, such as numbers given to `test` or `printf`."""
    return _program(shell) in _OTHERS


def _program(shell: str | None) -> str:
    names = (PurePath(word).name for word in shlex.split(shell or "bash"))
    return next((name for name in names if name not in ("env", "busybox")), "")
