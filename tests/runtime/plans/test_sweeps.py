"""`foreach`, from a plan file and from the model."""

import json
import shlex
import subprocess

import pytest
from internals import with_item
from scripted import call, done

from agent import Agent, UsageError

AWKWARD = [
    "two words",
    "",
    "$(touch pwned) `touch pwned` $HOME",
    "'; touch pwned; '",
    '"; touch pwned; "',
    "a\nEOF\ntouch pwned",
    "* {item} \\ é",
    "2",
]
NOTE = "echo {item} >> ledger"


def by_id(outcome):
    return {task["id"]: task for task in outcome.tasks}


def run(lab, *tasks, **options):
    return lab.run(id="a", plan=lab.plan(*tasks), **options)


def test_a_file_is_read_when_its_sweep_becomes_ready(lab):
    batch = [{"name": "Pt", "at": {"kelvin": 300}}, {"name": "Ni Fe", "at": {"kelvin": 1.5}}]
    lab.plan(
        {"run": f"echo {shlex.quote(json.dumps(batch))} > batch.json"},
        {"id": "sim", "foreach": "batch.json", "run": "echo {item.name}@{item.at.kelvin} {item}"},
        {"id": "last", "run": "echo ${item}{other} | awk '{print $1}'"},
    )
    ran = lab.cli("--plan", "plan.json", "--json")
    _, sweep, first, second, last = ran.json["tasks"]
    assert (ran.code, sweep["result"], last["result"]) == (0, "2 items: 2 completed.", "{other}")
    assert (first["id"], first["result"]) == ("sim:Pt", f"Pt@300 {json.dumps(batch[0])}")
    assert second["id"].startswith("sim:Ni-Fe") and second["result"].startswith("Ni Fe@1.5 ")


@pytest.mark.parametrize(
    "command",
    [
        "printf '<%s>' {item}",
        "printf %s '<{item}>'",
        'printf %s "<{item}>"',
        "printf %s \"$(printf '<%s>' {item})\"",
        "# it's a comment\nprintf %s \\<{item}\\>",
        "cat <<EOF\n<{item}>\nEOF",
        "cat <<'EOF' >/dev/null\nit's\nEOF\nprintf '<%s>' {item}",
    ],
)
def test_an_item_is_data_wherever_it_stands(lab, command):
    outcome = run(lab, {"id": "s", "foreach": AWKWARD, "run": command}, parallel=4)
    assert [task["result"] for task in outcome.tasks[1:]] == [f"<{item}>" for item in AWKWARD]
    assert not (lab.root / "pwned").exists()


def test_items_stay_as_typed_and_numbers_inside_stay_numbers(lab):
    lab.write(
        "plan.yaml",
        """
        - id: s
          foreach: [007, 1.10, no, {t: 300, on: true, v: "1"}, no]
          run: echo {item}
        - {foreach: [4], run: "echo $(( {item} + 1 ))"}
        """,
    )
    tasks = lab.run(plan="plan.yaml").tasks
    results = [task["result"] for task in tasks if task["parent"]]
    assert results == ["007", "1.10", "no", '{"t": 300, "on": true, "v": "1"}', "no", "5"]
    assert [task["id"] for task in tasks[1:4] + tasks[5:6]] == ["s:007", "s:1.10", "s:no", "s:no~2"]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "No such file"),
        ('{"a": 1}', "batch.json is not a list"),
        ('[{"x": 1},]', "a comma stands before"),
        ('[{"x": 1}, {"y": 2}]', 'item 2, {"y": 2}: it has nothing for {item.x}'),
        ('[{"x": "\\u0000"}]', "NUL"),
        (json.dumps([1] * 100_001), "over the limit of 100,000"),
    ],
    ids=range(6),
)
def test_a_bad_list_fails_its_task_before_anything_runs(lab, content, cause):
    if content:
        lab.write("batch.json", content)
    sweep = {"id": "s", "foreach": "batch.json", "run": "echo {item.x} >> ledger"}
    outcome = run(lab, sweep | {"allow_failure": True}, {"run": "echo after >> ledger"})
    assert (outcome.exit_code, lab.ledger()) == (1, []) and cause in outcome.tasks[0]["result"]
    lab.write("batch.json", '[{"x": "mended"}]'.encode("utf-8-sig"))
    assert (lab.resume().exit_code, lab.ledger()) == (0, ["mended", "after"])


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"foreach": {"a": 1}}, "should be a list"),
        ({"foreach": None}, "`foreach` is empty"),
        ({"foreach": ["a"], "run": "echo {item.x}"}, "nothing for {item.x}"),
        ({"foreach": ["a"], "run": "cat <<'E'\n{item}\nE"}, "here-document"),
    ],
)
def test_a_mistake_in_a_sweep_is_refused(lab, fields, cause):
    with pytest.raises(UsageError) as refusal:
        run(lab, {"run": NOTE} | fields)
    assert cause in str(refusal.value)


