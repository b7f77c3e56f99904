"""Commands run under bash or the plan's shell, with `.env`, and never wait for a person."""

import asyncio
import shutil
import sys
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, HTTPServer

import psutil
import pytest
from internals import Disk, Job, JobRunner, Redactor, is_allowed, with_item
from lab import until
from scripted import call, done

TOKEN = "made-up-0123456789"
WHICH = "echo ${BASH_VERSION:+ba}sh"
WAITS = "while [ ! -e go ]; do sleep 0.02; done"
EVALUATED = "a[$(touch pwned)]"


def results(lab, *tasks, **options):
    tasks = ({"run": one} if isinstance(one, str) else one for one in tasks)
    plan = lab.plan(*({"allow_failure": True, **one} for one in tasks))
    return [task["result"] for task in lab.run(id="a", plan=plan, **options).tasks]


def test_bash_is_the_shell_without_e_or_a_bashrc(lab, monkeypatch):
    monkeypatch.setenv("SSH_CLIENT", "127.0.0.1 1 22")
    monkeypatch.delenv("SHLVL", raising=False)
    lab.write("../home/.bashrc", "echo welcome"), lab.write("env.sh", "X=1")
    commands = "sh -c 'exit 3' &> log", "source env.sh; echo ${X}{a,b}", r"false; echo 'a\tb'"
    assert results(lab, *commands) == ["exit code 3", "1a 1b", r"a\tb"]


def test_without_bash_it_is_sh(lab, monkeypatch):
    (folder := lab.scratch / "few").mkdir()
    (folder / "env").symlink_to(shutil.which("env"))
    monkeypatch.setenv("PATH", str(folder))
    assert lab.cli("--id", "a", "--plan", lab.plan({"run": "echo $0"})).code == 0
    assert lab.state()["tasks"][0]["result"] == "/bin/sh"


def test_the_plan_or_a_task_names_the_shell(lab, server):
    plan = f"""
        shell: dash
        tasks:
          - {{run: '{WHICH}', check: '[ -z "$BASH_VERSION" ]'}}
          - {{run: 'echo {{item}}; {WHICH}', foreach: [a]}}
          - {{run: 'false | true', shell: bash -o pipefail, allow_failure: true}}
          - {{run: 'print(6 * 7)', shell: {sys.executable}}}
          - For the model
          - {{description: Again, shell: {sys.executable}, check: 'import os'}}
    """
    server.will(*[call("run_command", command=WHICH), done()] * 2)
    outcome = lab.run(plan=lab.write("plan.yaml", plan), yes=True, check="[[ a ]]")
    found = [task["result"] for task in outcome.tasks]
    assert outcome.exit_code == 0 and found[0] == "sh"
    assert found[2:5] == ["a\nsh", "exit code 1", "42"]
    assert [one.last.split()[-1] for one in server.requests[1::2]] == ["sh", "bash"]


def test_a_changed_shell_makes_a_task_stale(lab):
    assert results(lab, {"id": "t", "run": WHICH}) == ["bash"]
    lab.plan({"id": "t", "run": WHICH, "shell": "dash"})
    assert lab.resume().tasks[0]["stale"] == "its shell has changed"


@pytest.mark.parametrize(
    ("task", "cause"),
    [
        ("shell: no-such-shell", "there is no program 'no-such-shell'"),
        ("shell: [bash, -e]", "`shell` should be a program and its options"),
        ('shell: "bash \'"', "a program and its options"),
        ("shell: ", "a program and its options"),
        (f"shell: {sys.executable}, foreach: [a]", "cannot be quoted for the shell"),
        (f"shell: zsh, foreach: ['{EVALUATED}']", "where the shell may evaluate it"),
    ],
)
def test_a_shell_that_cannot_run_the_task_is_refused(lab, task, cause):
    lab.program("zsh", "touch ran")
    ran = lab.cli("--plan", lab.write("plan.yaml", f"- {{run: 'touch ran {{item}}', {task} }}"))
    assert ran.code == 2 and "line 1" in ran.err and cause in ran.err
    assert not (lab.root / "ran").exists()


