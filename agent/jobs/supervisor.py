"""Runs one command, detached from the runner, and leaves a record of how it ended.

A script on the standard library alone. With `--fork-server TOKEN` it forks a supervisor for each
socket that it is handed, and the order comes over that socket, which keeps the secrets off the
disk. In a cluster job its argument is the order's file.
"""

import errno
import json
import os
import re
import select
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import time
import zlib
from contextlib import suppress
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING or __name__ != "__main__":
    from agent.common import secret_shapes
    from agent.jobs import bubblewrap
else:  # as a script it has no package. Last, so that no file here hides a standard module
    sys.path += [here := os.path.dirname(__file__), os.path.join(here, os.pardir, "common")]
    import bubblewrap
    import secret_shapes

HEAD_BYTES, TAIL_BYTES = 64_000_000, 1_000_000  # what is kept of the output
JOB_IDS = {"slurm": "SLURM_JOB_ID", "pbs": "PBS_JOBID", "lsf": "LSB_JOBID"}
TICK, HEARTBEAT, TERM_GRACE = 0.1, 2, 0.5
STRAGGLER_GRACE = 0.5  # for what ends just after the command, such as the tee of `> >(tee log)`
SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
COLOUR, UNFINISHED_CODE = re.compile(rb"\x1b\[[\d;:]*[mK]"), re.compile(rb"\x1b(\[[\d;:]*)?\Z")
NO_SPACE = 0o400  # the mode of owner.json while the exit record cannot be written


def boot_id() -> str:
    try:
        with open("/proc/sys/kernel/random/boot_id") as file:
            return file.read().strip()
    except OSError:
        return ""


def sync_folder(path: str) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


def write_record(name: str, *, durable: bool, **fields: object) -> None:
    with open(f"{name}.tmp", "wb", opener=private) as file:
        file.write(json.dumps({"format_version": 1, **fields}).encode())
        file.flush()
        if durable:
            os.fsync(file.fileno())
    os.replace(f"{name}.tmp", name)
    if durable:
        sync_folder(".")


class OutputFile:
    """The start of the output goes to disk as it comes. Past that, the end is saved now and then.

    Colour codes are dropped first, since one in the middle of a secret would hide it.
    """

    def __init__(self, secrets: list[str]) -> None:
        self.secrets = [secret.encode(errors="surrogateescape") for secret in secrets]
        self.by_shape = secret_shapes.Stream()
        self.descriptor = private("output.txt", os.O_WRONLY | os.O_CREAT)
        self.room, self.head_size, self.head_crc = HEAD_BYTES, 0, 0
        self.held, self.tail, self.left_out, self.is_saved = b"", bytearray(), 0, True

    def add(self, data: bytes) -> None:
        data = COLOUR.sub(b"", self.held + data)
        for secret in self.secrets:
            data = data.replace(secret, b"[redacted]")
        code = UNFINISHED_CODE.search(data, max(len(data) - 64, 0))
        cut = code.start() if code else len(data)
        cut -= max((_partial_match(secret, data, cut) for secret in self.secrets), default=0)
        self.held = data[cut:]
        self.keep(self.by_shape.add(data[:cut].decode("latin-1")).encode("latin-1"))

    def keep(self, data: bytes) -> None:
        if self.room:
            try:
                written = os.write(self.descriptor, data[: self.room])
            except OSError:  # a full disk must not stop the command
                written = 0
            self.head_size += written
            self.head_crc = zlib.crc32(data[:written], self.head_crc)
            self.room = self.room - written if written == len(data) else 0
            data = data[written:]
        self.tail += data
        excess = max(len(self.tail) - TAIL_BYTES, 0)
        del self.tail[:excess]
        self.left_out += excess
        self.is_saved &= not data

    def after_head(self) -> bytes:
        gap = b"\n[%d bytes were not kept]\n" % self.left_out if self.left_out else b""
        return gap + self.tail

    def save_tail(self) -> None:
        """Overwrites the tail that was saved before, which is never longer than this one."""
        data, written = b"" if self.is_saved else self.after_head(), 0
        while written < len(data):
            written += os.pwrite(self.descriptor, data[written:], self.head_size + written)
        self.is_saved = True

    def drop_tail(self) -> None:
        self.tail, self.left_out = bytearray(), 0
        os.ftruncate(self.descriptor, self.head_size)

    def clear(self) -> None:
        self.held, self.by_shape, self.head_size, self.head_crc = b"", secret_shapes.Stream(), 0, 0
        os.lseek(self.descriptor, 0, os.SEEK_SET)
        self.drop_tail()

    def finish(self) -> int:
        """Write and sync the rest of the output, and return the file's checksum."""
        held, self.held = self.held, b""
        self.keep(self.by_shape.add(held.decode("latin-1"), is_last=True).encode("latin-1"))
        self.save_tail()
        os.fsync(self.descriptor)
        return zlib.crc32(self.after_head(), self.head_crc)