def test_a_failed_member_stops_only_what_follows_and_is_retried_alone(lab):
    sweep = {"id": "s", "foreach": list("abc"), "run": f"{NOTE}; [ {{item}} != b -o -e go ]"}
    outcome = run(lab, sweep, {"run": "echo next >> ledger"}, {"foreach": [], "run": "false"})
    assert outcome.exit_code == 1 and lab.ledger() == list("abc")
    assert outcome.tasks[0]["result"] == "3 items: 2 completed, 1 failed. Failed: s:b."
    lab.release()
    assert lab.resume().exit_code == 0 and lab.ledger() == [*"abcb", "next"]


def test_an_allowed_failure_holds_nothing_up_and_is_not_retried(lab):
    sweep = {"id": "s", "foreach": list("ab"), "run": f"{NOTE}; false", "allow_failure": True}
    plain = {"run": "echo c >> ledger; false", "allow_failure": True}
    assert run(lab, sweep, plain, {"run": "echo d >> ledger"}).exit_code == 0
    assert lab.resume().exit_code == 0 and lab.ledger() == list("abcd")
    assert [(one.status, one.tasks_done) for one in Agent.list()] == [("completed", 5)]
    assert Agent(resume="a").redo("@failed").reset[:2] == ("s:a", "s:b")


def test_a_check_is_of_each_item_if_it_names_one_and_else_of_the_whole(lab):
    each = {"foreach": list("ab"), "run": NOTE, "check": "echo checked {item} >> ledger"}
    whole = {"id": "w", "foreach": list("cd"), "run": NOTE, "check": "echo all >> ledger; false"}
    outcome = run(lab, each, whole)
    assert lab.ledger() == ["a", "checked a", "b", "checked b", "c", "d", "all"]
    assert by_id(outcome)["w"]["status"] == "failed"


def test_a_batch_is_approved_once_and_only_as_it_was_shown(lab):
    sweep = {"id": "s", "foreach": list("abc"), "run": NOTE, "approval": True}
    (request,) = run(lab, sweep).requests
    assert request["question"] == f"Run 3 commands for s?\n{NOTE}\nfor each of: a, b, c"
    Agent(resume="a").approve()
    (request,) = run(lab, sweep | {"run": f"{NOTE} # changed"}).requests
    assert "# changed" in request["question"] and lab.ledger() == []
    Agent(resume="a").approve()
    assert lab.resume().exit_code == 0 and lab.ledger() == list("abc")


def test_a_denied_sweep_can_be_skipped(lab):
    sweep = {"foreach": list("ab"), "run": NOTE, "approval": True}
    run(lab, sweep, {"run": "echo c >> ledger", "approval": True})
    Agent(resume="a").deny()
    assert lab.resume().exit_code == 1
    Agent(resume="a").skip("echo-item-ledger")
    assert "echo c" in lab.resume().detail
    Agent(resume="a").approve()
    assert [task["status"] for task in lab.resume().tasks] == ["skipped"] * 3 + ["completed"]
    assert lab.ledger() == ["c"]


