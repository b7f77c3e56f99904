"""A failure anywhere in a pipeline fails the command, and a full disk does not hang it."""

import subprocess
import sys

import pytest
from edits import sh
from lab import MAIN
from scripted import done

FAILS = "sh -c 'echo FAILED; exit 3'"
PYTHON = f"{sys.executable} -S -c"
ENDLESS = f"{PYTHON} 'while True: print(1)'"
CODES = {
    f"{FAILS} | tee log": 3,
    f"echo a | {FAILS} | cat | cat": 3,
    f"{FAILS} |& cat": 3,
    f"{FAILS} | cat &> log": 3,
    f"{FAILS} | head -1": 3,
    f"{FAILS} | grep -q FAILED": 3,
    f"{FAILS} | grep -q FAILED && true": 3,
    f"{FAILS} | grep -q FAILED || exit 4": 4,
    f"cd . || exit 1; {FAILS} | grep FAILED": 3,
    f"{FAILS} | cat && exit 0": 3,
    f"{FAILS} | cat || true": 0,
    f"{FAILS} | cat; true": 0,
    f"set -e; {FAILS} | cat; true": 3,
    f"if {FAILS} | cat; then exit 0; else exit 4; fi": 4,
    f"{FAILS} | # why\n  cat # and why": 3,
    f'x="$({FAILS} | cat)"': 3,
    f"x=`{FAILS} | cat`": 3,
    f"f() {{ {FAILS} | cat; }}; f": 3,
    f"f() {{ {FAILS} | cat; }}; export -f f; bash -c f": 3,
    'f() { echo | cat; }; env -i bash -c "$(declare -f f); f"': 0,
    f"for n in 1; do {FAILS}; done | while read x; do :; done": 3,
    f"case a in a|b) {FAILS} | cat;; esac": 3,
    f"(time {FAILS} | cat) | cat": 3,
    "sh <<'E' | cat\necho 'a | b'; exit 3\nE": 3,
    f"{FAILS} | cat; exit $((PIPESTATUS[0] + 1))": 4,
    f"{FAILS} | grep FAILED || exit $?": 3,
    f"{FAILS} | grep FAILED || exit": 3,
    f"{FAILS} | grep FAILED || {{ echo no; exit 4; }}": 4,
    f"{FAILS} | grep FAILED; exit $?": 3,
    f"set -e\n{FAILS} | grep FAILED\nif true; then :; fi": 3,
    f"if true; then {FAILS} | grep FAILED; fi": 3,
    f"f() {{ {FAILS} | grep FAILED; }}; f": 3,
    f'echo "wait while it trains" && {FAILS} | grep FAILED': 3,
    f"{FAILS} | grep FAILED && {PYTHON} 'print(1 if 1 else 0)'": 3,
    "set -e; { sh -c 'exit 3'; exit 4; } | cat": 3,
    # bash 5.2 is apt to misread these once they are rewritten.
    "x=$(cat <<E | tr 3 4\n3\nE\n); exit $x": 4,
    "x=$(cat <<E | tee f\n4\nE\n); [ -e _pipeline ] || exit $x": 4,
    "x=$(cat <<E\nE\necho 4 | cat); exit $x": 4,
    "x=$(sh <<E | sort\nexit 3\nE\n)": 3,
    # A writer that its reader has cut off has not failed.
    "yes | head -1": 0,
    "set -e; x=$(yes | cat | head -1); yes | head -1 && exit 4": 4,
    "if yes | head -1; then exit 4; fi": 4,
    "while :; do echo y; done | head -1": 0,
    "yes | sh -c 'exit 3'": 3,
    "yes | xargs -n 1 echo | head -1": 0,
    f"{ENDLESS} | head -1 && exit 4": 4,
    f"{ENDLESS} 2>&1 | head -1": 0,
    f"set -e; {ENDLESS} 2> /dev/null | grep 1 | /usr/bin/head -1": 0,
    "set -e; yes | head -1": 0,
    "cat /dev/zero | head -c 1": 0,
    "echo a > log; tail -f log | grep -q a": 0,
    "while yes | head -1; do :; done | head -1": 0,
    f"{PYTHON} 'print(*range(50000), sep=chr(10)); 1 / 0' 2>&1 | head -1": 1,
    f"{PYTHON} 'print(*range(50000), sep=chr(10)); 1 / 0' | sort | head -1": 1,
    f"{PYTHON} '1 / 0' 2>&1 | tail": 1,
    "sh -c 'exit 240' | head -1": 240,
    f"{ENDLESS} | head -1; {FAILS} | head -1": 3,
    f"{PYTHON} 'print(1); 1 / 0' | head -1": 1,
    f"{PYTHON} 'raise BrokenPipeError(32, \"a socket\")' | tee log": 1,
    # None of these may begin to pass.
    f"! {FAILS} | grep -q FAILED": 1,
    f"! ({FAILS} | grep -q FAILED)": 1,
    f"! {{ {FAILS} | awk /FAILED/; }}": 1,
    f"if {FAILS} | grep FAILED; then exit 4; fi": 4,
    f"if {FAILS} | LC_ALL=C grep -q FAILED; then exit 4; fi": 4,
    f"if {FAILS} | /usr/bin/grep -q FAILED; then exit 4; fi": 4,
    f"if false; then :; elif {FAILS} | awk /FAILED/; then exit 4; fi": 4,
    f"if x=$({FAILS} | grep FAILED); then exit 4; fi": 4,
    f"while {{ :; }} && {FAILS} | grep FAILED; do exit 4; done": 4,
    f'{FAILS} | grep -q FAILED && bad=1; [ -z "$bad" ]': 1,
    f"({FAILS} | grep -q FAILED) && exit 4 || exit 0": 4,
    f"f()\n{{ {FAILS} | grep -q FAILED; }}; g() {{ f; }}; if g; then exit 4; fi": 4,
    f"{FAILS} | grep -q FAILED && exit 4; true": 4,
    f"{FAILS} | grep -q FAILED || exit 0; exit 4": 4,
    f"{FAILS} | grep -q FAILED; [ $? != 0 ]": 1,
    f"f() {{ {FAILS} | grep -q FAILED; }}; ! f": 1,
    "! echo passed | grep -q FAILED": 0,
    # These are no pipelines, or none that the shell waits for.
    "[[ b =~ (a|b) ]] && ((1 | 2)) && [ 'a|b' = \"a|b\" ] && echo >| log": 0,
    "shopt -s extglob\n[ @(x|y) = '@(x|y)' ]": 0,
    'true | sleep 60 & until [ "$(ps -o comm= $!)" = sleep ]; do :; done; kill $!': 0,
}


