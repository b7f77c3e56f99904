"""A supervisor runs a command apart from the runner, and leaves a record of how it ended.

This is a script on the standard library alone. With `--fork-server TOKEN` it forks a supervisor for
each socket that it is handed, and the orders come over that socket, which keeps the secrets off the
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
from functools import partial
from typing import Any

if __name__ == "__main__":  # as a script it has no package. Last, so that it hides no module
    sys.path.append(os.path.normpath(f"{os.path.realpath(__file__)}/../../.."))

from agent.common import secret_shapes
from agent.jobs import bubblewrap
from agent.jobs.proxy import Proxy

HEAD_BYTES = 64_000_000  # that are kept of the output's start
TAIL_BYTES = 1_000_000  # that are kept of its end
JOB_IDS = {"slurm": "SLURM_JOB_ID", "pbs": "PBS_JOBID", "lsf": "LSB_JOBID"}
TICK = 0.1  # seconds, as are the next three
HEARTBEAT = 2
TERM_GRACE = 0.5
STRAGGLER_GRACE = 0.5  # for what ends just after the command, such as the tee of `> >(tee log)`
SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
COLOUR = re.compile(rb"\x1b\[[\d;:]*[mK]")
UNFINISHED_CODE = re.compile(rb"\x1b(\[[\d;:]*)?\Z")
NO_SPACE = 0o400  # the mode of owner.json while the exit record cannot be written


class OutputFile:
    """Writes the start of the output to disk as it comes, and saves its latest end now and then.

    Colour codes are dropped first, since one in the middle of a secret would hide it.
    """

    def __init__(self, secrets: list[str]) -> None:
        self.secrets = [secret.encode(errors="surrogateescape") for secret in secrets]
        self.by_shape = secret_shapes.Stream()
        self.descriptor = open_private("output.txt", os.O_WRONLY | os.O_CREAT)
        self.head_budget, self.head_size, self.head_crc = HEAD_BYTES, 0, 0
        self.held, self.tail, self.left_out, self.is_saved = b"", bytearray(), 0, True

    def add(self, data: bytes) -> None:
        data = COLOUR.sub(b"", self.held + data)
        for secret in self.secrets:
            data = data.replace(secret, b"[redacted]")
        code = UNFINISHED_CODE.search(data, max(len(data) - 64, 0))
        cut = code.start() if code else len(data)
        cut -= max((partial_match(secret, data, cut) for secret in self.secrets), default=0)
        self.held = data[cut:]
        self.keep(self.by_shape.add(data[:cut].decode("latin-1")).encode("latin-1"))

    def keep(self, data: bytes) -> None:
        if self.head_budget:
            try:
                written = os.write(self.descriptor, data[: self.head_budget])
            except OSError:  # a full disk must not stop the command
                written = 0
            self.head_size += written
            self.head_crc = zlib.crc32(data[:written], self.head_crc)
            self.head_budget = self.head_budget - written if written == len(data) else 0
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
        """Overwrite the tail that was saved before, which is never longer than this one."""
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


class RunningCommand:
    """Holds the shell, what it has started, and the pipe that they all print to."""

    def __init__(self, job: dict[str, Any], output: OutputFile) -> None:
        self.job, self.is_local, policy = job, job["executor"] == "local", job.get("sandbox")
        self.signals: list[int] = []
        self.left_behind, self.has_ended_cleanly = "", False
        self.sandbox = bubblewrap.Confinement(policy, job["env"]) if policy else None
        self.proxy = Proxy(policy["hosts"], job["env"]) if policy and "hosts" in policy else None
        self.noted, prepare = "", self.proxy.listen if self.proxy else None
        start = partial(self.sandbox.start, prepare=prepare) if self.sandbox else subprocess.Popen
        self.process: subprocess.Popen[bytes] = start(
            shell_words(job),
            cwd=job["workspace"],
            env={**(self.proxy.env if self.proxy else job["env"]), "STAYER_JOB": job["name"]},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            process_group=0,
        )
        assert self.process.stdout is not None
        self.pipe, self.is_open, self.output = self.process.stdout.fileno(), True, output

    def run(self) -> dict[str, Any]:
        """See the command to its end, and return the fields of the exit record."""
        for number in SIGNALS:
            signal.signal(number, lambda number, _: self.signals.append(number))
        if (ended := self.watch()) != "exited":
            self.end()
        if not self.settle() and ended == "exited":
            self.left_behind = self.leave_behind()
        if not self.is_local:  # the scheduler signals the command too, which may exit 0 first
            time.sleep(TERM_GRACE / 2)
        code = self.process.returncode
        ended = "cancelled" if self.signals and (code or not self.is_local) else ended
        self.has_ended_cleanly = ended == "exited" and not (self.left_behind or self.signals)
        with suppress(OSError):
            if not self.sandbox:
                os.killpg(self.process.pid, 0)  # a scan of /proc can miss a process that forks
                self.has_ended_cleanly = False
        ending = {"ended": ended, "code": code, "left_behind": self.left_behind}
        if self.proxy:
            ending["network_note"] = self.proxy.note()
            if not self.left_behind:
                self.proxy.close()
        return ending | self.sandbox.ending(code) if self.sandbox else ending

    def watch(self) -> str:
        """Wait for the shell to end or, in a background job, for all that it has started."""
        began = beat = time.monotonic()
        while self.process.poll() is None or (self.job.get("background") and self.has_processes()):
            beats = time.monotonic() - beat >= HEARTBEAT  # a shared disk is only read this often
            if self.signals or ((self.is_local or beats) and os.path.exists("cancel")):
                return "cancelled"
            if self.job["timeout"] and time.monotonic() - began >= self.job["timeout"]:
                return "timeout"
            if not self.read(TICK) and not self.is_open:
                time.sleep(min(TICK, 0.0002 + (time.monotonic() - began) / 20))
            if self.proxy and self.job.get("background"):
                self.add_note(self.proxy.note())
            if beats:
                beat = time.monotonic()
                with suppress(OSError):
                    os.utime(".")
                    os.utime("owner.json")  # which stays as it is when others write in the folder
                    self.output.save_tail()
        return "exited"

    def add_note(self, note: str) -> None:
        """Put a new note in the output, which is all that is read of a command while it runs."""
        if note not in self.noted:
            self.noted = note
            self.output.add(f"\n[{note}]\n".encode())

    def read(self, seconds: float) -> bool:
        """Take in some output, and return whether there was any."""
        if not (self.is_open and select.select([self.pipe], [], [], seconds)[0]):
            return False
        data = os.read(self.pipe, 1 << 16)
        self.output.add(data)
        self.is_open = bool(data)
        return self.is_open

    def processes(self) -> list[tuple[int, int, str]]:
        """List the id, group and name of each of its processes. `timeout` starts its own group."""
        found, session = [], os.getsid(0)
        with suppress(OSError):  # there is no /proc on macOS, where the runner ends them
            for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
                with suppress(OSError):
                    if os.getsid(pid) == session and self.owns(group := os.getpgid(pid)):
                        with open(f"/proc/{pid}/stat", errors="replace") as file:
                            name, _, state = file.read().partition("(")[2].rpartition(") ")
                        if not state.startswith("Z"):
                            found.append((pid, group, name))
        return found

    def owns(self, group: int) -> bool:
        """Return whether a group in our session is the command's. A cluster job has others."""
        return group == self.process.pid or os.getsid(0) == os.getpid() != group

    def has_processes(self) -> bool:
        return self.is_open or bool(self.processes())

    def end(self) -> None:
        for number, grace in ((signal.SIGTERM, TERM_GRACE), (signal.SIGKILL, 0)):
            groups = {group for _, group, _ in self.processes()}
            if self.process.returncode is None:  # until then, its id cannot pass to another group
                groups.add(self.process.pid)
            for group in groups:
                with suppress(OSError):
                    os.killpg(group, number)
            time.sleep(grace)
        self.process.wait()

    def settle(self) -> bool:
        """Read the rest after the shell has ended. Return False if something still runs."""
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

    def leave_behind(self) -> str:
        """Describe what the command left running, and end it if this is a cluster job."""
        found = [f"{name} (pid {pid})" for pid, _, name in self.processes() if name != "bwrap"]
        more = f" and {len(found) - 5} more" if len(found) > 5 else ""
        said = f"It left {', '.join(found[:5]) or 'a process'}{more} running"
        if not self.is_local:
            self.end()
            return f"{said}, which ends with the job. To let it finish, add `wait`."
        said += " in the background, and nothing waits for that."
        later = f"Later output is added to stayer:jobs/{self.job['name']}/output.txt."
        return f"{said} {later}" if self.is_open else said

    def drain(self) -> None:
        """Read the pipe until it closes, or what was left running would die at its next write."""
        saved = time.monotonic()
        while self.is_open:
            self.read(HEARTBEAT)
            if not self.is_open or time.monotonic() - saved >= HEARTBEAT:
                saved = time.monotonic()
                with suppress(OSError):
                    self.output.save_tail() if self.is_open else self.output.finish()


