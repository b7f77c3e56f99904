"""--sandbox on the real bubblewrap, against the mistakes that a model makes."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import internals
import psutil
import pytest
from edits import sh
from internals import SUPERVISOR, bubblewrap
from lab import HELD, MAIN, tree, until
from scripted import call, done

from agent import Agent, UsageError

confined = pytest.mark.slow  # these need bubblewrap
FLAGS = ("--id", "a", "--plan", "plan.json", "--sandbox")


@pytest.fixture
def run(lab, server):
    """One command of a model's. Returns what the model is told."""

    def run(command, **options):
        server.will(sh(command), done())
        assert lab.run_task(sandbox=True, **options).status == "completed"
        return server.requests[-1].last

    return run


@pytest.fixture
def listener():
    with socket.create_server(("127.0.0.1", 0)) as listening:
        listening.setblocking(False)
        yield listening


def connecting(listener):
    return (
        f'{sys.executable} -c "import socket; socket.create_connection({listener.getsockname()})"'
    )


def processes_in(lab):
    return [p for p in psutil.process_iter(["cwd", "name"]) if is_a_command(p.info, lab)]


def is_a_command(info, lab):
    return info["cwd"] == str(lab.root) and info["name"] in ("bash", "sleep", "bwrap")


@confined
def test_a_command_needs_no_approval_and_has_the_workspace_and_its_own_tmp(lab, run):
    name = f"/tmp/{lab.root.parent.name}-{os.getpid()}"
    said = run(f"echo A > ledger; echo B > {name}; cat {name} $(mktemp)")
    assert lab.ledger() == ["A"] and "B" in said and "sandbox" not in said
    assert not Path(name).exists()


@confined
@pytest.mark.parametrize(
    "command",
    ["echo x > ~/data", "rm ~/data", "echo x > ../beside", "echo x > link/data", "mv ~/data ."],
)
def test_a_write_outside_fails_and_the_model_is_told_why(lab, run, command):
    (lab.scratch / "data").write_text("kept")
    (lab.root / "link").symlink_to(lab.scratch)
    said = run(command)
    assert "It ran in the sandbox" in said and "read-only" in said and "`outside`" in said
    assert (lab.scratch / "data").read_text() == "kept"
    assert not (lab.root.parent / "beside").exists()


@confined
@pytest.mark.parametrize(
    "change",
    ["echo x > {}", "rm -f {}", "mv {} moved", "sed -i s/./x/ {}", "ln {} hard; echo x > hard"],
)
def test_git_the_plan_tools_and_protected_files_are_read_only(lab, run, change):
    names = [".git/HEAD", "sub/.git/HEAD", "tests/deep/test_a.py", "a/b/gold.csv", "AGENTS.md"]
    for name in names:
        lab.write(name, "kept")
    lab.one_task()
    names += ["plan.json", "tools.py"]
    before = {name: (lab.root / name).read_bytes() for name in names}
    each = "; rm -f hard; ".join(map(change.format, names))
    run(f"{each}; mv a z; mv tests y; mv sub x", protect=["tests/**", "*.csv"])
    assert {name: (lab.root / name).read_bytes() for name in names} == before


@confined
def test_removing_everything_spares_the_state_and_can_be_undone(lab, run):
    lab.write("data/one.csv", "1,2\n"), lab.write(".git/HEAD", "main"), lab.write(".env", "A=b")
    lab.one_task()
    before = tree(lab.root)
    run("rm -rf ./* ./.[a-z]*; ! grep -r . checkpoints/a* || touch saw")
    assert not (lab.root / "data").exists() and not (lab.root / "saw").exists()
    assert Agent.health()[0].faults == ()
    assert lab.cli("--undo", "a", "--yes").code == 0 and tree(lab.root) == before


@confined
def test_secrets_are_hidden(lab, run, monkeypatch):
    for name in (".env", ".env.local", "sub/.env"):
        lab.write(name, "COLOUR=hidden-value\n")
    for name in (".ssh/id_ed25519", ".aws/credentials", ".netrc"):
        (lab.scratch / name).parent.mkdir(exist_ok=True)
        (lab.scratch / name).write_text("hidden-value")
    monkeypatch.setenv("LAB_API_TOKEN", "a-long-hidden-value")
    files = ".env .env.local sub/.env ~/.ssh/* ~/.aws/* ~/.netrc checkpoints/*.json"
    said = run(f"cat {files} /proc/*/environ > seen; echo $COLOUR >> seen; cat .env")
    seen = (lab.root / "seen").read_bytes()
    assert b"PATH=" in seen and b"hidden-value" not in seen and b"format_version" not in seen
    assert "The sandbox hides .env files" in said


