"""How a command ended."""

import signal
from typing import Literal

from pydantic import BaseModel

TIMED_OUT = 124  # the exit code of timeout(1)


class Exit(BaseModel):
    ended: Literal["exited", "timeout", "cancelled", "lost", "scheduler", "elsewhere"]
    detail: str = ""  # what the scheduler did
    code: int | None = None
    seconds: float = 0
    output_crc: int | None = None
    started: bool = True  # a cluster job can end in the queue
    left_behind: str = ""  # describes the processes that outlived the command
    sandbox_note: str = ""  # what the sandbox could not do, or did afterwards

    @property
    def remark(self) -> str:
        return f"{self.left_behind} {self.sandbox_note}".strip()

    @property
    def cut_off(self) -> bool:
        return self.ended in ("cancelled", "lost", "elsewhere")

    @property
    def ended_early(self) -> bool:
        """Whether a timeout, a scheduler or a signal ended it, so that its effect is unknown."""
        if self.ended == "exited":  # a shell gives 128+n for a child that signal n killed
            code = self.code or 0
            by_signal = code < 0 or 128 < code < 128 + signal.NSIG
            return code == TIMED_OUT or (by_signal and code != 128 + signal.SIGPIPE)
        return self.started

    @property
    def succeeded(self) -> bool:
        return self.ended == "exited" and self.code == 0
