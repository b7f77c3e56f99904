"""The default sandbox keeps a model's commands from destroying what cannot be restored."""

import pytest
from edits import prepare, sh
from scripted import done

from agent import Agent

BIG = "x" * 2000
GROW = "head -c 3000 /dev/zero >>"
LOST = "The agent changed, moved or deleted what the file history cannot restore: {}."
needs_bubblewrap = pytest.mark.slow


@pytest.fixture
def default(lab, monkeypatch):
    monkeypatch.delenv("STAYER_SANDBOX")


def run(lab, **options):
    return lab.run(id="a", plan="plan.json", history_file_mb=0.001, **options)


@needs_bubblewrap
def test_only_an_approved_command_changes_such_a_file(lab, server, default):
    lab.write(".env", "LAB_TOKEN=made-up-0123456789\n")
    files = {"raw.h5": BIG, "data/raw.h5": BIG, "config": "made-up-0123456789"}
    for name, text in (*files.items(), ("small.h5", "1")):
        lab.write(name, text)
    lab.plan({"description": "Work"})
    destroy = "rm -f *.h5; mv data old; : > data/raw.h5; sed -i d config; touch data/new"
    server.will(sh(destroy), sh("rm raw.h5", outside=True), done())
    assert len(run(lab).requests) == 1 and "need approval to change such files" in lab.said()
    assert {name: (lab.root / name).read_text() for name in files} == files
    assert (lab.root / "data/new").exists() and not (lab.root / "small.h5").exists()
    assert "could not be restored afterwards" in server.requests[1].last
    Agent(resume="a").approve()
    assert list(lab.resume().warnings) == [LOST.format("raw.h5")]


@needs_bubblewrap
@pytest.mark.parametrize("options", [{}, {"history_mb": 0.004}], ids=["whole", "trimmed"])
def test_the_agents_own_output_stays_writable_in_a_later_run(lab, server, default, options):
    drafts = [f"head -c 900 /dev/urandom > draft; : {n}" for n in range(6 if options else 0)]
    prepare(lab, server, f"{GROW} out", *drafts, f"{GROW} out")
    run(lab, max_steps=2 + 2 * len(drafts), **options)
    assert ("oldest changes were dropped" in lab.said()) == bool(options)
    assert not lab.resume(max_steps=99).warnings and (lab.root / "out").stat().st_size == 6000


@needs_bubblewrap
@pytest.mark.parametrize(
    "options",
    [{"sandbox": True}, {"history": False}, {"writable": "data"}, {"writable": "data/raw"}],
    ids=str,
)
def test_an_option_loosens_it(lab, server, default, options):
    file = lab.write("data/raw", BIG)
    prepare(lab, server, "echo new > data/raw")
    warnings = list(run(lab, **options).warnings)
    assert file.read_text() == "new\n"
    assert warnings == ([] if "history" in options else [LOST.format("data/raw")])


@needs_bubblewrap
def test_of_many_files_whole_folders_and_the_largest_are_guarded(lab, server, default):
    for n in range(100):
        lab.write(f"project/data/{n}", BIG)
    for n in range(50):
        lab.write(f"{n:02}.h5", BIG + "x" * n)
    code = lab.write("project/code", "")
    prepare(lab, server, "rm -rf *.h5 project")
    unguarded, lost = run(lab).warnings
    assert len(list(lab.root.glob("project/data/*"))) == 100 and not code.exists()
    assert len(list(lab.root.glob("*.h5"))) == 48 and "to guard: 00.h5, 01.h5." in unguarded
    assert lost == LOST.format("00.h5, 01.h5")


def test_a_loss_is_named_if_it_is_a_models_work(lab, server):
    for name in ("by-plan", "by-model", "mode", "caf\udce9"):
        lab.write(name, BIG)
    lab.plan({"run": "rm by-plan"}, {"description": "Work"})
    server.will(sh(f"rm by-model caf*; chmod 600 mode; {GROW} own"), sh("rm own"), done())
    [warning] = run(lab, yes=True).warnings
    assert warning.startswith(LOST.format("by-model, caf")[:-1]) and warning.count(",") == 2
