"""Run Stayer on a copy of project/, with a scripted model, and kill it twice on the way.

    python examples/night/demo.py NEW_FOLDER

One server on loopback is the model, and another is a package index. All else is real.
"""

import io
import json
import os
import shutil
import subprocess
import sys
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

HERE = Path(__file__).resolve().parent
STAYER = [sys.executable, HERE.parents[1] / "main.py"]
GOAL = "Make the failing test pass, following method.pdf, and plot the result."
CHECK = ".venv/bin/python -m unittest"
WHEEL = "halflives-1.0-py3-none-any.whl"
ANSWER = """\
The test passes. `remaining` used the **half-life as the mean life**; page 2 of `method.pdf` has
the right formula.

| Tc-99m after 12 h | Fraction left |
|---|---|
| Before | 0.14 |
| After | 0.25 |

![A day's decay](decay.svg)"""
killed_at, runs = [], []


def call(name, **arguments):
    function = {"name": name, "arguments": json.dumps(arguments)}
    return {"id": "0", "type": "function", "function": function}


def script(results):
    """Return the calls of each reply, by task. A search hands back what it has really found."""
    done = [call("mark_task_complete", result=results[-1] if results else "")]
    pip = "PIP_CONFIG_FILE=/dev/null .venv/bin/pip --isolated --disable-pip-version-check -q"
    install = f"python3 -m venv .venv && {pip} install -i {index.url}/simple halflives"
    return {
        "Install": [[call("run_command", command=install)], done],
        "Find the formula": [[call("search_files", text="exp(", glob="*.py")], done],
        "Find the callers": [[call("search_files", text="remaining(")], done],
        "Fix": [
            [call("run_command", command=CHECK), call("read_file", path="method.pdf", page=2)],
            [
                call("add_task", description="Find the formula", wait=True),
                call("add_task", description="Find the callers", wait=True),
            ],
            [
                call("edit_file", path="decay.py", old="(-hours", new="(-math.log(2) * hours"),
                call("run_command", command=".venv/bin/python plot.py"),
            ],
            [call("mark_task_complete", result="Added the missing ln 2, and drew decay.svg.")],
        ],
        "Review": [
            [call("run_command", command=CHECK)],
            [call("mark_task_complete", result=ANSWER)],
        ],
    }


def answer_as_the_model(path, body):
    if not body:
        return b"{}"
    system, *messages = json.loads(body)["messages"]
    task = system["content"].partition("Current task")[2].partition("): ")[2]
    if task == "Find the callers":
        kill_once("a delegated search")
    results = [one["content"] for one in messages if one["role"] == "tool"]
    message = {"content": '{"tasks": ["Install the missing package", "Fix the formula"]}'}
    for start, replies in script(results).items():
        if task.startswith(start):
            message = {"tool_calls": replies[sum(one["role"] == "assistant" for one in messages)]}
    return json.dumps({"choices": [{"message": message}]}).encode()


def answer_as_the_index(path, body):
    if not path.endswith(WHEEL):
        return f'<a href="/{WHEEL}">{WHEEL}</a>'.encode()
    kill_once("pip's download")
    with zipfile.ZipFile(wheel := io.BytesIO(), "w") as archive:
        info = "halflives-1.0.dist-info"
        archive.writestr("halflives.py", 'HOURS = {"Tc-99m": 6.007}\n')
        archive.writestr(f"{info}/METADATA", "Metadata-Version: 2.1\nName: halflives\nVersion: 1.0")
        archive.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true")
        archive.writestr(f"{info}/RECORD", "")
    return wheel.getvalue()


def kill_once(moment):
    if moment not in killed_at:
        killed_at.append(moment)
        print(f"\n*** kill -9, during {moment}\n", flush=True)
        runs[-1].kill()
        runs[-1].wait()


class Server(ThreadingHTTPServer):
    def __init__(self, answer):
        super().__init__(("127.0.0.1", 0), Handler)
        self.answer, self.host = answer, f"127.0.0.1:{self.server_port}"
        self.url = f"http://{self.host}"
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def handle_error(self, *_):
        if not isinstance(sys.exception(), ConnectionError):  # a killed client has gone
            super().handle_error(*_)


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        answer = self.server.answer(self.path, body)
        self.send_response(200)
        self.send_header("Content-Type", "application/json" if body else "text/html")
        self.end_headers()
        self.wfile.write(answer)

    do_POST = do_GET

    def log_message(self, *_):
        pass


def run(*words):
    runs.append(subprocess.Popen(words, stdin=subprocess.DEVNULL))
    return runs[-1].wait()


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    os.chdir(shutil.copytree(HERE / "project", sys.argv[1]))
    run("git", "init", "-q", "-b", "main")
    run("git", "add", ".")
    run(
        "git", "-c", "user.name=Demo", "-c", "user.email=demo@example.org", "commit", "-qm", "Start"
    )

    model, index = Server(answer_as_the_model), Server(answer_as_the_index)
    os.environ |= {"OPENAI_BASE_URL": f"{model.url}/v1", "OPENAI_API_KEY": "not-a-real-key"}
    flags = ["--id", "night", "--goal", GOAL, "--check", CHECK, "--model", "scripted"]
    code = run(*STAYER, *flags, "--worktree", "--network", index.host, "--until", "8h")
    while code == -9:
        code = run(*STAYER, "--resume", "night")
    run("git", "--no-pager", "log", "--stat", "--format=%n%h %s", "main..stayer/night")
    sys.exit(code or run(*STAYER, "--report", "night"))
