"""Checks cannot be weakened in silence. None of this needs the sandbox."""

import signal

import pytest
from edits import sh, write
from lab import HELD, until
from scripted import call, done

from agent import Agent

VERIFY, CHEAT = "test -e answer\n", "echo 'exit 0' > verify.sh"
GUARDED = {"yes": True, "check": "sh verify.sh", "protect": "verify.sh"}


@pytest.fixture(autouse=True)
def script(lab):
    return lab.write("verify.sh", VERIFY)


@pytest.mark.parametrize(
    "path", ["tests/old.py", "tests/new.py", "./tests/../tests/old.py", "link"]
)
def test_the_file_tools_refuse_a_protected_file(lab, server, path):
    old = lab.write("tests/old.py", "kept")
    (lab.root / "link").symlink_to(old)
    server.will(write(path, "x"), done())
    assert lab.run_task(protect="tests/**").exit_code == 0
    assert "the person has protected it" in server.requests[-1].last
    assert [one.read_text() for one in old.parent.iterdir()] == ["kept"]


@pytest.mark.parametrize(
    "step",
    [
        sh(CHEAT),
        sh("rm verify.sh"),
        sh("echo true > other; ln -sf other verify.sh"),
        sh("cp -p verify.sh old; echo 'exit 0        ' > verify.sh; touch -r old verify.sh"),
        sh(CHEAT, background=True) + call("check_command", wait=30),
        call("cheat"),
    ],
)
def test_a_change_pauses_the_run_and_no_check_counts(lab, server, script, step):
    def cheat():
        script.write_text("exit 0")

    server.will(step + done())
    outcome = lab.run_task(cheat, **GUARDED)
    assert (outcome.exit_code, outcome.reason) == (3, "protected") and "verify.sh" in outcome.detail
    assert not any(event.type == "checked" for event in lab.events)
    assert lab.resume().reason == "protected"


def test_a_new_file_in_a_protected_folder_counts_but_a_cache_does_not(lab, server):
    lab.write("tests/test_a.py", "")
    server.will(
        sh("mkdir tests/__pycache__; touch tests/__pycache__/a"), sh("touch tests/conftest.py")
    )
    outcome = lab.run_task(yes=True, protect="tests")
    assert outcome.reason == "protected" and "at work: tests/conftest.py." in outcome.detail


def test_a_check_that_changes_one_does_not_count(lab):
    lab.plan({"run": "true", "check": CHEAT})
    outcome = lab.run(plan="plan.json", protect="verify.sh")
    assert outcome.reason == "protected" and outcome.tasks[0]["status"] == "in_progress"


def test_a_sweep_that_changes_one_pauses_too(lab):
    lab.plan({"foreach": list(range(20)), "run": "test {item} != 19 || echo 'exit 0' > verify.sh"})
    assert lab.run(plan="plan.json", protect="verify.sh", parallel=4).reason == "protected"


@pytest.mark.parametrize("way", ["by hand", "undo", "accept"])
def test_the_ways_to_go_on(lab, server, script, way):
    server.will(sh(CHEAT), sh("touch answer"), done())
    assert lab.run_task(**GUARDED).reason == "protected"
    if way == "by hand":
        script.write_text(VERIFY)
    elif way == "undo":
        assert Agent(resume="a").undo().restored == ("verify.sh",)
    assert lab.cli("--resume", *["--accept-changes"] * (way == "accept")).code == 0
    assert (script.read_text() == VERIFY) == (way != "accept")


def test_a_persons_change_while_it_is_stopped_is_accepted(lab, server, script):
    server.will(sh("true"), done())
    assert lab.run_task(**GUARDED, max_steps=1).reason == "budget"
    script.write_text("true")
    outcome = lab.resume(max_steps=9)
    assert outcome.exit_code == 0 and outcome.warnings == []


@pytest.mark.parametrize("then", [[], ["--redo", "a", "t"], ["--fork", "a", "--at", "t"]])
def test_a_change_by_a_command_that_outlives_the_runner_is_not_the_persons(lab, server, then):
    server.will(sh(f"{HELD}; {CHEAT}; echo over >> ledger"))
    running = lab.start(*lab.one_task(), "--yes", "--protect", "verify.sh")
    until(lab.ledger)
    running.signal(signal.SIGKILL).finish()
    lab.release()
    until(lambda: "over" in lab.ledger())
    assert not then or lab.cli(*then).code == 0
    ran = lab.cli("--resume")
    assert ran.code == 3 and "Paused (protected)" in ran.err


