"""The agent's log: a JSON line for each thing of note. A log that fails never stops the run."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import structlog

from agent.state import events as ev
from agent.state.base import FORMAT_VERSION
from agent.state.clean import Cleaner

ROTATE_BYTES = 5_000_000
_LOGGED = {
    ev.RunStarted: {"connection", "changes"},
    ev.Repaired: {"note"},
    ev.TaskStarted: {"task_id"},
    ev.TaskFinished: {"task_id", "status"},
    ev.CutOff: {"task_id", "what"},
    ev.Stopped: {"stop"},
    ev.Notice: {"text"},
    ev.Alert: {"text"},
}


class _File:
    def __init__(self, path: Path) -> None:
        self._path = path

    def info(self, line: str) -> None:
        with suppress(OSError):
            descriptor = os.open(self._path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
            with os.fdopen(descriptor, "ab") as file:
                file.write(f"{line}\n".encode())
                if file.tell() > ROTATE_BYTES:
                    self._path.replace(self._path.with_suffix(".1.jsonl"))

    warning = error = info


def open_logger(folder: Path, cleaner: Cleaner) -> Any:
    return structlog.BoundLogger(
        _File(folder / "log.jsonl"),
        processors=[
            structlog.processors.add_log_level,
            structlog.processors.TimeStamper(fmt="iso"),
            structlog.processors.format_exc_info,
            lambda _logger, _level, entry: cleaner.value(entry),
            structlog.processors.JSONRenderer(),
        ],
        context={"format_version": FORMAT_VERSION, "pid": os.getpid()},
    )


def log_event(logger: Any, event: ev.Event) -> None:
    if fields := _LOGGED.get(type(event)):
        logger.info(event.type, **event.model_dump(include=fields))
