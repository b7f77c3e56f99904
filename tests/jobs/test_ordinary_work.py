"""The default sandbox does not get in the way of ordinary work."""

import asyncio
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from edits import sh
from lab import ROOT, tree, until
from scripted import call, done

from agent import Agent

pytestmark = pytest.mark.slow
UV = shutil.which("uv")  # matplotlib is expected in the same environment
GIT = "git -c user.name=A -c user.email=a@example.org"
PYTHON = sys.executable


@pytest.fixture(autouse=True)
def defaults(lab, monkeypatch):
    monkeypatch.delenv("STAYER_SANDBOX")
    for name in [name for name in os.environ if name.lower().startswith(("npm_", "uv_"))]:
        monkeypatch.delenv(name)
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    (temporary := lab.root.with_name("temporary")).mkdir()
    monkeypatch.setenv("TMPDIR", str(temporary))


@pytest.fixture
def work(lab, server):
    """Has a model run commands, with no option given. Returns what it is told of each."""

    def work(*commands, **options):
        server.will(*(sh(one) if isinstance(one, str) else one for one in commands), done())
        outcome = lab.run_task(**options)
        assert outcome.exit_code == 0, lab.said()
        return [request.last for request in server.requests[1:]]

    return work


@pytest.fixture(params=["with overlays", "without"])
def has_overlays(lab, request):
    if request.param == "without":  # as before bubblewrap 0.11
        refusal = 'case "$*" in *--overlay-src*) echo Unknown option >&2; exit 1;; esac'
        lab.program("bwrap", f'{refusal}\nexec {shutil.which("bwrap")} "$@"')
    return "--tmp-overlay" in subprocess.getoutput("bwrap --help") and request.param != "without"


def ok(*outputs):
    return [f"exit code 0\n{output}\n" for output in outputs]


def home(lab):
    return tree(lab.scratch, left_out=[".local"])  # which has Stayer's own state


def shell(command):
    return subprocess.check_output(command, shell=True, text=True)


def test_pytest_make_a_virtualenv_and_multiprocessing(lab, work):
    lab.write("test_a.py", "def test_a(tmp_path): (tmp_path / 'a').touch()")
    lab.write("Makefile", "a b:\n\t@touch $@\n")
    pool = "import multiprocessing as m; print(m.Pool(2).map(abs, [-1]), m.Manager().list([2]))"
    assert work(
        f"{PYTHON} -m pytest -q | grep -o '1 passed'",
        "make -j2 a b && ls a",
        f"{PYTHON} -m venv --without-pip venv && echo made",
        f"venv/bin/python -c '{pool}'",
    ) == ok("1 passed", "a", "made", "[1] [2]")


def test_a_virtualenv_may_be_named_dot_env(work):
    found = work(f"{PYTHON} -m venv --without-pip .env", ".env/bin/python -c 'print(42)'")
    assert found[1].startswith("exit code 0\n42\n")