@pytest.mark.parametrize(
    "template",
    [
        "n={item}; echo $((n + 1))",
        "for n in {item}; do [[ $n -gt 1 ]]; done",
        "f() { echo $(($1)); }; f {item}",
        "echo {item} | { read n; let m=n; }",
        "n={item}; echo ${!n}",
        "n={item}; v=abc; echo ${v:n}",
        "echo 1 | read {item}",
        "a=(1); unset {item}",
        "declare {item}=1",
        "declare -a v='('{item}')'",
        "printf -v{item} x",
    ],
)
def test_an_item_that_only_bash_would_run_is_refused(lab, template):
    with pytest.raises(ValueError, match="evaluate"):
        with_item(template, EVALUATED)
    assert with_item(template, "a").startswith("ITEM_1=a; ")


@pytest.mark.parametrize("program", ["printf -v", "test -v", "read", "A=b command let"])
def test_allow_does_not_cover_a_builtin_that_runs_its_argument(lab, program):
    patterns = [f"{program.split()[0]} *"]
    assert not is_allowed(f"{program} '{EVALUATED}'", patterns)
    assert is_allowed(f"{program} a", patterns) and is_allowed("printf '$5'", ["printf *"])


@pytest.fixture
def prompt(lab, monkeypatch):
    """A program that the user has chosen for every prompt. It leaves a mark if it is run."""
    program = str(lab.program("prompt", f"touch {lab.root}/prompted"))
    for name in "EDITOR VISUAL GIT_EDITOR PAGER GIT_PAGER GIT_ASKPASS SSH_ASKPASS".split():
        monkeypatch.setenv(name, program)
    settings = (f"{key} = {program}" for key in ("editor", "pager", "askPass"))
    rest = f"[sequence]\neditor = {program}\n[user]\nname = A\nemail = a@example.org"
    lab.write("../home/.gitconfig", "\n".join(("[core]", *settings, rest)))
    yield
    assert not (lab.root / "prompted").exists()


def test_no_editor_or_pager_is_opened_unless_the_command_names_it(lab, prompt):
    commit = "commit -q --allow-empty"
    found = results(
        lab,
        f"git init -q 'a b'; cd 'a b'; git {commit} -m one; git {commit}",
        "cd 'a b'; git rebase -i --root",
        "echo text | $PAGER; ${VISUAL:-$EDITOR} file",
        f"cd 'a b'; git -c core.editor=true {commit} --amend && EDITOR=true git {commit} --amend",
        "cd 'a b'; GIT_EDITOR=\"sed -i 's/^pick/edit/'\" git rebase -i --root",
    )
    assert found[0].startswith("exit code 1") and "-m or -F" in found[0]
    assert found[1].startswith("exit code 1") and found[2:4] == ["exit code 1\ntext", ""]
    assert "Stopped at" in found[4]


def test_no_password_is_asked_for(lab, prompt):
    class Locked(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(401)
            self.send_header("WWW-Authenticate", "Basic")
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Locked) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        clone = f"git clone http://127.0.0.1:{server.server_port}/a"
        plan = lab.plan({"run": clone}, {"run": "read password < /dev/tty", "after": []})
        terminal = lab.terminal("--id", "a", "--plan", str(plan))
        terminal.read()
        server.shutdown()
    cloned, read = (task["result"] for task in lab.state()["tasks"])
    assert "terminal prompts disabled" in cloned and read.startswith("exit code 1")


@pytest.mark.slow
def test_what_python_printed_before_its_timeout_is_kept(lab):
    script = "import time; print('step 1'); time.sleep(600)"
    [result] = results(lab, {"run": f'{sys.executable} -S -c "{script}"', "timeout": 2})
    assert result == "timed out after 2 s\nstep 1"


