"""Runs in which a model has made a mistake."""

from scripted import by_task, call, done, plan

# It takes only `--right ITEM`, and fails on the items `bad` and `worse`, each in its own way.
SIMULATE = """
    echo "$@" >> ledger
    [ "$1" = --right ] || { echo "unknown flag $1" >&2; exit 2; }
    case $2 in
      bad*) [ -e fixed ] || { echo "$2: no convergence after $$ steps" >&2; exit 1; };;
      worse) echo "out of memory" >&2; exit 3;;
    esac
    echo "result of $2"
"""
WRONG, RIGHT = "sh sim.sh --wrong x", "sh sim.sh --right x"
GIVE_UP = call("mark_task_failed", reason="beyond me")
LOOK = call("read_file", path="sim.sh")


def add(run=None, description="Simulate", **more):
    return call("add_task", description=description, **({"run": run} if run else {}), **more)


def edit(task, **changes):
    return call("edit_task", task=task, **changes)


def skip(task):
    return call("skip_task", task=task, reason="not needed")


def redo(task):
    return call("redo_task", task=task, reason="wrong units")


def script(lab, server, first, **others):
    """A goal of one task, whose first reply is `first`."""
    lab.write("sim.sh", SIMULATE)
    server.rule = by_task(plan=[plan("Start")], task_1=[first + done("started")], **others)


def run(lab, **options):
    return lab.run("G", id="a", **{"yes": True, "review": 0} | options)


def statuses(outcome):
    return {task["id"]: task["status"] for task in outcome.tasks}