def _partial_match(secret: bytes, data: bytes, end: int) -> int:
    """Count the secret's bytes just before `end`, since the rest may be in the next read."""
    start = data.find(secret[:1], max(end - len(secret) + 1, 0), end)
    while start >= 0 and not secret.startswith(data[start:end]):
        start = data.find(secret[:1], start + 1, end)
    return end - start if start >= 0 else 0


def shell_words(job: dict[str, Any]) -> list[str]:
    """Return the shell, its options and the text for it to run."""
    if job.get("shell"):
        program, *options = shlex.split(job["shell"])
        return [os.path.expanduser(program), *options, "-c", job["command"]]
    if shutil.which("bash", path=job["env"].get("PATH")):
        # Without --norc it reads ~/.bashrc under ssh.
        return ["bash", "--norc", "-c", job.get("script") or job["command"]]
    return ["/bin/sh", "-c", job["command"]]


class RunningCommand:
    """The shell, what it has started, and the pipe that they all print to."""

    def __init__(self, job: dict[str, Any], output: OutputFile) -> None:
        policy = job.get("sandbox")
        self.sandbox = bubblewrap.Confinement(policy, job["env"]) if policy else None
        self.process = (self.sandbox.start if self.sandbox else subprocess.Popen)(
            shell_words(job),
            cwd=job["workspace"],
            env={**job["env"], "STAYER_JOB": job["name"]},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            process_group=0,
        )
        assert self.process.stdout is not None
        self.pipe, self.is_open, self.output = self.process.stdout.fileno(), True, output

    def read(self, seconds: float) -> bool:
        """Take in some output, and return whether there was any."""
        if not (self.is_open and select.select([self.pipe], [], [], seconds)[0]):
            return False
        data = os.read(self.pipe, 1 << 16)
        self.output.add(data)
        self.is_open = bool(data)
        return self.is_open

    def processes(self) -> dict[int, tuple[int, str]]:
        """Find its processes, each with its group and name. `timeout` starts its own group."""
        found, session = {}, os.getsid(0)
        with suppress(OSError):  # there is no /proc on macOS, where the runner ends them
            for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
                with suppress(OSError):
                    if os.getsid(pid) == session and self.owns(group := os.getpgid(pid)):
                        with open(f"/proc/{pid}/stat", errors="replace") as file:
                            name, _, state = file.read().partition("(")[2].rpartition(") ")
                        if not state.startswith("Z"):
                            found[pid] = group, name
        return found

    def owns(self, group: int) -> bool:
        """Whether a group of our session is the command's. A cluster job shares its session."""
        return group == self.process.pid or os.getsid(0) == os.getpid() != group

    def has_processes(self) -> bool:
        return self.is_open or bool(self.processes())

    def end(self) -> None:
        for number, grace in ((signal.SIGTERM, TERM_GRACE), (signal.SIGKILL, 0)):
            groups = {group for group, _ in self.processes().values()}
            if self.process.returncode is None:  # until then, its id cannot pass to another group
                groups.add(self.process.pid)
            for group in groups:
                with suppress(OSError):
                    os.killpg(group, number)
            time.sleep(grace)
        self.process.wait()

    def settle(self) -> bool:
        """Read the rest after the shell has ended. Returns False if something still runs."""
        for _ in range(32):  # all that the pipe can hold, however slow the disk is
            if not self.read(0):
                break
        deadline = time.monotonic() + STRAGGLER_GRACE
        while self.has_processes():
            if time.monotonic() > deadline:
                return False
            if not self.read(TICK) and not self.is_open:
                time.sleep(TICK / 10)
        return True

    def drain(self) -> None:
        """Read the pipe until it closes, or what was left running would die at its next write."""
        for number in SIGNALS:
            signal.signal(number, signal.SIG_DFL)
        saved = time.monotonic()
        while self.is_open:
            self.read(HEARTBEAT)
            if not self.is_open or time.monotonic() - saved >= HEARTBEAT:
                saved = time.monotonic()
                with suppress(OSError):
                    self.output.save_tail() if self.is_open else self.output.finish()


