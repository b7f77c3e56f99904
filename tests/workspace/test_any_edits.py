"""Whatever the tasks do to the files, an undo gives back the earlier tree."""

import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from internals import BLOCK
from lab import tree
from scripted import call, done

from agent import Agent

NAMES = ["a", "b", "-r", "two words", "line\nbreak", "é%41", os.fsdecode(b"\xff"), ".h", "n" * 255]
paths = st.lists(st.sampled_from(NAMES[:2]) | st.sampled_from(NAMES), min_size=1, max_size=3)
paths = paths.map("/".join)
contents = st.binary(max_size=8) | st.sampled_from([b"x" * BLOCK, b"xy" * BLOCK + b"z"])
edits = st.lists(
    st.tuples(st.sampled_from(["write", "append", "disguise"]), paths, contents)
    | st.tuples(st.sampled_from(["rename", "link", "hard link"]), paths, paths)
    | st.tuples(st.sampled_from(["delete", "folder"]), paths, st.none())
    | st.tuples(st.just("mode"), paths, st.sampled_from([0o700, 0o755, 0o500, 0o2775])),
    max_size=8,
)


def perform(root, edits):
    for kind, name, value in edits:
        existing = sorted(tree(root))
        if existing and kind in ("append", "disguise", "rename", "hard link", "delete", "mode"):
            name = existing[sum(os.fsencode(name)) % len(existing)]
        with suppress(OSError, RuntimeError):
            edit(root, root / name, kind, value)


def edit(root, path, kind, value):
    path.parent.mkdir(parents=True, exist_ok=True)
    match kind:
        case "write":
            path.write_bytes(value)
        case "append":
            path.write_bytes(path.read_bytes() + value)
        case "disguise":  # with the size and time that it had
            status = path.stat()
            path.write_bytes(bytes(byte ^ 1 for byte in path.read_bytes()))
            os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
        case "rename":
            path.rename(root / value)
        case "link":
            path.symlink_to(value)
        case "hard link":
            os.link(path, root / value, follow_symlinks=False)
        case "delete":
            shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink()
        case "folder":
            path.mkdir()
        case "mode":
            path.chmod(value)


@pytest.mark.parametrize("examples", [12, pytest.param(400, marks=pytest.mark.slow)])
def test_undo_at_any_task(lab, server, examples):
    @settings(
        max_examples=examples,
        deadline=None,
        derandomize=True,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    @given(edits, st.lists(edits, min_size=1, max_size=4), st.data())
    def check(first, tasks, data):
        folder = Path(tempfile.mkdtemp(dir=lab.scratch))
        (root := folder / "work").mkdir()
        where, trees = {"dir": folder / "agents", "workspace": root}, []

        def act():
            trees.append(tree(root))
            perform(root, tasks[len(trees) - 1])

        perform(root, first)
        server.rule = call("act") + done()
        plan = lab.plan(*({"id": f"t{n}", "description": "Act"} for n in range(len(tasks))))
        assert Agent(id="a", plan=plan, tools=[act], **where).run().exit_code == 0
        agent, theirs = Agent(resume="a", **where), None
        points = sorted(data.draw(st.sets(st.sampled_from(range(len(tasks))), min_size=1)))
        files = [one["path"] for one in agent.diff(text=False) if is_plain(root / one["path"])]
        if files and data.draw(st.booleans()):
            (root / (theirs := data.draw(st.sampled_from(files)))).write_bytes(b"a person's")
            points = [0]
        for n in reversed(points):
            left = agent.undo(f"t{n}").left
            assert without(tree(root), left) == without(trees[n], left)
            assert (
                theirs in left and (root / theirs).read_bytes() == b"a person's"
                if theirs
                else not left
            )
            assert all(f"{theirs}/".startswith(f"{p}/") or p.startswith(f"{theirs}/") for p in left)
        shutil.rmtree(folder, ignore_errors=True)

    check()


def is_plain(path):
    with suppress(OSError, RuntimeError):
        return path.resolve() == path and path.is_file() and path.stat().st_nlink == 1
    return False


def without(found, paths):
    return {path: entry for path, entry in found.items() if path not in paths}
