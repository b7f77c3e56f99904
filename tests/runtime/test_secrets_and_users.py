"""Secrets, files outside the workspace and other users' agents stay out of reach."""

import pytest
from scripted import call, done

from agent import Agent, UsageError

SECRETS = [
    ("PGPASSWORD", "correct-horse-battery", None),
    ("PGPASSWORD", "hunter22x", None),
    ("MYSQL_PWD", "correct-horse-battery", None),
    ("SSHPASS", "correct-horse-battery", None),
    ("GPG_PASSPHRASE", "correct horse battery", None),
    ("AWS_SECRET_ACCESS_KEY", "/madeUp+key/0123456789abc", None),
    ("API_KEY_2", "~madeUpKey0123456789", None),
    ("hf_token", "made-up-0123456789", None),
    ("DATABASE_URL", "postgres://me:made-up-pw-01@localhost/lab", "made-up-pw-01"),
    ("DB_URL", "postgresql://localhost/lab?user=me&password=made-up-pw-01", "made-up-pw-01"),
    ("JDBC_URL", "jdbc:mysql://me:made-up-pw-01@localhost/lab", "made-up-pw-01"),
]


def assert_hidden(lab, server, secret):
    assert "[redacted]" in server.requests[-1].text and secret not in server.requests[-1].text
    assert not [path for path, data in lab.stored().items() if secret.encode() in data]


@pytest.mark.parametrize(("name", "value", "part"), SECRETS)
def test_a_secret_in_the_environment(lab, server, monkeypatch, name, value, part):
    monkeypatch.setenv(name, value)
    server.will(call("run_command", command=f"printenv {name}"), done())
    lab.run_task(yes=True)
    assert_hidden(lab, server, part or value)


def test_a_path_or_an_ordinary_word_is_no_secret(lab, server, monkeypatch):
    plain = {
        "SSH_KEY": f"{lab.root}/missing.pem",
        "TLS_KEY": "~/keys/lab.pem",
        "PGPASSWORD": "postgres",
        "FIRST_PASS": "pass1.bam",
        "DATABASE_URL": "postgres://sales_db:sales_db@localhost/sales_db",
    }
    for name, value in plain.items():
        monkeypatch.setenv(name, value)
    server.will(call("run_command", command=f"printenv {' '.join(plain)}"), done())
    lab.run_task(yes=True)
    assert server.requests[-1].last.split()[3:] == list(plain.values())


@pytest.mark.parametrize("file", [".env", ".env.local", ".ENV.local", ".Envrc", ".env.sample"])
def test_a_secret_in_a_workspace_that_is_not_the_current_folder(lab, server, file):
    lab.write(f"there/{file}", "not a setting\nLAB_TOKEN='made-up-0123456789'\n")
    server.will(call("run_command", command=f"cat {file}"), done())
    assert lab.run_task(workspace="there").reason == "approval"
    Agent(resume="a").tell("Use made-up-0123456789")
    assert not any(b"made-up-0123456789" in data for data in lab.stored().values())
    Agent(resume="a").approve()
    assert lab.resume().exit_code == 0
    assert_hidden(lab, server, "made-up-0123456789")


def test_a_context_file_that_links_to_an_env_file_is_left_out(lab, server):
    lab.write(".ENV.local", "PLACE=Zanzibar\n")
    (lab.root / "AGENTS.md").symlink_to(".ENV.local")
    server.will(done())
    assert lab.run_task().exit_code == 0
    assert "Zanzibar" not in server.requests[-1].text


@pytest.mark.slow
def test_a_cluster_job_hides_a_secret_that_is_only_in_a_file(lab, server, slurm):
    lab.write(".env", "LAB_TOKEN=made-up-0123456789\n")
    server.will(call("run_command", command="cat .env checkpoints/a/scheduler/*.json"), done())
    assert lab.run_task(yes=True, executor="slurm").exit_code == 0
    assert_hidden(lab, server, "made-up-0123456789")


@pytest.fixture
def outside(lab):
    (lab.scratch / "private").write_text("one")
    (lab.root / "link").symlink_to(lab.scratch)
    return lab.scratch / "private"


@pytest.mark.parametrize("pattern", ["../home/private", "~/private", "/*", "link/private", ".env"])
def test_a_model_cannot_name_an_input_outside_the_workspace(lab, server, outside, pattern):
    server.will(call("add_task", description="x", run="true", inputs=[pattern]), done())
    assert len(lab.run_task(yes=True).tasks) == 1
    assert "outside the workspace" in server.requests[-1].last