@confined
def test_a_hidden_file_does_not_break_ordinary_commands(lab, run):
    lab.write("src/.env", "A=b")
    assert run("cp -r src /tmp/copy && tar cf /tmp/all src").startswith("exit code 0")


@confined
def test_there_is_no_network_unless_it_is_allowed(lab, run, server, listener):
    assert "The sandbox has no network" in run(connecting(listener))
    with pytest.raises(BlockingIOError):
        listener.accept()
    Agent(resume="a").redo("t")
    server.will(sh(connecting(listener)), done())
    assert "Sandbox   with the network" in lab.cli("--resume", "--network").err
    listener.accept()[0].close()


@confined
def test_a_socket_outside_the_workspace_cannot_be_reached(lab, run):
    with socket.socket(socket.AF_UNIX) as listening:
        listening.bind(path := str(lab.scratch / "s"))
        listening.listen()
        listening.setblocking(False)
        connect = f'import socket; socket.socket(socket.AF_UNIX).connect("{path}")'
        assert "Error" in run(f"{sys.executable} -c '{connect}'")
        with pytest.raises(BlockingIOError):
            listening.accept()


@confined
def test_it_cannot_signal_another_process(run):
    assert "No such process" in run(f"kill -0 {os.getpid()}")


@confined
def test_writable_widens_it_and_is_remembered(lab):
    (out := lab.scratch / "out").mkdir()
    lab.plan({"id": "t", "run": f"echo x >> {out}/f"})
    assert lab.cli(*FLAGS, "--writable", out).code == 0 == lab.cli("--redo", "a", "t").code
    assert f"no network; writes to the workspace, {out}" in lab.cli("--resume").err
    assert (out / "f").read_text() == "x\nx\n" and lab.cli("--redo", "a", "t").code == 0
    ran = lab.cli("--resume", "--writable", "off")
    assert ran.code == 1 and "widen it with --network or --writable" in ran.err
    assert lab.cli("--resume", "--no-sandbox").code == 0


@confined
def test_a_check_and_a_task_that_a_model_adds_are_confined(lab, server):
    added = call("add_task", description="Add", run="echo A > ledger; touch ~/added; true")
    server.will(added, done())
    assert lab.run_task(sandbox=True, check="touch ~/checked; true").status == "completed"
    assert lab.ledger() == ["A"] and not list(lab.scratch.glob("*ed"))


@confined
def test_leaving_it_needs_approval(lab, server):
    server.will(sh("touch ~/out", outside=True), done())
    ran = lab.cli(*lab.one_task(), "--sandbox")
    assert ran.code == 3 and "outside the sandbox?" in ran.err and "With --sandbox" not in ran.err
    assert not (lab.scratch / "out").exists() and lab.cli("--approve", "a").code == 0
    assert lab.cli("--resume").code == 0 and (lab.scratch / "out").exists()


@confined
@pytest.mark.parametrize("name", [".env", "AGENTS.md"])
def test_a_new_file_that_a_later_run_would_obey_is_renamed(lab, run, name):
    assert f"renamed it to {name}.untrusted" in run(f"echo A=b > {name}")
    assert not (lab.root / name).exists()


@confined
def test_a_command_outlives_the_runner_and_is_re_attached(lab):
    lab.plan({"run": f"{HELD}; echo finished"})
    running = lab.start(*FLAGS)
    until(lab.ledger)
    running.signal(signal.SIGKILL).finish()
    resumed = lab.start("--resume")
    until(lambda: "Re-attached" in resumed.err)
    lab.release()
    assert "finished" in resumed.finish().out and lab.ledger() == ["started"]


@confined
@pytest.mark.parametrize("how", ["timeout", "stop"])
def test_a_timeout_or_a_stop_ends_all_its_processes(lab, how):
    run = "trap 'echo term >> ledger; exit 1' TERM; setsid sleep 600 & echo started >> ledger; wait"
    lab.plan({"run": run} | ({"timeout": 2} if how == "timeout" else {}))
    running = lab.start(*FLAGS)
    until(lab.ledger)
    if how == "stop":
        assert processes_in(lab) and lab.cli("--stop", "a").code == 0
    assert running.finish().code == (1 if how == "timeout" else 130)
    until(lambda: not processes_in(lab), 10)
    assert lab.ledger() == ["started", "term"]


@confined
def test_the_devices_of_gpus_are_passed_in(lab, monkeypatch):
    """With an ordinary file for a device, since a test machine has no GPU."""
    monkeypatch.setattr(bubblewrap, "GPUS", (str(lab.write("nvidia0", "")),))
    policy = {"program": "bwrap", "network": False, "writable": [str(lab.root)]}
    policy |= {"read_only": [], "hidden": [], "trusted": [], "scratch": str(lab.scratch / "a/b")}
    words = bubblewrap.Confinement(policy, {}).arguments()
    assert f"--dev-bind {lab.root}/nvidia0" in " ".join(words[words.index("--dev") :])


