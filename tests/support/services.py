"""A real one-node Slurm, S3 server (SeaweedFS) and Temporal server, on free loopback ports."""

import asyncio
import getpass
import json
import os
import socket
import subprocess
import time
from contextlib import ExitStack, suppress
from urllib.parse import quote
from urllib.request import Request, urlopen

from lab import until
from obstore.store import S3Store
from temporalio.client import Client
from temporalio.service import RPCError

PROBE = "/buckets/lab/probe"


def free_ports(count):
    with ExitStack() as held:
        sockets = [held.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [one.getsockname()[1] for one in sockets]


class Service:
    def __init__(self, folder):
        self.folder, self.daemons = folder, {}

    def prepare(self, monkeypatch):
        """For the next test: running, and with nothing left of an earlier one."""
        for name, value in self.variables.items():
            monkeypatch.setenv(name, value)
        if not self.daemons or any(one.poll() is not None for one in self.daemons.values()):
            self.close()
            self.boot()
        self.reset()
        return self

    def start(self, *command):
        with (self.folder / f"{command[0]}.log").open("ab") as log:
            streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            self.daemons[command[0]] = subprocess.Popen(command, cwd=self.folder, **streams)

    def close(self):
        for daemon in reversed(self.daemons.values()):
            daemon.kill()
            daemon.wait()


class Slurm(Service):
    """SLURM_CONF must name `conf` before this starts, or Slurm looks for a cluster in DNS."""

    def __init__(self, folder):
        super().__init__(folder)
        self.conf, self.earlier_jobs = folder / "slurm.conf", set()
        self.variables = {"SLURM_CONF": str(self.conf)}
        node, (controller, worker) = socket.gethostname().partition(".")[0], free_ports(2)
        self.lines = f"""
            ClusterName=lab
            SlurmUser={getpass.getuser()}
            SlurmdUser={getpass.getuser()}
            SlurmctldHost={node}(127.0.0.1)
            SlurmctldPort={controller}
            SlurmdPort={worker}
            CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
            AuthInfo=socket={folder}/munge,cred_expire=5
            StateSaveLocation={folder}
            SlurmdSpoolDir={folder}/spool
            SlurmctldPidFile={folder}/controller.pid
            SlurmdPidFile={folder}/worker.pid
            ProctrackType=proctrack/linuxproc
            TaskPlugin=task/none
            MailProg=/bin/true
            SelectType=select/cons_tres
            SelectTypeParameters=CR_CPU
            SlurmdParameters=config_overrides
            SchedulerParameters=batch_sched_delay=0,sched_interval=1
            PreemptType=preempt/partition_prio
            PreemptMode=REQUEUE
            MessageTimeout=3
            KillWait=10
            ReturnToService=2
            NodeName={node} NodeAddr=127.0.0.1 CPUs=8 RealMemory=4000
            PartitionName=main Nodes=ALL Default=YES
            PartitionName=short Nodes=ALL
            PartitionName=urgent Nodes=ALL PriorityTier=9
        """

    def boot(self):
        self.conf.write_text(self.lines)
        key, socket_file = self.folder / "key", self.folder / "munge"
        socket_file.unlink(missing_ok=True)
        key.touch(0o600)
        key.write_bytes(os.urandom(128))
        files = ("--pid-file", "munge.pid", "--seed-file", "seed", "--key-file", key)
        self.start("munged", "--foreground", "--force", "--socket", socket_file, *files)
        until(socket_file.exists)
        self.start_controller()
        self.start("slurmd", "-D")

    def reset(self):
        until(lambda: self("sinfo", "-h", "-o%T"))
        self.cancel_all()  # a test that left the controller down could not
        until(lambda: self("sinfo", "-h", "-o%T") == "idle")
        self.earlier_jobs.update(self.jobs())

    def start_controller(self):
        self.start("slurmctld", "-D")

    def stop_controller(self):
        self.daemons["slurmctld"].terminate()
        self.daemons["slurmctld"].wait()

    def __call__(self, *command):
        env = os.environ | self.variables
        return subprocess.run(command, env=env, capture_output=True, text=True).stdout.strip()

    def jobs(self, states="all"):
        """The ids of this test's jobs, lowest first."""
        listed = self("squeue", "-h", "-Si", "-o%i", "-t", states).split()
        return [job for job in listed if job not in self.earlier_jobs]

    def cancel_all(self):
        if self.daemons["slurmctld"].poll() is None:
            self("scancel", "--me")
            until(lambda: not self.jobs("pending,running,completing"))


class S3(Service):
    """It takes the made-up keys of `variables`, which must be set before it starts."""

    FLAGS = ("master.port", "volume.port", "filer.port", "s3.port")

    def __init__(self, folder):
        super().__init__(folder)
        flags = [*self.FLAGS, *(f"{flag}.grpc" for flag in self.FLAGS)]
        self.ports = dict(zip(flags, free_ports(len(flags)), strict=True))
        self.variables = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self.ports['s3.port']}",
            "AWS_ACCESS_KEY_ID": "made-up-id",
            "AWS_SECRET_ACCESS_KEY": "made-up-secret-key",
        }

    def boot(self):
        self.start(
            *("weed", "server", "-dir=.", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-s3"),
            *("-s3.port.iceberg=0", "-master.telemetry=false", "-master.volumeSizeLimitMB=32"),
            *("-master.peers=none", "-volume.preStopSeconds=0"),
            *(f"-{flag}={port}" for flag, port in self.ports.items()),
        )
        until(self._has_a_bucket)
        # The first write waits many seconds for a volume, which is longer than a test's lease.
        options = {"allow_http": True, "timeout": "90s"}
        endpoint = self.variables["AWS_ENDPOINT_URL"]
        S3Store("lab", endpoint=endpoint, client_options=options).put("probe", b"x" * 2000)

    def reset(self):
        """The bucket `lab` is emptied and not deleted, since making its volumes is slow."""
        for folder in ("/buckets", "/buckets/lab"):
            for entry in json.loads(self._filer("GET", folder + "/"))["Entries"]:
                if entry["FullPath"] not in ("/buckets/lab", PROBE):
                    self._filer("DELETE", entry["FullPath"], "?recursive=true")

    def _filer(self, method, path, query="", data=None):
        url = f"http://127.0.0.1:{self.ports['filer.port']}{quote(path)}{query}"
        with urlopen(Request(url, data, {"Accept": "application/json"}, method=method)) as reply:
            return reply.read()

    def _has_a_bucket(self):
        with suppress(OSError):
            self._filer("PUT", PROBE, data=b"x" * 2000)
            socket.create_connection(("127.0.0.1", self.ports["s3.port"])).close()
            return True


class Temporal(Service):
    """Its workflows outlast a restart. Each test has a task queue of its own."""

    def __init__(self, folder, *settings):
        super().__init__(folder)
        self.settings = ("frontend.enableServerVersionCheck=false", *settings)
        [self.port] = free_ports(1)
        self.address = f"127.0.0.1:{self.port}"

    @property
    def variables(self):
        self.queue = f"queue-{os.urandom(4).hex()}"
        return {"STAYER_TEMPORAL_QUEUE": self.queue}

    def boot(self):
        self.start(
            *("temporal", "server", "start-dev", "--headless", "--log-level", "error"),
            *("--ip", "127.0.0.1", "--port", str(self.port), "--db-filename", "temporal.db"),
            *(f"--dynamic-config-value={setting}" for setting in self.settings),
        )
        until(self._answers)

    def reset(self):
        pass

    def ask(self, question):
        """`question` is an async function of a client."""

        async def asking():
            return await question(await Client.connect(self.address))

        return asyncio.run(asking())

    def histories(self):
        """Of each run of each workflow on this test's queue."""

        async def fetch(client):
            runs = client.list_workflows(f"TaskQueue = '{self.queue}'")
            return [history async for history in runs.map_histories()]

        return self.ask(fetch)

    def _answers(self):
        with suppress(RuntimeError, RPCError):
            return self.ask(lambda client: client.count_workflows())
        time.sleep(0.2)
