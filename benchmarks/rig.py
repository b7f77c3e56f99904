"""What the benchmarks share: the tests' strict model server, and a scratch workspace."""

import os
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
MAIN = [sys.executable, str(ROOT / "main.py")]
sys.path[:0] = [str(ROOT), str(ROOT / "tests/support")]

import scripted  # noqa: E402


class Rig:
    def __init__(self, root, server):
        self.root, self.server = root, server
        settings = ("OPENAI_", "FIRST_", "OLLAMA_", "STAYER_", "PYTHONDONTWRITEBYTECODE")
        self.env = {k: v for k, v in os.environ.items() if not k.startswith(settings)}
        self.env |= {"OPENAI_BASE_URL": server.url, "OPENAI_MODEL": "scripted"}
        self.env |= {"HOME": str(root), "XDG_CONFIG_HOME": str(root)}

    def start(self, *args, **streams):
        """What it prints is appended to `.printed`."""
        with (self.root / ".printed").open("ab") as printed:
            streams = {"stdin": subprocess.DEVNULL, "stdout": printed, "stderr": printed} | streams
            return subprocess.Popen(
                [*MAIN, *args], cwd=self.root, env=self.env, start_new_session=True, **streams
            )

    @property
    def printed(self):
        return (self.root / ".printed").read_text()


@contextmanager
def rig():
    server = scripted.Server()
    with tempfile.TemporaryDirectory() as root:
        try:
            yield Rig(Path(root), server)
        finally:
            server.close()
    assert not server.refusals, server.refusals
