"""An agent whose tasks change files."""

from scripted import call, done

FLAGS = ("--id", "a", "--plan", "plan.json", "--yes")


def sh(command, **more):
    return call("run_command", command=command, **more)


def write(path, content):
    return call("write_file", path=path, content=content)


def prepare(lab, server, *steps):
    """Tasks t1, t2 and so on, each of which makes one reply's calls and ends."""
    lab.plan(*({"id": f"t{n}", "description": f"Task {n}"} for n in range(1, len(steps) + 1)))
    for step in steps:
        server.will(sh(step) if isinstance(step, str) else step, done())


def work(lab, **options):
    return lab.run(id="a", plan="plan.json", yes=True, **options)


def changes(lab, *flags):
    shown = lab.cli("--diff", "a", "--json", *flags).json
    return [(one["path"], one["change"], one["task_id"]) for one in shown]
