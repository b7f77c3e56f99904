"""What a pattern lets through: one simple command, never a chain, pipe or substitution."""

import re
from collections.abc import Iterable
from fnmatch import fnmatchcase

# Outside quotes, nothing that the shell acts on; inside double quotes, nothing that it expands.
_SIMPLE = re.compile(r"""(?:[^;&|<>()`$\\'"]|'[^']*'|"[^"`$\\]*")+""")
_PROGRAM = re.compile(r"[\w./+-]+(?= |$)")


def is_simple(command: str) -> bool:
    return command.isprintable() and bool(_SIMPLE.fullmatch(command))


def is_allowed(command: str, patterns: Iterable[str]) -> bool:
    command = command.strip(" \t\n")  # to the shell, any other space is part of a word
    return is_simple(command) and any(
        fnmatchcase(command, pattern) or pattern == f"{command} *" for pattern in patterns
    )


def scope_of(command: str) -> str:
    """What "always" allows: the same program, or for anything but a simple command, just that."""
    program = _PROGRAM.match(command) if is_simple(command) else None
    return f"`{program[0]}` with any arguments" if program else f"exactly `{command}`"
