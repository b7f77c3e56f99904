"""`--api-key-command`: a command that prints a fresh key."""

import asyncio
import os
import signal
from contextlib import suppress
from subprocess import DEVNULL, PIPE

from agent.errors import Pause
from agent.settings import SHORTEST_KEY, check_key
from agent.state.clean import Cleaner, one_line

DEADLINE = 120


async def fetch_key(command: str, folder: str, cleaner: Cleaner) -> str:
    """Run the command, and return the last line that it prints."""
    process = await asyncio.create_subprocess_shell(
        command, cwd=folder, stdin=DEVNULL, stdout=PIPE, stderr=PIPE, start_new_session=True
    )
    try:
        out, err = await asyncio.wait_for(process.communicate(), DEADLINE)
    except TimeoutError:
        raise _login_error(f"gave no key in {DEADLINE} s") from None
    finally:
        if process.returncode is None:
            with suppress(OSError):
                os.killpg(process.pid, signal.SIGKILL)
    key = out.decode(errors="replace").strip().rpartition("\n")[2].strip()
    if process.returncode:
        stderr = one_line(cleaner.text(err.decode(errors="replace")), 300)
        raise _login_error(f"ended with exit code {process.returncode} ({stderr})")
    try:
        check_key(key)
    except ValueError:
        raise _login_error("printed no usable key on its last line") from None
    if len(key) >= SHORTEST_KEY:
        cleaner.learn(key)
    return key


def _login_error(what: str) -> Pause:
    return Pause("login", f"The --api-key-command {what}. Log in again, or fix the command.")