def watch(command: RunningCommand, job: dict[str, Any], signals: list[int]) -> str:
    """Wait for the shell to end or, in a background job, for all that it has started."""
    process, timeout, is_local = command.process, job["timeout"], job["executor"] == "local"
    began = beat = time.monotonic()
    while process.poll() is None or (job.get("background") and command.has_processes()):
        beats = time.monotonic() - beat >= HEARTBEAT
        if signals or ((is_local or beats) and os.path.exists("cancel")):  # spare a shared disk
            return "cancelled"
        if timeout and time.monotonic() - began >= timeout:
            return "timeout"
        if not command.read(TICK) and not command.is_open:
            time.sleep(min(TICK, 0.0002 + (time.monotonic() - began) / 20))
        if beats:
            beat = time.monotonic()
            with suppress(OSError):
                os.utime(".")
                os.utime("owner.json")  # which stays as it is when others write in the folder
                command.output.save_tail()
    return "exited"


def run(command: RunningCommand, job: dict[str, Any]) -> dict[str, Any]:
    """See the command to its end, and return the fields of the exit record."""
    signals: list[int] = []
    for number in SIGNALS:
        signal.signal(number, lambda number, _: signals.append(number))
    ended, is_local, left_behind = watch(command, job, signals), job["executor"] == "local", ""
    if ended != "exited":
        command.end()
    if not command.settle() and ended == "exited":
        left_behind = leave_behind(command, job)
    if not is_local:  # the scheduler signals the command too, which may exit first, and with 0
        time.sleep(TERM_GRACE / 2)
    code = command.process.returncode
    ended = "cancelled" if signals and (code or not is_local) else ended
    ending = {"ended": ended, "code": code, "left_behind": left_behind}
    return ending | command.sandbox.ending(code) if command.sandbox else ending


def leave_behind(command: RunningCommand, job: dict[str, Any]) -> str:
    """Describe what the command left running, and end it if this is a cluster job."""
    named = ((pid, name) for pid, (_, name) in command.processes().items())
    found = [f"{name} (pid {pid})" for pid, name in named if name != "bwrap"]
    which = ", ".join(found[:5]) or "a process"
    if len(found) > 5:
        which += f" and {len(found) - 5} more"
    if job["executor"] != "local":
        command.end()
        return f"It left {which} running, which ends with the job. To let it finish, add `wait`."
    said = f"It left {which} running in the background, and nothing waits for that."
    later = f"Later output is added to stayer:jobs/{job['name']}/output.txt."
    return f"{said} {later}" if command.is_open else said


