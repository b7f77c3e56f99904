"""What the file tools neither show nor change, with no option given."""

import shutil
import sys

import pytest
from scripted import call

from agent import Memory

HIDDEN = "not-for-the-model"


@pytest.fixture
def home(lab, monkeypatch):
    """The workspace is the home folder."""
    monkeypatch.setenv("HOME", str(lab.root))
    monkeypatch.delenv("XDG_CONFIG_HOME", raising=False)


def write(path):
    return call("write_file", path=path, content="changed")


def test_credentials_are_refused_by_every_tool_and_every_route(lab, home, results):
    names = [".ssh/id_work", ".aws/credentials", ".netrc", ".config/stayer/notes", "app/.envrc"]
    names += [".SSH/other", "dotfiles/kube/config"]
    files = [lab.write(name, HIDDEN) for name in names]
    (lab.root / ".kube").symlink_to("dotfiles/kube")
    (lab.root / "keys").symlink_to(".ssh")
    (lab.root / "key").symlink_to(".ssh/id_work")
    routes = [*names, "keys/id_work", "key", "~/.aws/../.ssh/id_work", ".kube/config"]
    calls = [call("read_file", path=name) for name in routes]
    calls += map(write, [*routes, ".ssh/authorized_keys", ".config/stayer/.env", ".ENV"])
    calls += [call("view_image", path="key"), call("list_files", path=".ssh")]
    calls += [call("search_files", text="not-for", path="keys")]
    calls += [call("edit_file", path=".netrc", old="not", new="now")]
    *refused, found, listed = results(
        *calls,
        call("search_files", text="not-for", glob="{.*/**,**/.*,**}"),
        call("list_files", glob=".*/**"),
    )
    assert all("is private" in one for one in refused), refused
    assert HIDDEN not in found and "id_work" not in listed
    assert {file.read_text() for file in files} == {HIDDEN}


def test_writable_opens_one_folder_of_credentials(lab, home, results):
    lab.write(".kube/config", "cluster: lab")
    lab.write(".ssh/id_work", HIDDEN)
    reads = (call("read_file", path=name) for name in (".kube/config", ".ssh/id_work"))
    opened, closed = results(*reads, writable=lab.root / ".kube")
    assert "cluster: lab" in opened and "is private" in closed


def test_the_environment_that_stayer_runs_from_is_read_only(lab, results, monkeypatch):
    lab.write(".venv/lib/site-packages/known.py", "readable")
    monkeypatch.setattr(sys, "prefix", str(lab.root / ".venv"))
    (lab.root / "packages").symlink_to(".venv/lib/site-packages")
    planted = [".venv/lib/site-packages/x.pth", "packages/x.pth", ".VENV/bin/python"]
    planted += [".git/hooks/pre-commit", ".git/config", "vendor/lib/.Git/config"]
    *refused, read = results(*map(write, planted), call("read_file", path="packages/known.py"))
    assert all("is read-only" in one for one in refused), refused
    assert "readable" in read and not any((lab.root / name).exists() for name in planted)


def test_a_workspace_inside_pythons_prefix_can_be_written(lab, results, monkeypatch):
    monkeypatch.setattr(sys, "prefix", str(lab.root.parent))  # as with /usr and /usr/src/app
    results(write("notes.txt"))
    assert (lab.root / "notes.txt").read_text() == "changed"


def test_another_store_is_private_in_any_subfolder(lab, results):
    lab.run(id="b", dir="team/runs", plan=lab.plan({"run": f"echo {HIDDEN}"}))
    (lab.root / "plan.json").unlink()
    chat = ("--chat", "--user", "al", "--dir", "team/chat", "--provider", "mock")
    assert lab.piped(f"{HIDDEN}\n", *chat).code == 0
    assert Memory(user="al", dir="team/chat").search("model")
    lab.write("team/runs/scores.json", "not-for-long")
    *refused, found = results(
        call("read_file", path="team/runs/b.json"),
        write("team/runs/B/inbox/1-00000000.json"),
        call("read_file", path="team/chat/users/al/history.jsonl"),
        call("search_files", text="not-for"),
    )
    assert all("is private" in one for one in refused), refused
    assert HIDDEN not in found and "not-for-long" in found


@pytest.mark.parametrize(("dir", "mode"), [(".", 0o600), (".", 0o644), ("team", 0o600)])
@pytest.mark.parametrize("kept", ["old.json", "old_0001.json"])
def test_an_agent_that_has_only_a_checkpoint_is_private(lab, results, dir, mode, kept):
    lab.run(id="old", dir=dir, plan=lab.plan({"description": HIDDEN, "run": "true"}))
    shutil.rmtree(lab.root / dir / "old")
    for path in {lab.root / "plan.json", *(lab.root / dir).glob("old*")} - {lab.root / dir / kept}:
        path.unlink()
    (lab.root / dir / kept).chmod(mode)
    lab.write(f"{dir}/scores.json", '{"not-for": "long"}')
    calls = call("read_file", path=f"{dir}/{kept}"), call("search_files", text="not-for")
    read, found = results(*calls)
    assert "is private" in read and HIDDEN not in found and "long" in found


@pytest.mark.parametrize("has_a_memory", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_projects_own_users_folder_is_open_beside_the_agents(lab, results, has_a_memory):
    lab.write("users/models.py", "not-for-long = 1")
    if has_a_memory:
        chat = ("--chat", "--user", "al", "--dir", ".", "--provider", "mock")
        assert lab.piped(f"{HIDDEN}\n", *chat).code == 0
    read, found, _, planted, memory = results(
        call("read_file", path="users/models.py"),
        call("search_files", text="not-for"),
        write("users/tests/test_models.py"),
        write("users/bo/memory.json"),
        call("read_file", path="users/al/history.jsonl"),
        dir=".",
    )
    assert "not-for-long" in read and "not-for-long" in found and HIDDEN not in found
    assert (lab.root / "users/tests/test_models.py").read_text() == "changed"
    assert "is read-only" in planted and ("is private" in memory) == has_a_memory


@pytest.mark.parametrize("marker", ["conda-meta/history", "pyvenv.cfg"])
def test_installed_packages_are_searched_only_when_named(lab, results, marker):
    lab.write(f"env/{marker}", "")
    lab.write("env/lib/module.py", "gap = 0")
    lab.write("results.txt", "gap: 1.12")
    usual, named = results(*(call("search_files", text="gap", path=at) for at in (".", "env")))
    assert "1.12" in usual and "gap = 0" not in usual and "env/" in usual and "gap = 0" in named