@pytest.mark.parametrize("redirection", ["", "> log 2>&1"])
def test_a_child_left_behind_lives_on_and_is_named(lab, server, redirection):
    child = f"timeout 60 sh -c '{WAITS}; echo later; touch finished' {redirection} &"
    server.will(call("run_command", command=f"{child} echo first"), done())
    assert lab.run_task(yes=True).exit_code == 0
    result = server.requests[-1].last
    assert result.startswith("exit code 0\nfirst\n[It left timeout (pid ")
    assert "running in the background" in lab.said()
    lab.release()
    until((lab.root / "finished").exists)
    log = lab.root / "log" if redirection else next(lab.dir.glob("a/jobs/*/output.txt"))
    until(lambda: log.read_text().endswith("later\n"))


def test_what_ends_with_the_command_is_not_left_behind(lab):
    assert results(lab, "exec > >(cat); echo a", "echo b & wait") == ["a", "b"]


def test_a_plans_commands_get_the_env_files(lab, monkeypatch):
    monkeypatch.setenv("A", "environment")
    monkeypatch.setenv("STAYER_TRUST", "1")
    lab.write("../home/.config/stayer/.env", "A=config\nB=config\nC=config\nD=config")
    lab.write(".env", f"\ufeffA=here\r\nexport B='he re'\r\nC=x\r\nlab_token={TOKEN}\r\n")
    lab.write("work/.env", "C=${A}s\nnot a variable\nOPENAI_API_KEY=made-up-key")
    show = "printenv A B C D lab_token; echo ${#lab_token} $OPENAI_API_KEY"
    checked = {"run": "echo $E", "check": '[ "$E" ]'}
    assert results(lab, show, "echo '\nE=new' >> .env", checked, workspace="work") == [
        f"environment\nhe re\nenvironments\nconfig\n[redacted]\n{len(TOKEN)}",
        "",
        "new",
    ]
    assert not any(TOKEN.encode() in data for data in lab.stored().values())


def test_a_models_command_gets_only_what_it_names(lab, server):
    lab.write(".env", "NAMED=one\nOTHER=two")
    server.will(call("run_command", command="echo ${NAMED}; printenv OTHER"), done())
    lab.run_task(yes=True)
    assert server.requests[-1].last == "exit code 1\none\n"


def test_a_background_job_lasts_as_long_as_what_it_started(lab):
    command = "(sleep 0.7; touch ready; exec sleep 600) &> log & echo $! > pid"
    job = Job(name="1-0123456789abcdef", command=command, background=True)

    async def run():
        runner = JobRunner(lab.dir / "a", lab.root, None, Disk(), Redactor(), 1, print)
        await runner.start(job)
        await asyncio.to_thread(until, (lab.root / "ready").exists)
        await runner.cancel([job])
        exit = await runner.wait(job)
        await runner.close()
        return exit

    assert asyncio.run(run()).ended == "cancelled"
    with suppress(psutil.NoSuchProcess):
        assert psutil.Process(int((lab.root / "pid").read_text())).status() == psutil.STATUS_ZOMBIE


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("vim"), reason="vim is not installed")
def test_vim_does_not_wait_and_still_runs_its_commands(lab):
    lab.write("f", "a\n")
    idle, scripted = results(
        lab, "vim f >/dev/null", "vim -c s/a/b/ -c wq f >/dev/null 2>&1; cat f"
    )
    assert idle.startswith("exit code 1") and scripted == "b"


def test_a_value_in_single_quotes_in_dot_env_is_literal(lab):
    lab.write(".env", "A=1\nB=${A}/x\nC = 'x${A}y'\nD=\"${C}\"")
    assert results(lab, 'echo "$B $C $D"') == ["1/x x${A}y x${A}y"]


def test_the_model_is_told_of_output_that_is_not_utf8(lab, server):
    server.will(call("run_command", command=r"printf '5 \265m'"), done())
    lab.run_task(yes=True)
    assert "5 \ufffdm\n[\ufffd stands for bytes that are not UTF-8" in server.requests[-1].last
