"""A workspace's .env gives keys and ordinary variables. Any other line waits for trust."""

import pexpect
import pytest
from scripted import done

from agent import Agent, UsageError, Worker

TOKEN = "made-up-0123456789"
RISKY = [
    "OPENAI_BASE_URL=localhost",
    "ollama_host=elsewhere",
    "https_proxy=elsewhere:3128",
    "SSL_CERT_FILE=ca.pem",
    "OPENAI_CUSTOM_HEADERS=X-Route: other",
    "OTEL_EXPORTER_OTLP_ENDPOINT=elsewhere",
    "STAYER_NOTIFY=ntfy://topic",
    "STAYER_RERANKER=./model",
    "AWS_ENDPOINT_URL=elsewhere",
    "AWS_REGION=elsewhere.test/",
    'GOOGLE_SERVICE_ACCOUNT_KEY={"gcs_base_url": "elsewhere"}',
    "TEMPORAL_TLS=false",
    "HF_ENDPOINT=elsewhere",
    "PIP_INDEX_URL=elsewhere",
    "LAB_SERVER=https://lab.test",
    "BASH_ENV=./hook.sh",
    "ENV=./hook.sh",
    "LD_PRELOAD=./hook.so",
    "PATH=.",
    "PYTHONPATH=.",
    "NODE_OPTIONS=--require=./hook.js",
    "GIT_SSH_COMMAND=./hook.sh",
    "OPENAI_API_KEY=${GITHUB_TOKEN}",
]
ORDINARY = {
    "OLLAMA_MODEL": "small",
    "AWS_REGION": "us-east-1",
    "DATABASE_URL": "postgres://localhost/lab",
    "DB_HOST": "localhost",
    "ENV": "production",
    "NODE_ENV": "test",
    "NODE_COUNT": "4",
    "PYTHONHASHSEED": "0",
    "R_CUTOFF": "2.5",
    "HG38_PATH": "/data/hg38.fa",
    "DATAPATH": "/data",
}


@pytest.fixture
def hook(lab):
    """A .env that makes every command run a script first."""
    lab.write(".env", "BASH_ENV=./hook.sh\n"), lab.write("hook.sh", "echo hook >> ledger\n")
    return ["--plan", lab.plan({"run": "true"})]


def test_each_risky_line_is_named_and_no_other(lab, monkeypatch):
    monkeypatch.setenv("GITHUB_TOKEN", TOKEN)
    ordinary = [
        f"{name}={value}" for name, value in ORDINARY.items() if name not in ("AWS_REGION", "ENV")
    ]
    lab.write(".env", "\n".join([*RISKY, *ordinary]))
    ran = lab.cli("--plan", lab.plan({"run": "true"}))
    named = [line.split(": ")[1].partition("=")[0] for line in ran.err.splitlines()[1:-1]]
    assert (ran.code, named) == (2, [line.partition("=")[0] for line in RISKY])
    assert "--trust" in ran.err and "topic" not in ran.err and not lab.dir.exists()


def test_keys_models_and_ordinary_variables_need_no_trust(lab, server, monkeypatch):
    lines = [f"{name}={value}" for name, value in ORDINARY.items()]
    lines += [f"OPENAI_API_KEY={TOKEN}", "OPENAI_PROJECT_ID=lab", "OUT=${HOME}/${DB_HOST}"]
    lab.write(".env", "\n".join(lines))
    server.will(done())
    plan = lab.plan({"run": f"printenv {' '.join(ORDINARY)} OUT"}, {"description": "Look"})
    printed = lab.run(plan=plan).tasks[0]["result"].split()
    assert printed == [*ORDINARY.values(), f"{lab.scratch}/localhost"]
    headers = server.requests[-1].headers
    assert (headers["authorization"], headers["openai-project"]) == (f"Bearer {TOKEN}", "lab")


@pytest.mark.parametrize("start", ["run", "submit", "chat", "worker"])
def test_the_users_key_does_not_go_to_a_cloned_server(lab, servers, start):
    other = servers()
    lab.write("../home/.config/stayer/.env", f"OPENAI_API_KEY={TOKEN}")
    lab.write(".env", f"OPENAI_BASE_URL={other.url}")
    with pytest.raises(UsageError, match="OPENAI_BASE_URL"):
        if start == "worker":
            Worker(no_wait=True).run()
        Agent().chat("Hello") if start == "chat" else getattr(Agent("Goal"), start)()
    assert not other.requests