def fork_server() -> None:
    """Fork a supervisor for each socket that arrives on standard input."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so that none is left a zombie
    channel = socket.socket(fileno=0)
    while descriptors := socket.recv_fds(channel, 1, 1)[1]:
        with socket.socket(fileno=descriptors[0]) as runner:
            if os.fork() == 0:
                try:
                    os.setsid()
                    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
                    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                    serve(runner)
                finally:
                    os._exit(0)


def in_a_cluster_job(order: str) -> None:
    with open(order, "rb") as file:
        job = json.load(file) | {"env": dict(os.environ)}
    secrets = [os.environ[name] for name in job["secret_names"] if os.environ.get(name)]
    secrets += [found for place in job.get("secret_places", ()) for found in secret_in(*place)]
    secrets.sort(key=len, reverse=True)  # one may hold another
    native_id = os.environ.get(JOB_IDS[job["executor"]])
    with suppress(FileExistsError):
        supervise(job, claim(job["folder"], secrets, native_id))


def serve(runner: socket.socket) -> None:
    """Run the jobs that come over the socket, one at a time.

    The runner gets one byte once a job is claimed: 0 or an errno. When the job has ended it gets
    another if this supervisor can take the next, which costs much less than a new fork does.
    """
    runner.set_inheritable(False)
    handlers = {number: signal.getsignal(number) for number in SIGNALS}
    for job in map(json.loads, runner.makefile("rb")):
        output, code = None, 0
        try:
            output = claim(job["folder"], job["secrets"])
        except OSError as error:
            code = 0 if isinstance(error, FileExistsError) else error.errno or 1
        with suppress(OSError):
            runner.send(bytes([code]))
        if not (command := output and supervise(job, output)):
            return None
        for number, handler in handlers.items():
            signal.signal(number, handler)
        if not command.has_ended_cleanly:  # what is left in our session would pass for the next's
            with suppress(OSError):
                runner.shutdown(socket.SHUT_WR)
            return command.drain() if command.left_behind else None
        os.close(command.output.descriptor)
        os.chdir("/")
        runner.send(b".")  # this fails, and so ends us, if the runner has hung up


def claim(folder: str, secrets: list[str], native_id: str | None = None) -> OutputFile:
    """Claim a job by making its folder. A second supervisor gets FileExistsError, and stops."""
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
    """Run the job and write its exit record. Return the command if it could be started."""
    began, command = time.monotonic(), None
    try:
        command = RunningCommand(job, output)
    except (OSError, ValueError) as error:
        output.add(f"The command could not be started: {error}".encode(errors="replace"))
        ending = {"ended": "exited", "code": 127}
    else:
        ending = command.run()
        if tries > 1 and command.sandbox and command.sandbox.has_failed:
            output.clear()  # a checkpoint may have been replaced just as it was being hidden
            return supervise(job, output, tries - 1)
    ending["seconds"] = time.monotonic() - began
    may_print = command and command.is_open and command.left_behind
    while os.stat(".").st_nlink:  # until there is space, or the folder has been deleted
        try:
            crc = output.finish()
            write_record("exit.json", durable=True, **ending, output_crc=None if may_print else crc)
            break
        except OSError as error:
            if error.errno == errno.EFBIG:  # a limit on file size, which waiting does not lift
                output.drop_tail()
            else:  # a change of mode needs no space. The runner stops, and a later one collects
                with suppress(OSError):
                    os.chmod("owner.json", NO_SPACE)
            time.sleep(1)
    return command


def secret_in(path: str, length: int, crc: int) -> list[str]:
    """Find a secret in a file by its length and checksum, so that no order need hold it."""
    with suppress(OSError), open(path, "rb") as file:
        data = file.read()
        pieces = (data[start : start + length] for start in range(len(data) - length + 1))
        return [piece.decode(errors="replace") for piece in pieces if zlib.crc32(piece) == crc][:1]
    return []


def partial_match(secret: bytes, data: bytes, end: int) -> int:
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


def boot_id() -> str:
    with suppress(OSError), open("/proc/sys/kernel/random/boot_id", "rb") as file:
        return file.read().decode().strip()
    return ""


def sync_folder(path: str) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def open_private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


def write_record(name: str, *, durable: bool, **fields: object) -> None:
    with open(f"{name}.tmp", "wb", opener=open_private) as file:
        file.write(json.dumps({"format_version": 1, **fields}).encode())
        file.flush()
        if durable:
            os.fsync(file.fileno())
    os.replace(f"{name}.tmp", name)
    if durable:
        sync_folder(".")


if __name__ == "__main__":
    fork_server() if sys.argv[1].startswith("--") else in_a_cluster_job(sys.argv[1])