@confined
def test_a_job_that_the_last_release_queued_still_runs(lab):
    """Its order has none of the newer fields."""
    policy = {"program": shutil.which("bwrap"), "network": False, "writable": [str(lab.root)]}
    policy |= {"read_only": [], "hidden": [str(lab.write("secret", "kept"))], "trusted": []}
    order = {"name": "1-a", "command": "cat secret; echo ran | cat", "timeout": None}
    order |= {"executor": "slurm", "workspace": str(lab.root), "sandbox": policy}
    order |= {"secret_names": [], "folder": str(folder := lab.scratch / "job")}
    subprocess.run([*SUPERVISOR, lab.write("order.json", json.dumps(order))], check=True)
    assert json.loads((folder / "exit.json").read_text())["code"] == 0
    assert (folder / "output.txt").read_text() == "ran\n"


@confined
def test_a_full_tmp_fails_the_command_with_the_cause(lab):
    lab.plan({"run": "cat /dev/zero > /tmp/junk", "allow_failure": True}, {"run": "rm /tmp/junk"})
    (small := lab.scratch / "small").mkdir()
    small_disk = f"bwrap --dev-bind / / --size 1000000 --tmpfs {small} --setenv TMPDIR {small}"
    assert subprocess.run([*small_disk.split(), *MAIN, *FLAGS], timeout=90).returncode == 0
    assert "No space left on device" in lab.state()["tasks"][0]["result"]


@confined
def test_a_slurm_job_is_confined_on_its_node(lab, slurm):
    lab.write(".env", "COLOUR=hidden-value\n")
    lab.plan({"run": "echo $SLURM_JOB_ID > ledger; cat .env >> ledger; touch ~/out"})
    ran = lab.cli(*FLAGS, "--executor", "slurm")
    assert ran.code == 1 and "It ran in the sandbox" in ran.err
    assert [line.isdigit() for line in lab.ledger()] == [True]
    assert not (lab.scratch / "out").exists()


@confined
@pytest.mark.parametrize("executor", ["local", "slurm"])
def test_where_it_works_only_at_the_start_the_command_fails_with_the_cause(lab, request, executor):
    if executor == "slurm":
        request.getfixturevalue("slurm")
    refusal = "[ -z $STAYER_JOB ] || { echo 'bwrap: no namespaces here' >&2; exit 1; }"
    lab.program("bwrap", f'{refusal}\nexec {shutil.which("bwrap")} "$@"')
    lab.plan({"run": "echo ran > ledger"})
    ran = lab.cli(*FLAGS, "--executor", executor)
    assert ran.code == 1 and "no namespaces here" in ran.err and "did not run" in ran.err
    assert not lab.ledger()


@pytest.mark.parametrize("cause", ["Install it", "user namespaces", "only on Linux"])
def test_where_it_cannot_be_enforced_nothing_runs(lab, monkeypatch, cause):
    lab.plan({"run": "echo ran > ledger"})
    if cause == "user namespaces":
        lab.program("bwrap", "echo 'bwrap: setting up uid map: Permission denied' >&2; exit 1")
    monkeypatch.setenv("PATH", str(lab.scratch / "bin"))
    if cause == "only on Linux" or sys.platform != "linux":
        monkeypatch.setattr(internals.sandbox, "sys", type("MacOS", (), {"platform": "darwin"}))
        with pytest.raises(UsageError, match="only on Linux"):
            Agent(plan="plan.json", sandbox=True).run()
    else:
        ran = lab.cli(*FLAGS)
        assert ran.code == 2 and cause in ran.err
    assert not lab.ledger() and not lab.dir.exists()


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--network"], "Add --sandbox"),
        (["--sandbox", "--writable", "nowhere"], "no such folder"),
        (["--protect", "../elsewhere"], "outside the workspace"),
        (["--protect", ""], "give the files"),
        (["--mirror-files"], "needs a --mirror"),
        (["--history-mb", "0"], "greater than 0"),
    ],
)
def test_an_option_that_cannot_work_is_refused(lab, flags, cause):
    ran = lab.cli("--goal", "G", *flags)
    assert ran.code == 2 and cause in ran.err and not lab.dir.exists()


def test_a_prompt_for_approval_mentions_it_once(lab, server):
    server.will(sh("echo A"), sh("echo B"), done())
    with lab.terminal(*lab.one_task()) as terminal:
        screens = []
        for _ in range(2):
            terminal.expect_exact("[y]es")
            screens.append(terminal.before)
            terminal.sendline("y")
        terminal.expect("Completed")
    assert [screen.count("--sandbox") for screen in screens] == [1, 0]
