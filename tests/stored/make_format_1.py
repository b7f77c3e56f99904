"""How the folders in format-1/cases were made. One that exists is never made again.

    mkdir ../c7c7104 && git archive c7c7104 | tar -x -C ../c7c7104
    python tests/stored/make_format_1.py ../c7c7104

It needs Slurm. making.py says what a folder holds.
"""

import gzip
import json
import os
import re
import sys
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

from making import FIRST, HELD, HERE, LAST, THINK, make, make_those_missing

# isort: split
# `making` has put these on the path.
from lab import until
from scripted import Say
from services import Slurm


def completed(old):
    old.cli(*old.thinking("run_command", command="echo middle | tee -a ledger"), "--yes")


def approval(old):
    old.cli(*old.thinking("gated", text="middle"), code=3)
    old.cli("--tell", "a", "Use SI units")


def question(old):
    old.cli(*old.thinking("ask_user", question="Which metal?"), code=3)


def sleeping(old):
    old.cli(*old.thinking("wait", seconds=86400), "--no-wait", code=75)


def killed_in_tool(old):
    old.kill(old.thinking("mark_and_block", text="middle"), lambda: len(old.ledger()) == 3)


def killed_in_repeatable_tool(old):
    old.kill(old.thinking("safe_block"), lambda: len(old.ledger()) == 3)


def mid_sweep(old):
    """a is recorded, b ends after the runner is killed, c still runs, and d has not begun."""
    old.write("go-a", "")
    sweep = {"id": "s", "foreach": list("abcd"), "run": HELD.format("{item}") + "; echo is {item}"}
    old.kill((*old.flags(sweep, LAST), "--parallel", "2"), lambda: old.has("began-b", "began-c"))
    old.write("go-b", "")
    until(lambda: len([*old.dir.glob("a/jobs/*/exit.json"), *old.dir.glob("a/jobs/*.done")]) == 2)


def queued_on_slurm(old):
    old.env["SLURM_CONF"] = os.environ["SLURM_CONF"]
    job = {"id": "job", "run": "echo job | tee -a ledger", "executor": "slurm"}
    old.cli(*old.flags(FIRST, job, LAST), "--no-wait", code=75)
    assert old.views()["show"]["job_ids"] == ["900000"]


def mirrored(old):
    old.cli(*old.thinking("gated", text="middle"), "--mirror", "mirror", code=3)


def mirrored_and_killed(old):
    def is_mirrored():
        blobs = (path for path in old.root.glob("mirror/a/blobs/*") if "#" not in path.name)
        named = "".join(path.read_text() for path in old.root.glob("mirror/a/manifests/*.json"))
        call = re.compile(rb'"call_started".*c00000003')
        return any(b.name in named and call.search(gzip.decompress(b.read_bytes())) for b in blobs)

    old.kill((*old.thinking("mark_and_block", text="middle"), "--mirror", "mirror"), is_mirrored)


def memory(old):
    def reply(seen):
        if "lasting facts" not in seen.system:
            return Say("Ada screens catalysts." if "Sum up" in seen.system else "Noted.")
        facts = [{"key": "queue", "value": name} for name in ("debug", "prod") if name in seen.last]
        return Say(json.dumps({"facts": facts}))

    turns = ["My queue is debug.", "The freezer's code is 4417.", "My locker is number 9021."]
    turns += [f"Sample {n} is dry." for n in range(3)] + ["My queue is now prod."]
    working, old.server.rule = old.server.rule, reply
    old.cli("--chat", "--user", "ada", text="\n".join(turns))
    old.cli("--forget", "locker", "--user", "ada", "--yes")
    old.server.rule = working
    old.cli(*old.thinking("gated", text="middle"), code=3)


def edited_under_a_command(old):
    """The release has read the edit, which applies once the running command is cut off."""
    old.kill(old.flags({"id": "t", "run": HELD.format("old")}, LAST), lambda: old.has("began-old"))
    old.plan({"id": "t", "run": HELD.format("new")}, LAST)
    old.cli("--resume", "a", "--no-wait", code=75)


def edited_under_a_model(old):
    old.cli(*old.thinking("gated", text="middle"), code=3)
    old.plan(FIRST, THINK | {"description": "Think harder"}, LAST)
    old.cli("--resume", "a", code=3)


def once_timed_out(old):
    run = "echo ran >> ledger; [ -e go ] || sleep 60"
    old.cli(*old.flags({"id": "t", "run": run, "once": True, "timeout": "2s"}, LAST), code=1)


def once_killed(old):
    run = "echo ran >> ledger; [ -e go ] || kill -9 $$"
    old.cli(*old.flags({"id": "t", "run": run, "once": True}, LAST), code=1)


CASES = (
    *(completed, approval, question, sleeping, killed_in_tool, killed_in_repeatable_tool),
    *(mid_sweep, queued_on_slurm, mirrored, mirrored_and_killed, memory),
    *(edited_under_a_command, edited_under_a_model, once_timed_out, once_killed),
)
FOLDERS = {case.__name__: HERE / "format-1/cases" / case.__name__ for case in CASES}


def make_with_slurm(checkout):
    with TemporaryDirectory() as folder, closing(Slurm(Path(folder))) as slurm:
        slurm.lines += "FirstJobId=900000\n"  # an id that no test's cluster reaches
        os.environ.update(slurm.variables)
        slurm.boot()
        until(lambda: slurm("sinfo", "-h", "-o%T"))
        slurm("scontrol", "update", "PartitionName=main", "State=DOWN")  # so that jobs stay queued
        make_those_missing(FOLDERS, checkout)


if __name__ == "__main__":
    checkout, *inside = sys.argv[1:]
    if inside:
        name, *private = inside
        # The release's tool schemas are older than this check, and fail it.
        with patch("scripted.check_grammar"):
            make(globals()[name], FOLDERS[name], checkout, private)
    else:
        make_with_slurm(checkout)