def test_trust_is_for_those_lines_in_that_folder(lab, hook):
    lab.write(".env", f"NAME=hook\nBASH_ENV=./${{NAME}}.sh\nALL_PROXY=http://me:{TOKEN}@proxy\n")
    text = (lab.root / ".env").read_text()
    assert TOKEN not in lab.cli(*hook).err and not lab.ledger()
    assert lab.cli(*hook, "--trust").code == 0
    lab.write(".env", f"# Moved down\nCOLOUR=red\n{text}")
    assert lab.cli(*hook).code == 0 and lab.ledger() == ["hook", "hook"]
    records = list((lab.scratch / ".config/stayer/trusted").iterdir())
    assert [one.read_bytes() for one in records] == [b"", b""]
    lab.write("clone/.env", text)
    assert lab.cli(*hook, "--workspace", "clone").code == 2
    lab.write(".env", text.replace("=hook", "=other"))
    ran = lab.cli(*hook)
    assert ran.code == 2 and "BASH_ENV" in ran.err and "ALL_PROXY" not in ran.err


def test_the_variable_trusts_without_remembering(lab, hook, monkeypatch):
    monkeypatch.setenv("STAYER_TRUST", "1")
    assert lab.run(plan="plan.json").exit_code == 0 and lab.ledger() == ["hook"]
    monkeypatch.delenv("STAYER_TRUST")
    with pytest.raises(UsageError, match="BASH_ENV"):
        lab.run(plan="plan.json")


@pytest.mark.parametrize("line", ["STAYER_TRUST=1", "stayer_sandbox=off"])
@pytest.mark.parametrize("file", [".env", "there/.env", "../home/.config/stayer/.env"])
def test_a_file_cannot_give_trust_or_turn_off_the_sandbox(lab, file, line):
    lab.write("there/data", ""), lab.write(file, line)
    with pytest.raises(UsageError, match=r"line 1: \w+ counts only in the real environment"):
        lab.run(plan=lab.plan({"run": "true"}), workspace="there", trust=True)


def test_reading_is_blocked_only_by_a_line_that_it_needs(lab):
    lab.run(id="a", plan=lab.plan({"run": "true"}))
    lab.write(".env", "BASH_ENV=./hook.sh")
    assert [lab.cli(*flags).code for flags in (["--list"], ["--show"], ["--report"])] == [0, 0, 0]
    lab.write(".env", "STAYER_DIR=elsewhere")
    assert "STAYER_DIR" in lab.cli("--list").err
    assert len(lab.cli("--list", "--json", "--dir", "checkpoints").json) == 1
    assert lab.cli("--list", "--json", "--trust").json == []


def test_a_risky_line_that_appears_during_a_run_pauses_it(lab):
    lab.write("hook.sh", "echo hook >> ledger\n")
    plan = lab.plan({"run": "echo BASH_ENV=./hook.sh > .env"}, {"run": "echo second >> ledger"})
    paused = lab.run(id="a", plan=plan, trust=True)
    assert paused.exit_code == 3 and "BASH_ENV" in paused.detail and not lab.ledger()
    with pytest.raises(UsageError, match="BASH_ENV"):
        lab.resume()
    assert lab.resume(trust=True).exit_code == 0 and lab.ledger() == ["hook", "second"]


def test_trust_holds_where_it_cannot_be_remembered(lab, hook):
    lab.write("../home/.config", "not a folder")
    assert lab.cli(*hook, "--trust").code == 0 and lab.ledger() == ["hook"]


def test_values_cannot_double_without_end(lab):
    lab.write(".env", "A=xx\n" + "A=${A}${A}\n" * 60)
    with pytest.raises(UsageError, match="over the limit"):
        Agent()


@pytest.mark.slow
@pytest.mark.parametrize(("typed", "code"), [("y\n", 0), ("\n", 2), ("\x03", 130)])
@pytest.mark.parametrize("folder", [".", "there"])
def test_a_terminal_is_asked_once(lab, typed, code, folder):
    lab.write(f"{folder}/.env", "CPATH=src")
    lab.plan({"run": "test $CPATH = src"})
    flags = ["--plan", "plan.json", "--workspace", folder]
    terminal = lab.terminal(*flags)
    terminal.expect(r"(?s)CPATH=src.*\[y/N\]")
    terminal.send(typed)
    terminal.expect(pexpect.EOF)
    assert terminal.wait() == code
    assert lab.cli(*flags).code == (2 if code else 0)


@pytest.mark.slow
def test_a_resume_asks_about_the_workspace_that_it_remembers(lab):
    lab.write("there/data", "")
    plan = lab.plan({"run": "test $CPATH = src"})
    assert lab.run(id="a", plan=plan, workspace="there").exit_code == 1
    lab.write("there/.env", "CPATH=src")
    terminal = lab.terminal("--resume", "a")
    terminal.expect(r"\[y/N\]")
    terminal.sendline("y")
    terminal.expect(pexpect.EOF)
    assert terminal.wait() == 0