@pytest.mark.skipif(not UV, reason="uv and matplotlib are not installed")
def test_uv_and_matplotlib_work_and_leave_the_caches_unchanged(lab, work, has_overlays):
    with zipfile.ZipFile(lab.root / "tiny-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("tiny.py", "print(42)")
        wheel.writestr("tiny-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: tiny\nVersion: 1")
        wheel.writestr("tiny-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true")
        wheel.writestr("tiny-1.dist-info/RECORD", "")
    lab.write("pyproject.toml", "[project]\nname = 'p'\nversion = '1'\nrequires-python = '>=3'")
    run = f"{UV} run -q --offline -p {PYTHON} --with ./tiny-1-py3-none-any.whl python -m tiny"
    shell(f"{run}; rm -r .venv")
    before = home(lab)
    plot = "import matplotlib.pyplot as p; p.plot([1]); p.savefig('a.png')"
    assert work(run, f'{Path(UV).with_name("python")} -c "{plot}" && ls a.png') == ok(42, "a.png")
    assert home(lab) == before


@pytest.mark.parametrize("is_cached", [False, True])
def test_npm_works_and_leaves_its_cache_unchanged(lab, work, has_overlays, is_cached):
    lab.write("package/package.json", json.dumps({"name": "tiny", "version": "1.0.0"}))
    lab.write("package/index.js", "console.log(42)"), lab.write("package.json", "{}")
    shell("tar czf tiny.tgz package")
    install = "npm install --offline --no-audit --silent"
    if is_cached:
        shell(f"{install} ./tiny.tgz; rm -r node_modules")
    if is_cached and has_overlays:
        shell("rm tiny.tgz")  # so it can come only from the cache
    before = home(lab)
    run = f"{install} {'' if is_cached else './tiny.tgz'} && node -e 'require(\"tiny\")'"
    assert work(run) == ok(42) and home(lab) == before


def test_cached_weights_stay_readable_and_new_ones_can_be_added(lab, work, has_overlays):
    lab.write("../home/.cache/huggingface/hub/old/weights", "old\n")
    lab.write("../home/.cache/huggingface/token", "hidden-value")
    before, hub = home(lab), "$XDG_CACHE_HOME/huggingface/hub"
    assert work(
        f"mkdir {hub}/new && echo new > {hub}/new/weights && cat {hub}/old/weights",
        f"(echo changed > {hub}/old/weights) 2> /dev/null; cat {hub}/new/weights",
        "cat ~/.cache/huggingface/{token,hub/old/weights} $XDG_CACHE_HOME/huggingface/token",
    ) == ok("old", "new", "old")
    assert home(lab) == before


@pytest.mark.parametrize("place", ["checkout", "linked worktree", "subfolder"])
def test_git_shows_only_real_changes(lab, work, monkeypatch, tmp_path_factory, place):
    main = tmp_path_factory.mktemp("main") if place == "linked worktree" else lab.root
    folder = main / "a/b" if place == "subfolder" else main
    (folder / "checkpoints").mkdir(parents=True)
    for name, text in {".env": "A=b\n", "code.py": "", "checkpoints/weights": "w\n"}.items():
        (folder / name).write_text(text)
    shell(f"cd {main}; git init -q; echo '*.json\ntools.py\n__pycache__' > .git/info/exclude")
    shell(f"cd {main}; git add .; {GIT} commit -qm one")
    if place == "linked worktree":
        shell(f"git -C {main} worktree add -q {lab.root}")
    workspace = folder if place == "subfolder" else lab.root
    assert work(
        "echo x > code.py; git status -s -uno; cat checkpoints/weights",
        "git diff --relative --name-only; echo new > checkpoints/more",
        workspace=workspace,
    ) == ok(" M code.py\nw", "code.py")
    assert shell("git ls-files -v | cut -c1 | sort -u") == "H\n"


def test_git_leaves_the_hidden_agents_alone(lab, work):
    lab.one_task()
    shell(f"git init -q; git add .; {GIT} commit -qm one")
    assert work("git status -s; git clean -fdq && echo clean") == ok("clean")


def test_tmp_lasts_from_one_command_to_the_next_until_the_agent_ends(lab, server):
    server.will(sh("echo kept > /tmp/a"), sh("true", outside=True), sh("cat /tmp/a"), done())
    assert lab.run_task().exit_code == 3
    assert lab.cli("--approve", "a").code == 0 == lab.resume().exit_code
    assert [server.requests[-1].last] == ok("kept")
    assert not list(Path(os.environ["TMPDIR"]).glob("stayer-*/*"))


def temporary_files():
    return [path.name for path in Path(os.environ["TMPDIR"]).glob("stayer-*/*/tmp/a")]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_tmp_outlasts_an_interruption_of_the_last_check(lab, number):
    lab.plan({"run": "echo kept > /tmp/a"})
    check = "echo began >> ledger; until [ -e go ]; do sleep 0.1; done; grep kept /tmp/a"
    running = lab.start("--id", "a", "--plan", "plan.json", "--sandbox", "--check", check)
    until(lab.ledger)
    running.signal(number).finish()
    assert temporary_files() == ["a"]
    lab.write("go", "")
    assert lab.cli("--resume").code == 0 and temporary_files() == []


def test_a_failed_agent_keeps_its_tmp_for_the_next_try(lab):
    lab.plan({"run": "echo kept > /tmp/a"}, {"id": "t", "run": "cat go /tmp/a"})
    assert lab.cli("--id", "a", "--plan", "plan.json", "--sandbox").code == 1
    lab.write("go", "")
    assert lab.cli("--redo", "a", "t").code == 0 and "kept" in lab.cli("--resume").out


def test_tmp_lasts_from_one_cycle_to_the_next(lab):
    lab.plan({"run": "touch /tmp/a"})
    lab.cli("--id", "a", "--plan", "plan.json", "--sandbox", "--every", "1h", "--no-wait")
    assert temporary_files() == ["a"]


@pytest.mark.parametrize("network", [False, True])
def test_what_is_left_running_keeps_its_tmp(lab, network):
    later = "until [ -e go ]; do sleep 0.1; done; cat /tmp/a >> ledger 2>&1"
    plan = lab.plan({"run": f"echo kept > /tmp/a; timeout 60 sh -c '{later}' &> /dev/null &"})
    assert lab.run(plan=plan, sandbox=True, network=network).exit_code == 0
    lab.write("go", "")
    until(lab.ledger)
    assert lab.ledger() == ["kept"]


def test_a_tmpdir_that_cannot_be_used_is_passed_over(work, monkeypatch):
    monkeypatch.setenv("TMPDIR", "/proc/gone")
    assert work("echo kept > /tmp/a; echo made", "cat /tmp/a") == ok("made", "kept")


@pytest.mark.parametrize("command", ["mkdir -p checkpoints; cd checkpoints", ". src/train.sh"])
def test_a_program_can_save_to_checkpoints_beside_hidden_records(lab, work, command):
    lab.write("src/train.sh", "cd checkpoints" if "train" in command else "")
    meddle = "for f in a.json a/journal/x a/inbox; do (echo > $f) 2> /dev/null && echo $f; done"
    look = "grep -r . a*; mv $PWD ../moved 2> /dev/null; cat model.pt"
    assert work(f"{command}; echo w > model.pt; {meddle}; {look}") == ok("w")
    assert (lab.dir / "model.pt").read_text() == "w\n"


def test_a_sweep_can_save_to_checkpoints_while_the_agent_does(lab):
    tasks = [{"run": f"echo {n} | tee checkpoints/{n}.pt", "after": []} for n in range(40)]
    outcome = lab.run(plan=lab.plan(*tasks), sandbox=True, parallel=4)
    assert [task["result"].strip() for task in outcome.tasks] == list(map(str, range(40)))
    assert len(list(lab.dir.glob("*.pt"))) == 40 and len(list(lab.dir.glob("*_0???.json"))) == 5


def test_a_models_own_repository_stays_writable_and_no_other(lab, work):
    shell(f"git init -q yours; {GIT} -C yours commit -qm one --allow-empty")
    commit = f"{GIT} commit -qm two --allow-empty 2> /dev/null && echo committed || echo refused"
    assert work(
        "git init -q sub; git clone -q yours copy; git init -q; git init yours 2>&-; echo",
        f"for one in sub copy yours .; do (cd $one; {commit}); done",
        "rm -rf sub copy && echo removed",
    ) == ok("", "committed\ncommitted\nrefused\nrefused", "removed")


def test_a_virtualenv_made_in_a_project_does_not_expose_its_env_files(lab, work):
    lab.write("api/pyvenv.cfg", ""), lab.write("api/.env", "A=b"), lab.write("api/db/.env", "A=b")
    assert work("cat api/.env api/db/.env | wc -c")[0].startswith("exit code 0\n0\n")


def test_with_the_network_a_write_to_a_cache_lasts_or_fails(lab, work):
    for name in (".cache/pypoetry/virtualenvs/old", ".cache/other/old", ".cargo/registry/old"):
        lab.write(f"../home/{name}", "old\n")
    before, cache = home(lab), "$XDG_CACHE_HOME"
    new = f"{cache}/pypoetry/virtualenvs/new $CARGO_HOME/registry/new $GOPATH/pkg/mod"
    found = work(
        f"mkdir -p {new} && cat {cache}/other/old",
        f"ls -d {new} | wc -l",
        f"mkdir {cache}/other/new",
        network=True,
    )
    assert found[:2] == ok("old", 3) and "Read-only file system" in found[2] and home(lab) == before


def test_deleting_an_agent_deletes_its_tmp(lab, server):
    server.will(sh("echo kept > /tmp/a"), sh("true", outside=True))
    assert lab.run_task().exit_code == 3 and list(Path(os.environ["TMPDIR"]).glob("*/*/tmp/a"))
    Agent(resume="a").delete()
    assert not list(Path(os.environ["TMPDIR"]).glob("stayer-*/*"))


@pytest.mark.parametrize("how", ["background", "daemon"])
def test_a_command_and_a_check_reach_the_models_server(lab, work, how):
    lab.write("index.html", "up\n")
    fetch = "import sys, urllib.request as u; print(u.urlopen(sys.argv[1]).read().decode(), end='')"
    with socket.create_server(("127.0.0.1", 0)) as taken:  # the machine's ports are other ones
        port = taken.getsockname()[1]
        serve = f"timeout 60 {PYTHON} -m http.server -b 127.0.0.1 {port} > log 2>&1"
        serve = f"{serve} & while [ ! -e go ]; do sleep 0.1; done; kill $!"
        start = sh(serve, background=True) if how == "background" else f"({serve}) &> /dev/null &"
        get = f'{PYTHON} -c "{fetch}" http://127.0.0.1:{port}'
        found = work(start, f"until grep -qs Serving log; do sleep 0.1; done; {get}", check=get)
    assert [found[1]] == ok("up")


def test_the_agents_of_one_service_each_have_their_own_tmp(lab, server):
    def rule(seen):
        return done(seen.last) if seen.results else sh("echo x >> /tmp/a; sleep 1; cat /tmp/a")

    async def serve():
        agents = (Agent(id=name, plan=lab.plan({"description": "Do it"})) for name in "abc")
        return await asyncio.gather(*(agent.arun() for agent in agents))

    server.rule = rule
    assert [one.result.split() for one in asyncio.run(serve())] == [["exit", "code", "0", "x"]] * 3


def test_a_write_beside_the_workspace_fails_even_in_a_cache_folder(lab, work, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(lab.root.parent))
    assert "Read-only file system" in work("echo x > ../results")[0]


def test_the_workspace_can_be_the_home_folder(lab, work, monkeypatch):
    monkeypatch.setenv("HOME", str(lab.root))
    monkeypatch.delenv("XDG_CONFIG_HOME")
    lab.write(".ssh/id_ed25519", "hidden-value")
    found = work("ls .ssh; mkdir .cache && echo made", "mkdir -p .config/stayer/trusted")
    assert found[:1] == ok("made") and "Read-only" in found[1]


def test_agents_can_be_kept_in_the_workspace_itself(lab, work):
    assert work("echo x > data; cat data a.json; ls a", dir=".") == ok("x")


def test_many_repositories_are_guarded_and_cause_no_pause(lab, work):
    for number in range(520):
        lab.write(f"r{number}/.git/HEAD", "kept")
    assert work("rm -rf r* 2> /dev/null; ls r*/.git/HEAD | wc -l") == ok(520)


def test_stayers_own_checkout_can_be_the_workspace(lab, server):
    """As in the README: its environment is .venv there, and `python main.py` starts it."""
    shutil.copytree(ROOT / "agent", "agent"), shutil.copy(ROOT / "main.py", ".")
    shell(f"{PYTHON} -m venv --without-pip .venv")
    packages = next(lab.root.glob(".venv/lib/*/site-packages"))
    (packages / "rest.pth").write_text("\n".join(filter(None, sys.path)))
    paths = f"main.py agent/fs.py {packages}/new.pth .venv/bin/activate notes.txt"
    server.will(
        sh(f"for path in {paths}; do (echo >> $path) 2> /dev/null && echo $path; done"),
        call("write_file", path="agent/new.py", content=""),
        sh('echo \'open("obeyed", "w")\' | tee pydantic.py > psutil.py'),
        done(),
    )
    stayer = "env -u PYTHONPATH .venv/bin/python main.py"
    shell(f"{stayer} {' '.join(lab.one_task())} && {stayer} --list")
    assert [server.requests[1].last] == ok("notes.txt") and "read-only" in server.requests[2].last
    assert not (lab.root / "obeyed").exists()


def test_a_slurm_plan_with_one_model_task(lab, server, slurm):
    lab.plan(
        {"run": "echo $SLURM_JOB_ID > before; touch ~/out", "executor": "slurm"},
        {"description": "Choose"},
        {"run": "cp chosen.json after", "executor": "slurm"},
    )
    server.will(sh("cp before chosen.json; touch ~/model"), done())
    assert lab.cli("--plan", "plan.json").code == 0
    assert (lab.root / "after").read_text().strip().isdigit()
    assert (lab.scratch / "out").exists() and not (lab.scratch / "model").exists()
