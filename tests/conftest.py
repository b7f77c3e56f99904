import asyncio
import gc
import os
import signal
import subprocess
import sys
from contextlib import ExitStack, closing
from datetime import UTC, datetime, timedelta
from functools import cache

import certifi
import pytest
from fork_server import ForkServer
from internals import Backends, Clock
from lab import ROOT, Lab
from scripted import Server
from services import S3, Slurm, Temporal

from agent import Agent

SETTINGS = tuple(
    "OPENAI_ FIRST_ OLLAMA_ ANTHROPIC_ STAYER_ OTEL_ AWS_ SLURM_ SBATCH_ TEMPORAL_".split()
)

signal.signal(signal.SIGHUP, signal.SIG_DFL)  # under nohup, the runs would ignore it


def pytest_collection_finish():
    gc.freeze()  # scanning the imported modules again and again took a tenth of the time
    gc.set_threshold(10_000)


@pytest.fixture(scope="session")
def clean_environment():
    """No test sees the developer's own settings, so none can reach a real provider."""
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.startswith(SETTINGS) or name.lower().endswith("_proxy") or "COLOR" in name:
                patch.delenv(name)
        patch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)  # or each start compiles anew
        patch.delenv("PYTHONUNBUFFERED", raising=False)  # it would hide a missing flush
        yield


@pytest.fixture(scope="session")
def fork_server(clean_environment):
    return ForkServer()


@pytest.fixture(autouse=True)
def lab(tmp_path, monkeypatch, fork_server):
    root, home = tmp_path / "work", tmp_path / "home"
    root.mkdir()
    home.mkdir()
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.setenv("XDG_CONFIG_HOME", str(home / ".config"))
    monkeypatch.delenv("XDG_STATE_HOME", raising=False)
    monkeypatch.setenv("STAYER_SANDBOX", "off")  # so that tests do not depend on bubblewrap
    monkeypatch.setenv("PATH", str(home / "bin"), prepend=os.pathsep)
    monkeypatch.chdir(root)
    lab = Lab(root, home, fork_server)
    yield lab
    lab.close()


@pytest.fixture(scope="session")
def one_certificate(tmp_path_factory):
    """Loading all of the system's took a fifth of a test, and obstore refuses to have none."""
    path = tmp_path_factory.mktemp("certificates") / "one.pem"
    path.write_text("".join(certifi.contents().partition("-----END CERTIFICATE-----\n")[:2]))
    return path


@pytest.fixture
def servers(one_certificate, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", str(one_certificate))  # they speak plain HTTP
    monkeypatch.delenv("SSL_CERT_DIR", raising=False)
    made = []
    yield lambda: made.append(Server()) or made[-1]
    for server in made:
        server.close()
    assert [server.refusals for server in made] == [[]] * len(made)


@pytest.fixture
def server(lab, servers, monkeypatch):
    server = servers()
    monkeypatch.setenv("OPENAI_BASE_URL", server.url)
    monkeypatch.setenv("OPENAI_MODEL", "scripted")
    return server


@pytest.fixture(scope="session")
def service(tmp_path_factory):
    """One service of each kind for each pytest worker, which runs one test at a time."""

    def make(kind):
        return made.enter_context(closing(kind(tmp_path_factory.mktemp(kind.__name__))))

    with ExitStack() as made:
        yield cache(make)


@pytest.fixture
def slurm(lab, service, monkeypatch):
    slurm = service(Slurm).prepare(monkeypatch)
    yield slurm
    lab.close()  # first, or a runner could submit again
    slurm.cancel_all()


@pytest.fixture
def s3(lab, service, monkeypatch):
    return service(S3).prepare(monkeypatch)


@pytest.fixture
def temporal(lab, service, monkeypatch):
    return service(Temporal).prepare(monkeypatch)


@pytest.fixture(scope="module")
def release_main(request, tmp_path_factory):
    """The main.py of the commit that the test's module names as its RELEASE."""
    folder, command = tmp_path_factory.mktemp("release"), ["git", "archive", request.module.RELEASE]
    archive = subprocess.check_output([*command, "agent", "main.py"], cwd=ROOT)
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    return folder / "main.py"


@pytest.fixture
def start_release(lab, release_main):
    def start(*flags):
        command = [sys.executable, release_main, "--id", "a", "--plan", "plan.json", *flags]
        lab.processes.append(subprocess.Popen(command, stdin=subprocess.DEVNULL))
        return lab.processes[-1]

    return start


@pytest.fixture(params=["chat", "responses"])
def api(request):
    return request.param


class VirtualClock(Clock):
    def __init__(self):
        self.time = datetime(2027, 1, 4, 12, tzinfo=UTC)
        self.slept = []

    def now(self):
        return self.time

    async def sleep(self, seconds):
        self.slept.append(seconds)
        self.time += timedelta(seconds=seconds)
        await asyncio.sleep(0)

    sleep_briefly = sleep


@pytest.fixture
def clock(monkeypatch):
    """For runs through the library: time passes only by being waited for."""
    clock = VirtualClock()
    monkeypatch.setattr(Agent, "_backends", Backends(clock=clock))
    return clock