def test_max_jobs_counts_commands_over_the_agents_life(lab):
    lab.plan({"foreach": list(range(9)), "run": NOTE, "check": "true {item}"})
    ran = lab.cli("--id", "a", "--plan", "plan.json", "--max-jobs", "5", "--parallel", "3")
    assert (ran.code, len(lab.ledger())) == (3, 5) and "higher --max-jobs" in ran.err
    assert sum(task["status"] == "completed" for task in lab.state()["tasks"]) == 5
    assert lab.resume().reason == "budget" and len(lab.ledger()) == 5
    assert lab.resume(max_jobs=9).exit_code == 0 and sorted(lab.ledger()) == list("012345678")


def test_the_model_adds_a_round_and_pages_through_its_results(lab, server):
    lab.write("batch.json", json.dumps([f"c{n}" for n in range(30)]))
    command = "printf '%0900d %s' 0 {item}"
    server.will(
        call("add_task", description="Simulate", run=command, foreach="batch.json")
        + call("add_task", description="Read the results"),
        done(),
    )
    outcome = run(lab, {"id": "t", "description": "Steer"}, {"id": "end", "run": "echo end"})
    assert [one["question"].split("\n")[:2] for one in outcome.requests] == [
        ["Run 30 commands for task-3?", command]
    ]
    assert by_id(outcome)["end"]["status"] == "pending"
    Agent(resume="a").approve()
    pages = []

    def page(seen):
        pages.extend(seen.results[len(pages) :])
        if pages and "offset=" not in pages[-1]:
            return done("read")
        offset = pages[-1].rpartition("offset=")[2].rstrip(").") if pages else 0
        return call("get_progress", task="task-3", offset=int(offset))

    server.rule = page
    outcome = lab.resume(parallel=4)
    assert outcome.exit_code == 0 and len(pages) > 1
    assert [f"0 c{n}\n" in "\n".join(pages) + "\n" for n in range(30)] == [True] * 30
    prompt = server.requests[2].text
    assert "30 items: 30 completed" in prompt and "task-3:c7" not in prompt
    assert [e.task_id for e in lab.events if e.type == "task_started"][-2:] == ["task-4", "end"]


def test_allow_covers_a_models_sweep_only_if_it_covers_every_item(lab, server):
    add = {"description": "d", "run": "{item} x"}
    server.will(
        call("add_task", **add, foreach=["echo"]) + call("add_task", **add, foreach=["echo", "rm"]),
        done(),
    )
    outcome = run(lab, "Steer", allow=["echo *"])
    assert [task["result"] for task in outcome.tasks[2:]] == ["x", None, None, None]
    assert outcome.reason == "approval"


def test_a_models_mistakes_go_back_to_it(lab, server):
    lab.write("../outside.json", '["secret"]')
    server.will(
        call("add_task", description="d", run="echo {item}"),
        call("add_task", description="d", after=["nothing"]),
        call("add_task", description="d {item}", foreach="../outside.json"),
        done(),
    )
    outcome = run(lab, "Steer")
    assert "needs `foreach`" in server.requests[1].last and "no task" in server.requests[2].last
    assert "outside the workspace" in server.requests[3].last and len(outcome.tasks) == 1


def test_a_sweep_of_model_tasks_gives_each_its_item(lab, server):
    server.rule = lambda seen: done(seen.system.rpartition("Current task ")[2])
    outcome = run(lab, {"id": "s", "description": "Judge {item.id}", "foreach": [{"id": "x"}]})
    assert outcome.tasks[1]["result"] == '(s:x): Judge x\n\nIts item: {"id": "x"}'


def test_a_large_sweep_is_summed_up(lab):
    lab.plan({"id": "s", "foreach": list(range(60)), "run": "[ {item} != 41 ]"}, {"run": "true"})
    ran = lab.cli("--plan", "plan.json", "--parallel", "4")
    shown = lab.cli("--show").out
    for text in (ran.out + ran.err, shown):
        assert "59 completed, 1 failed" in text and "s:41" in text and len(text.split("\n")) < 35


@pytest.mark.parametrize("shell", ["bash", "dash"])
def test_the_quoting_holds_in_either_shell(shell):
    for item in AWKWARD:
        line = with_item("""printf '<%s>' {item} '{item}' "{item}" "`printf %s {item}`" """, item)
        assert subprocess.check_output([shell, "-c", line], text=True) == f"<{item}>" * 4