def codes(lab, tasks, **options):
    plan = lab.plan(*({"allow_failure": True, "timeout": 30, **task} for task in tasks))
    ended = lab.run(plan=plan, **options).tasks
    return [int(one["result"].split()[2]) if one["status"] == "failed" else 0 for one in ended]


@pytest.mark.parametrize("sandbox", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_the_exit_code_of_a_pipeline(lab, sandbox):
    found = codes(lab, [{"run": run} for run in CODES], sandbox=sandbox)
    assert dict(zip(CODES, found, strict=True)) == CODES


@pytest.mark.slow
def test_a_slow_writer_is_cut_off_only_if_it_writes_again(lab):
    start = "import time\nprint(1); time.sleep(1.5)"
    ends = ("1 / 0", "while True: print(1); time.sleep(0.1)")
    assert codes(lab, [{"run": f"{PYTHON} '{start}\n{end}' | head -1"} for end in ends]) == [1, 0]


def test_a_failure_that_is_expected_adds_nothing_to_the_result(lab):
    plan = lab.plan({"run": "echo a | grep b | wc -l || true"})
    assert lab.run(plan=plan).tasks[0]["result"].strip() == "0"


def test_a_named_shell_keeps_its_own_rule(lab):
    tasks = [{"run": f"{FAILS} | cat", "shell": shell} for shell in ("bash", "sh")]
    assert codes(lab, tasks) == [0, 0]


def test_it_holds_for_a_models_command_and_a_check(lab, server):
    server.will(sh(f"{FAILS} | cat"), done(), sh("touch fixed"), done())
    assert lab.run_task(yes=True, check="cat fixed | cat").exit_code == 0
    named = "[Pipeline stage 1 (sh) exited with code 3.]"
    assert server.requests[1].last == f"exit code 3\nFAILED\n{named}\n"
    assert "The check `cat fixed | cat` failed" in server.requests[2].last


@pytest.mark.slow
def test_it_holds_in_a_cluster_job(lab, slurm):
    tasks = [{"run": run, "after": []} for run in (f"{FAILS} | cat", f"{ENDLESS} | head -1")]
    assert codes(lab, tasks, executor="slurm", parallel=2) == [3, 0]


@pytest.mark.slow
def test_a_full_disk_pauses_the_run_and_the_result_is_kept(lab):
    (lab.root / "small").mkdir()
    lab.plan({"run": "echo ran >> ledger; cat /dev/zero > small/junk; seq 9999; true"})
    run = f"{' '.join(MAIN)} --id a --plan plan.json --dir small/agents"
    script = f"{run} 2> said; echo $? > code; rm small/junk; {run}"
    small_disk = f"bwrap --dev-bind / / --size 4000000 --tmpfs {lab.root}/small".split()
    ran = subprocess.run([*small_disk, "sh", "-c", script], capture_output=True, timeout=90)
    assert (lab.root / "code").read_text() == "75\n"
    assert "No space left on device" in (lab.root / "said").read_text()
    assert ran.returncode == 0 and b"9999" in ran.stdout and lab.ledger() == ["ran"]