@pytest.mark.parametrize(
    "added",
    [
        {"inputs": ["l*/private"]},
        {"inputs": ["data"]},
        {"inputs": ["{item}"], "foreach": ["../home/private", "~/private"]},
    ],
)
def test_a_models_input_does_not_lead_outside_by_a_glob_link_or_item(lab, server, outside, added):
    lab.write("data/real", "")
    (lab.root / "data/file").symlink_to(outside)
    server.will(call("add_task", description="x", run="true", **added), done())
    assert lab.run_task(yes=True).exit_code == 0
    outside.write_text("two")
    assert Agent(resume="a").preview().stale == []


def test_a_plan_can_watch_any_file(lab, outside):
    lab.run(id="a", plan=lab.plan({"run": "true", "inputs": ["~/private"]}))
    outside.write_text("two")
    assert len(Agent(resume="a").preview().stale) == 1


@pytest.mark.slow
def test_a_named_user_reaches_only_their_own_agents(lab):
    for user in ("bob", "alice"):
        lab.run(id=f"of-{user}", user=user, plan=lab.plan({"run": "true"}))
    assert lab.run(resume=True, user="bob").id == Agent(resume=True, user="bob").show()["id"]
    assert lab.run(resume=True, user="bob").id == "of-bob"
    assert lab.run(resume=True, user="eve").reason == "nothing"
    before = lab.stored()
    for action in ("run", "show", "stop", "delete", "fork", "approve", "preview"):
        for which in ({"resume": "of-alice"}, {"id": "of-alice"}):
            with pytest.raises(UsageError, match="belongs to another user"):
                getattr(Agent(**which, user="bob"), action)()
    for flags in (["--show"], ["--follow"], ["--stop"], ["--fork"], ["--yes", "--delete"]):
        assert lab.cli(*flags, "of-alice", "--user", "bob").code == 2
    assert lab.cli("--redo", "of-alice", "*", "--user", "bob").code == 2
    assert lab.stored() == before
    assert [one["id"] for one in lab.cli("--list", "--json", "--user", "bob").json] == ["of-bob"]
    assert [one["id"] for one in lab.cli("--health", "--json", "--user", "bob").json] == ["of-bob"]
    assert lab.cli("--prune", "--yes", "--user", "bob").code == 0
    assert [one.user for one in Agent.list()] == ["alice"]


def test_a_secret_that_a_command_writes_to_the_env_file(lab, server):
    write = call("run_command", command="printf 'API_TOKEN=made-up-%s' 0123456789 > .env")
    server.will(write, call("run_command", command="cat .env"), done())
    lab.run_task(yes=True)
    assert_hidden(lab, server, "made-up-0123456789")


def test_a_value_that_is_on_record_does_not_bar_a_resume(lab, monkeypatch):
    lab.plan({"run": "test -e go # sales_2024"})
    assert lab.run(id="a", plan="plan.json").exit_code == 1
    monkeypatch.setenv("DB_PASS", "sales_2024")
    lab.release()
    assert lab.resume().exit_code == 0 and "DB_PASS is not hidden" in lab.said()
    with pytest.raises(UsageError, match=r"a secret \(DB_PASS\)"):
        lab.run(id="b", plan="plan.json")


def test_an_error_before_the_run_hides_a_workspaces_secret(lab):
    lab.write("there/.env", "DB_TOKEN=made-up-0123456789")
    lab.write("bad.py", "raise ValueError(open('there/.env').read())")
    with pytest.raises(UsageError, match=r"DB_TOKEN=\[redacted\]"):
        lab.run("Goal", workspace="there", tools="bad.py")


def test_a_call_never_runs_with_a_secret_replaced(lab, server, monkeypatch):
    monkeypatch.setenv("POSTGRES_PASSWORD", "my_project")
    server.will(call("write_file", path="x.py", content="import my_project"), done())
    lab.run_task()
    assert "POSTGRES_PASSWORD" in server.requests[-1].last and not (lab.root / "x.py").exists()


def test_a_password_that_names_the_workspace_is_not_hidden(lab):
    lab.write("my_project/.env", "POSTGRES_PASSWORD=my_project")
    outcome = lab.run(plan=lab.plan({"run": "basename $PWD"}), workspace="my_project")
    assert outcome.result == "my_project" and "POSTGRES_PASSWORD is not hidden" in lab.said()
