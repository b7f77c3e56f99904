"""These errors refuse work or put it off. Anything else that is raised is a bug."""

import errno
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    from pydantic import ValidationError

PauseReason = Literal[
    "approval",
    "question",
    "budget",
    "deadline",
    "stuck",
    "credit",
    "login",
    "safety",
    "model",
    "tool",
    "provider",
    "scheduler",
    "mirror",
    "mcp",
    "temporal",
    "disk",
    "held",
    "protected",
    "unverified",
    "workspace",
    "loop",
    "timeout",
    "stopped",
]
_TEMPORARY = ("provider", "scheduler", "mirror", "mcp", "temporal", "disk", "held", "timeout")
# Errors of a folder that is wrong, which waiting does not fix.
WRONG_PLACE = (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOTDIR, errno.EEXIST, errno.ENOENT)


class UsageError(Exception):
    """The usage, input or settings are bad, or damage is beyond repair. Nothing was changed."""


class UntrustedError(UsageError):
    """Lines of a workspace's `.env` need a person's trust. `trust()` gives it, and remembers it."""

    def __init__(self, lines: str, trust: Callable[[], bool]) -> None:
        super().__init__(f"{lines}\nIf you trust these lines, run it again with --trust.")
        self.lines, self.trust = lines, trust


class ToolError(Exception):
    """The model can correct this error, and gets its message as the tool's result."""


class Pause(Exception):
    """The run cannot go on now, and can be resumed. For a chat, `requests` are those that wait."""

    def __init__(self, reason: PauseReason, detail: str) -> None:
        super().__init__(detail)
        self.reason = reason
        self.requests: list[dict[str, Any]] = []

    @property
    def exit_code(self) -> int:
        return 75 if self.reason in _TEMPORARY else 3


class NotCalledError(Pause):
    """A tool's server takes no calls now, so the run pauses and a resume makes the call."""


def cannot_read(error: OSError) -> UsageError:
    return UsageError(f"Cannot read {error.filename}: {error.strerror}.")


def cannot_write(error: OSError) -> UsageError:
    return UsageError(f"Cannot write {error.filename}: {error.strerror}.")


def write_failure(error: OSError) -> UsageError | Pause:
    """Return a usage error if the folder is wrong, and a pause if waiting may help."""
    refusal = cannot_write(error)
    return refusal if error.errno in WRONG_PLACE else Pause("disk", str(refusal))


def not_utf8(source: object) -> UsageError:
    return UsageError(f"{source} is not UTF-8 text. Save it as UTF-8.")


def no_such_task(agent_id: str, task_id: str) -> UsageError:
    return UsageError(f"Agent {agent_id} has no task {task_id!r}. --show lists its tasks.")


def missing_extra(flag: str, extra: str) -> UsageError:
    return UsageError(f"{flag} needs an extra. In Stayer's checkout, run: pip install '.[{extra}]'")


def explain(error: "ValidationError") -> str:
    """Put the first few faults on one line, each with its field and without the value."""
    faults = []
    for fault in error.errors()[:5]:
        field = ".".join(str(part) for part in fault["loc"])
        is_unknown = fault["type"] in ("extra_forbidden", "unexpected_keyword_argument")
        cause = "unknown field" if is_unknown else fault["msg"]
        cause = cause.removeprefix("Value error, ")
        faults.append(f"{field}: {cause}" if field else cause)
    return "; ".join(faults)