def claim(folder: str, secrets: list[str], native_id: str | None = None) -> OutputFile:
    """Raises FileExistsError if another has it, so starting a supervisor twice is harmless."""
    os.mkdir(folder, 0o700)
    try:
        if os.path.exists(f"{folder}.done"):  # asked after the mkdir, since packing frees the name
            raise FileExistsError(errno.EEXIST, "The job has ended", folder)
        os.chdir(folder)
        sync_folder("..")
        owner = {"host": os.uname().nodename, "boot_id": boot_id(), "pid": os.getpid()}
        owner |= {"token": sys.argv[-1], "native_id": native_id}
        # A power cut ends the owner too, so this need not outlast one.
        write_record("owner.json", durable=False, **owner, started=time.time())
        return OutputFile(secrets)
    except OSError:  # nothing ran, so the claim is given back
        for name in os.listdir(folder):
            os.unlink(os.path.join(folder, name))
        os.rmdir(folder)
        raise


def supervise(job: dict[str, Any], output: OutputFile, tries: int = 5) -> RunningCommand | None:
    """Run the job and write its exit record. Returns the command if it may yet print."""
    began, printing = time.monotonic(), None
    try:
        command = RunningCommand(job, output)
    except (OSError, ValueError) as error:
        output.add(f"The command could not be started: {error}".encode(errors="replace"))
        ending = {"ended": "exited", "code": 127}
    else:
        ending = run(command, job)
        if tries > 1 and command.sandbox and command.sandbox.has_failed:
            output.clear()  # a checkpoint may have been replaced just as it was being hidden
            return supervise(job, output, tries - 1)
        printing = command if command.is_open and ending["left_behind"] else None
    ending["seconds"] = time.monotonic() - began
    while os.stat(".").st_nlink:  # until there is room, or the folder has been deleted
        try:
            crc = output.finish()
            write_record("exit.json", durable=True, **ending, output_crc=None if printing else crc)
            break
        except OSError as error:
            if error.errno == errno.EFBIG:  # a limit on file size, which waiting does not lift
                output.drop_tail()
            else:  # a change of mode needs no space. The runner stops, and a later one collects
                with suppress(OSError):
                    os.chmod("owner.json", NO_SPACE)
            time.sleep(1)
    return printing


def take_order(runner: socket.socket) -> None:
    """Claim and run a job. The runner gets 0 or an errno, and the socket closes at the end."""
    runner.set_inheritable(False)
    job, output, code = json.loads(runner.makefile("rb").readline()), None, 0
    try:
        output = claim(job["folder"], job["secrets"])
    except FileExistsError:
        pass
    except OSError as error:
        code = error.errno or 1
    with suppress(OSError):
        runner.send(bytes([code]))
    printing = supervise(job, output) if output else None
    with suppress(OSError):
        runner.shutdown(socket.SHUT_WR)
    if printing:
        printing.drain()


def fork_server() -> None:
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so that none is left a zombie
    channel = socket.socket(fileno=0)
    while descriptors := socket.recv_fds(channel, 1, 1)[1]:
        with socket.socket(fileno=descriptors[0]) as runner:
            if os.fork() == 0:
                try:
                    os.setsid()
                    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
                    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                    take_order(runner)
                finally:
                    os._exit(0)


def secret_in(path: str, length: int, crc: int) -> list[str]:
    try:
        with open(path, "rb") as file:
            data = file.read()
    except OSError:
        return []
    pieces = (data[start : start + length] for start in range(len(data) - length + 1))
    return [piece.decode(errors="replace") for piece in pieces if zlib.crc32(piece) == crc][:1]


def in_a_cluster_job(order: str) -> None:
    with open(order, "rb") as file:
        job = json.load(file) | {"env": dict(os.environ)}
    secrets = [os.environ[name] for name in job["secret_names"] if os.environ.get(name)]
    secrets += [found for place in job.get("secret_places", ()) for found in secret_in(*place)]
    secrets.sort(key=len, reverse=True)  # one may hold another
    native_id = os.environ.get(JOB_IDS[job["executor"]])
    with suppress(FileExistsError):
        supervise(job, claim(job["folder"], secrets, native_id))


if __name__ == "__main__":
    fork_server() if sys.argv[1].startswith("--") else in_a_cluster_job(sys.argv[1])
