"""Plan files: what they do, as people really save them, and each mistake with its place."""

import json

import pytest

from agent import UsageError

CLEAN = """\
goal: Café
tasks:
  - id: no
    run: echo é
  - id: 007
    run: |
      echo one
      echo two
    after: [no]
    timeout: 1h30m
    retries: 1
"""
AS_JSON = (
    '{\n\t"goal": "Caf\\u00e9",\n\t"tasks": [{"id": "no", "run": "echo é"},\n'
    '\t{"id": "007", "run": "echo one\\necho two", "timeout": 5400, "retries": 1}]}'
)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("p.yaml", CLEAN.encode()),
        ("p.yaml", CLEAN.encode("utf-8-sig")),
        ("p.yaml", CLEAN.encode("utf-16")),
        ("p.yml", CLEAN.replace("\n", "\r\n").encode()),
        ("p.yaml", f"%YAML 1.2\n---\n{CLEAN}---\n".encode()),
        ("p.yaml", CLEAN.replace("[no]", "no").replace("1h30m", "01:30:00").encode()),
        ("p.yaml", CLEAN.replace("retries: 1", "<<: {retries: 1, timeout: 1}").encode()),
        ("p.json", AS_JSON.encode()),
        ("P.JSON", AS_JSON.replace("\n", "\r\n").encode("utf-8-sig")),
        ("p.txt", AS_JSON.encode()),
    ],
)
def test_a_plan_as_people_save_it_gives_the_same_run(lab, name, content):
    lab.run(id="a", plan=lab.write(name, content))
    state = lab.state()
    assert state["goals"] == ["Café"]
    assert [
        (t["id"], t["result"], t.get("after", []), t.get("timeout"), t.get("retries", 0))
        for t in state["tasks"]
    ] == [
        ("no", "é", [], None, 0),
        ("007", "one\ntwo", ["no"], 5400, 1),
    ]


@pytest.mark.parametrize(
    ("tasks", "message"),
    [
        ("- run: a\n  timout: 1", "line 4, task 2: unknown key 'timout' \\(did you mean 'timeout'"),
        ("- {id: x, run: a}\n- {id: x, run: b}", "line 4, task 3: duplicate id 'x'"),
        ("- {id: x, run: a, after: y}\n- {id: y, run: b}", "line 3.*cycle: x -> y -> x"),
        ("- {run: a, after: [ghost]}", "line 3.*'ghost', and no task has that id"),
        ("- run: a\n  run: b", "line 4: the key 'run' stands twice"),
        ("- run: [a", "line 4: did not find expected"),
        ("- id:\xa0a\n  run: b", "there is a no-break space"),
        ("- run: a\n\tid: b", "line 4: YAML is indented with spaces"),
        ("- run: a\n  timeout: soon", "line 4.*'soon' is not a length of time"),
        ("- run: a\n  retries: -1", "line 4.*retries"),
        ("- {run: a, after: {b: c}}", "line 3.*`after` should be a name, or a list"),
        ("- run: ' '", "line 3.*`run` is empty"),
        ("- id: x", "line 3.*needs a `description` or a `run`"),
        ("- Step 1: think", "needs quotes"),
        ("- run: ! grep x y", "line 3: text that starts with ! needs quotes"),
        ("- run: [a, b]", "line 3.*run: Input should be a valid string"),
        ("- " + "[" * 100_000, "nest(ed too deeply|ing depth)"),
        ("task: x", "line 3: unknown key 'task'"),
    ],
    ids=lambda value: value[:20],
)
def test_a_mistake_is_named_before_anything_runs(lab, tasks, message):
    path = lab.write("plan.yaml", f"tasks:\n- run: touch ran\n{tasks}\n".encode())
    with pytest.raises(UsageError, match=f"plan.yaml.*{message}"):
        lab.run(plan=path)
    assert [entry.name for entry in lab.root.iterdir()] == ["plan.yaml"]


def test_a_mistake_exits_2(lab):
    lab.write("plan.json", '{"tasks": [\n{"run": "true"},]}')
    ran = lab.cli("--plan", "plan.json")
    assert ran.code == 2 and "plan.json, line 2: not valid JSON: a comma" in ran.err


def alias_bomb():
    levels = (f"- &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]" for n in range(1, 15))
    return "\n".join(["tasks:", "- &a0 x", *levels])


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("p.yaml", lambda: "#" * 10_000_001, "limit of 10 MB"),
        ("p.yaml", alias_bomb, "aliases are expanded"),
        ("p.yaml", lambda: "tasks:\n- &t x\n" + "- *t\n" * 100_000, "100,001 tasks"),
        ("p.json", lambda: json.dumps({"tasks": ["x"] * 100_001}), "100,001 tasks"),
        ("p.yaml", lambda: "", "a plan is a mapping"),
    ],
)
def test_limits(lab, name, content, message):
    with pytest.raises(UsageError, match=message):
        lab.run(plan=lab.write(name, content().encode()))


def test_order_failure_retries_check_and_timeout(lab):
    plan = lab.plan(
        {"id": "late", "run": "echo late >> ledger", "after": ["early"]},
        {"id": "early", "run": "echo early >> ledger", "after": []},
        {"id": "flaky", "run": "echo try >> ledger; [ $(grep -c try ledger) = 3 ]", "retries": 2},
        {"id": "wrong", "run": "true", "check": "echo bad output; false"},
        {"id": "blocked", "run": "echo blocked >> ledger"},
        {"id": "slow", "run": "echo so far; sleep 60", "timeout": "0.3s", "after": []},
        {"id": 7, "run": "seq 5000", "after": []},
    )
    outcome = lab.run("My own goal", id="a", plan=plan)
    tasks = {task["id"]: task for task in outcome.tasks}
    assert outcome.exit_code == 1
    assert lab.ledger() == ["early", "late", "try", "try", "try"]
    assert (tasks["flaky"]["status"], tasks["flaky"]["attempts"]) == ("completed", 3)
    assert tasks["wrong"]["status"] == "failed" and "bad output" in tasks["wrong"]["result"]
    assert tasks["blocked"]["status"] == "pending"
    assert tasks["slow"]["result"] == "timed out after 0.3 s\nso far"
    assert tasks["7"]["result"].endswith("4999\n5000") and len(tasks["7"]["result"]) < 2200
    assert lab.state()["goals"] == ["My own goal"]


def test_resuming_rereads_the_plan_by_task_id(lab):
    first = {"run": "echo first >> ledger"}
    lab.run(
        id="a", plan=lab.plan(first, {"id": "typo", "run": "ech fixed"}, {"run": "echo dropped"})
    )
    lab.plan({"run": "echo new >> ledger"}, first, {"id": "typo", "run": "echo fixed >> ledger"})
    assert [task["status"] for task in lab.resume().tasks] == ["completed"] * 3
    assert lab.ledger() == ["first", "new", "fixed"]


def test_resources_without_an_executor_are_said_to_have_no_effect(lab):
    lab.run(plan=lab.plan({"id": "big", "run": "true", "resources": {"cpus": 8}}))
    assert "`resources` has no effect on big" in lab.said()
