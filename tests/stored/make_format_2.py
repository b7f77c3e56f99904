"""How format-2 was made. A folder that exists is never made again.

    mkdir ../1296e6c && git archive 1296e6c | tar -x -C ../1296e6c
    python tests/stored/make_format_2.py ../1296e6c

making.py says what a folder holds.
"""

import json
import sys

from make_format_1 import approval, killed_in_tool, memory, mid_sweep, mirrored
from making import FIRST, HELD, HERE, LAST, THINK, make, make_those_missing

# isort: split
# `making` has put these on the path.
from lab import TOOLS, until
from scripted import Say, call, plan


def complete(result):
    return "mark_task_complete", {"result": result}


def file_history(old):
    """Two tasks change files, by file tools and by a command. One file has two blocks."""
    old.write("notes.txt", "one\n")
    old.write("data/big.txt", "0123456789\n" * 24_000)
    old.script["write"] = [
        ("edit_file", {"path": "notes.txt", "old": "one", "new": "two"}),
        ("write_file", {"path": "out/new.txt", "content": "new\n"}),
        complete("written"),
    ]
    tidy = "rm -r data; echo three >> notes.txt; echo tidy >> ledger; seq 3000"
    old.script["tidy"] = [("run_command", {"command": tidy}), complete("tidied")]
    old.cli(*old.flags(*({"id": name, "description": name} for name in old.script)), "--yes")
    old.more_views["diff"] = "--diff", "a"


def in_review(old):
    """A repair has corrected one failed command and skipped another. The review waits."""
    right = "echo right | tee -a ledger"
    old.script["task-1"] = [
        ("add_task", {"description": "Fit", "run": "echo wrong >> ledger; false"}),
        ("add_task", {"description": "Plot", "run": "echo plot >> ledger"}),
        complete("started"),
    ]
    old.script["repair-1"] = [
        ("edit_task", {"task": "task-2", "run": right, "reason": "The flag was wrong."}),
        ("skip_task", {"task": "task-3", "reason": "No plot is needed."}),
        complete("repaired"),
    ]
    look = "run_command", {"command": "echo reviewed | tee -a ledger"}
    old.script["review-1"] = [look, complete("It fits.")]
    old.server.will(plan("Start"))
    flags = "--id", "a", "--user", "ada", "--goal", "The goal", "--keep", "1", "--review", "1"
    while "reviewed" not in json.loads(old.cli(*flags, "--json", code=3))["detail"]:
        old.cli("--approve", "a")


def queued(old):
    """a is backed off, since its tools file was broken for a while. b is queued."""
    old.cli("--queue", *old.thinking("mark", text="middle"))
    old.write("tools.py", "")
    old.cli("--worker", "--no-wait", code=75)
    old.write("tools.py", TOOLS)
    old.write("b.json", json.dumps({"goal": "Another", "tasks": [{"run": "echo b >> ledger"}]}))
    old.cli("--queue", "--id", "b", "--user", "ada", "--plan", "b.json", "--keep", "1")


def open_turn(old):
    """A chat's turn has made one call, and waits for the approval of the next."""
    old.cli(*old.flags(FIRST, LAST))
    old.server.will(call("mark", text="before"), call("gated", text="middle"))
    old.cli("--chat", "--user", "ada", "--tools", "tools.py", text="Mark both.", code=3)


def background(old):
    """The model has read the start of a command's output. The command ends after the run."""

    def once_it_has_printed(seen):
        until(lambda: old.has("began-middle"))
        until(lambda: any(path.read_text() for path in old.dir.glob("a/jobs/*/output.txt")))
        return call("check_command")

    command = f"echo early; {HELD.format('middle')}; echo late"
    flags = old.thinking("run_command", command=command, background=True)
    more = [("check_command", {}), ("notify_user", {"message": "It has begun."})]
    old.script["think"][3:3] = [*more, ("check_command", {"wait": 86400})]
    old.server.will(*[old.server.rule] * 3, once_it_has_printed)
    old.cli(*flags, "--yes", "--no-wait", code=75)
    old.write("go-middle", "")
    until(lambda: list(old.dir.glob("a/jobs/*/exit.json")))


def agent(old):
    """This and `campaign` are what tests/cli/test_change.py opens in each format."""
    facts = json.dumps({"facts": [{"key": "queue", "value": "prod"}]})
    old.server.will(Say("Noted."), Say(facts))
    old.cli("--chat", "--user", "ada", text="My queue is prod.")
    old.script["think"] = [
        ("remember_finding", {"key": "yield", "value": {"Pt": 0.91}}),
        ("run_command", {"command": "echo approved"}),
    ]
    old.write("brief.md", "Be brief")
    flags = old.flags({"id": "answer", "run": "echo 42"}, THINK | {"description": "Use my queue"})
    old.cli(*flags, "--instructions", "brief.md", code=3)
    old.cli("--tell", "a", "Use SI units")


def campaign(old):
    """Of two items whose input has changed, one is redone and the other is stale."""
    old.write("batch.json", json.dumps([{"name": "Pt"}, {"name": "Pd"}]))
    old.write("factor", "1\n")
    scale = {"id": "scale", "foreach": "batch.json", "run": "echo {item.name} $(cat factor)"}
    publish = {"id": "publish", "run": "echo published | tee -a ledger", "approval": True}
    old.cli(*old.flags(scale | {"inputs": ["factor"]}, publish), "--mirror", "mirror", code=3)
    old.write("factor", "2\n")
    old.cli("--redo", "a", "scale:Pt")
    old.cli("--resume", "a", code=3)


CASES = (
    *(approval, killed_in_tool, mid_sweep, mirrored, memory),
    *(file_history, in_review, queued, open_turn, background),
)
FOLDERS = {case.__name__: HERE / "format-2/cases" / case.__name__ for case in CASES}
FOLDERS |= {"agent": HERE / "format-2", "campaign": HERE / "format-2/campaign"}

if __name__ == "__main__":
    checkout, *inside = sys.argv[1:]
    if inside:
        name, *private = inside
        make(globals()[name], FOLDERS[name], checkout, private)
    else:
        make_those_missing(FOLDERS, checkout)