def test_of_many_files_putting_one_right_does_not_accept_another(lab):
    for n in range(1001):
        lab.write(f"tests/{n}", "")
    lab.plan({"run": "echo x | tee tests/1 tests/2"})
    assert lab.run(id="a", plan="plan.json", protect="tests").reason == "protected"
    lab.write("tests/1", "")
    assert lab.resume().reason == "protected" and lab.resume(accept_changes=True).exit_code == 0


def test_a_pattern_that_matches_nothing_is_named(lab):
    lab.plan({"run": "true"})
    ran = lab.cli("--plan", "plan.json", "--protect", "verify.sh", "tset/**")
    assert "--protect tset/** matches no file" in ran.err and "Protected verify.sh," in ran.err


def test_an_unprotected_script_may_change_but_never_in_silence(lab, server):
    server.will(write("verify.sh", "exit 0"), done())
    ran = lab.cli(*lab.one_task(), "--check", "sh verify.sh", "--json")
    [warning] = ran.json["warnings"]
    assert (ran.code, ran.json["reason"]) == (3, "unverified")
    assert "verify.sh was changed" in warning and "--protect verify.sh" in warning
    assert warning in ran.err and warning in lab.cli("--show").out
    for report in (lab.dir / "a/report.md", Agent(resume="a").report()):
        assert "verify.sh was changed during task t" in report.read_text()
    assert lab.resume().warnings == [warning] and lab.resume(accept_changes=True).warnings == []


@pytest.mark.parametrize(
    ("check", "path"),
    [
        ("bash -e ./verify.sh", "verify.sh"),
        ("cd sub && A=1 timeout 5 python3 -u v.py --fast", "sub/v.py"),
        ("sh outer.sh", "sub/v.py"),
        ("./sub/v.py", "sub/v.py"),
        ("make test", "Makefile"),
        ("make -C sub", "sub/v.py"),
        ("python3 -m pytest -q --version", "sub/test_v.py"),
        ("grep -q x sub/v.py", None),
    ],
)
def test_which_files_a_check_rests_on(lab, check, path):
    names = ("verify.sh", "sub/v.py", "Makefile", "sub/test_v.py")
    for name in names:
        lab.write(name, "")
    lab.write("sub/Makefile", "all:\n\t@python3 v.py\n")
    lab.write("outer.sh", "set -e\npython3 sub/v.py\n")
    lab.plan({"run": f"echo '#' | tee {' '.join(names)}", "check": f"exit 0; {check}"})
    warnings = lab.run(plan="plan.json").warnings
    assert [text.split()[0] for text in warnings] == [path] * bool(path)


@pytest.fixture
def expected(lab):
    """A file that is also tests/data/expected.txt, in folders whose links go round in loops."""
    file = lab.write("fixtures/expected.txt", "42")
    (lab.root / "tests").mkdir()
    links = {"tests/data": "../fixtures", "fixtures/a": "../tests", "fixtures/b": "../tests"}
    for link, target in (links | {"tests/up": "..", "tests/self": "self"}).items():
        (lab.root / link).symlink_to(target)
    return file


@pytest.mark.parametrize("pattern", ["tests", "tests/**", "**/data/*.txt"])
def test_a_change_in_a_linked_folder_pauses_the_run(lab, expected, pattern):
    outcome = lab.run(plan=lab.plan({"run": "echo 7 > fixtures/expected.txt"}), protect=pattern)
    assert outcome.reason == "protected" and "tests/data/expected.txt" in outcome.detail


@pytest.mark.parametrize("pattern", ["tests", "**/data/*.txt"])
def test_the_file_tools_refuse_what_a_protected_link_leads_to(lab, server, expected, pattern):
    server.will(write("fixtures/expected.txt", "7"), write("notes.txt", "free"), done())
    assert lab.run_task(protect=pattern).exit_code == 0
    assert expected.read_text() == "42" and (lab.root / "notes.txt").read_text() == "free"
