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
import signal
import socket
import subprocess
import sys
import time
import zlib
from contextlib import suppress
from typing import Any

HEAD_BYTES, TAIL_BYTES = 64_000_000, 1_000_000  # what is kept of the output
JOB_IDS = {"slurm": "SLURM_JOB_ID", "pbs": "PBS_JOBID", "lsf": "LSB_JOBID"}
TICK, HEARTBEAT, TERM_GRACE = 0.1, 2, 0.5
COLOUR, UNFINISHED_CODE = re.compile(rb"\x1b\[[\d;:]*[mK]"), re.compile(rb"\x1b(\[[\d;:]*)?\Z")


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


class Output:
    """The start of the output goes to disk as it comes. Past that, the end is saved now and then.

    Colour codes are dropped first, since one in the middle of a secret would hide it.
    """

    def __init__(self, secrets: list[str]) -> None:
        self.secrets = [secret.encode(errors="surrogateescape") for secret in secrets]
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
        self.keep(data[:cut])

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
        """Over the last one, which was no longer."""
        data, written = b"" if self.is_saved else self.after_head(), 0
        while written < len(data):
            written += os.pwrite(self.descriptor, data[written:], self.head_size + written)
        self.is_saved = True

    def drop_tail(self) -> None:
        self.tail, self.left_out = bytearray(), 0
        os.ftruncate(self.descriptor, self.head_size)

    def finish(self) -> int:
        """Returns the file's checksum."""
        held, self.held = self.held, b""
        self.keep(held)
        self.save_tail()
        os.fsync(self.descriptor)
        return zlib.crc32(self.after_head(), self.head_crc)


def _partial_match(secret: bytes, data: bytes, end: int) -> int:
    """How much of the secret comes just before `end`: the rest may be in the next read."""
    start = data.find(secret[:1], max(end - len(secret) + 1, 0), end)
    while start >= 0 and not secret.startswith(data[start:end]):
        start = data.find(secret[:1], start + 1, end)
    return end - start if start >= 0 else 0


def groups_in_session() -> set[int]:
    """`timeout` and shells with job control start groups of their own, in the same session."""
    groups, own = set(), os.getpid()
    with suppress(OSError):  # there is no /proc on macOS, where the runner ends them
        for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
            with suppress(OSError):
                if os.getsid(pid) == own:
                    groups.add(os.getpgid(pid))
    return groups - {own}


def watch(process: "subprocess.Popen[bytes]", output: Output, job: dict[str, Any]) -> str:
    assert process.stdout is not None
    pipe, is_open = process.stdout.fileno(), True
    timeout, is_local = job["timeout"], job["executor"] == "local"
    signals: list[int] = []
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda number, _: signals.append(number))

    def read_output(seconds: float) -> bool:
        nonlocal is_open
        if not (is_open and select.select([pipe], [], [], seconds)[0]):
            return False
        data = os.read(pipe, 1 << 16)
        output.add(data)
        is_open = bool(data)
        return is_open

    began = beat = time.monotonic()
    ended = "exited"
    while ended == "exited" and process.poll() is None:
        beats = time.monotonic() - beat >= HEARTBEAT
        if signals or ((is_local or beats) and os.path.exists("cancel")):  # spare a shared disk
            ended = "cancelled"
        elif timeout and time.monotonic() - began >= timeout:
            ended = "timeout"
        elif not read_output(TICK) and not is_open:
            time.sleep(min(TICK, 0.0002 + (time.monotonic() - began) / 20))
        if beats:
            beat = time.monotonic()
            with suppress(OSError):
                os.utime(".")
                output.save_tail()
    if ended != "exited":
        # The leader has not been waited for, so its id cannot have passed to another group.
        for number, grace in ((signal.SIGTERM, TERM_GRACE), (signal.SIGKILL, 0)):
            for group in {process.pid, *(groups_in_session() if is_local else ())}:
                with suppress(OSError):
                    os.killpg(group, number)
            time.sleep(grace)
        process.wait()
    for _ in range(32):  # bounded: something left in the background may write on
        if not read_output(0):
            break
    if not is_local:  # the scheduler signals the command too, which may exit first, and with 0
        time.sleep(TERM_GRACE / 2)
    return "cancelled" if signals and (process.returncode or not is_local) else ended


def claim(folder: str, secrets: list[str], native_id: str | None = None) -> Output:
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
        return Output(secrets)
    except OSError:  # nothing ran, so the claim is given back
        for name in os.listdir(folder):
            os.unlink(os.path.join(folder, name))
        os.rmdir(folder)
        raise


def supervise(job: dict[str, Any], output: Output) -> None:
    began = time.monotonic()
    try:
        process = subprocess.Popen(
            job["command"],
            shell=True,
            cwd=job["workspace"],
            env={**job["env"], "STAYER_JOB": job["name"]},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            process_group=0,
        )
    except (OSError, ValueError) as error:
        output.add(f"The command could not be started: {error}".encode(errors="replace"))
        ended, code = "exited", 127
    else:
        ended, code = watch(process, output, job), process.returncode
    seconds = time.monotonic() - began
    while os.stat(".").st_nlink:  # until there is room, or the folder has been deleted
        try:
            crc = output.finish()
            ending = {"ended": ended, "code": code, "seconds": seconds, "output_crc": crc}
            write_record("exit.json", durable=True, **ending)
            break
        except OSError as error:
            if error.errno == errno.EFBIG:  # a limit on file size, which waiting does not lift
                output.drop_tail()
            time.sleep(1)


def take_order(runner: socket.socket) -> None:
    """The runner gets one byte, 0 or an errno, and then learns of the end as the socket closes."""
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
    if output:
        supervise(job, output)
    runner.shutdown(socket.SHUT_WR)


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
