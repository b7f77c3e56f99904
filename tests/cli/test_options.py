"""What follows from the declarations of the options: flags, help, keywords and the reference.

Run this file to write the table of options in docs/cli.md.
"""

import inspect
import re
from pathlib import Path

import pytest
from internals import ACTIONS, EVERY_ACTION, NOT_STORED, OPTIONS, RUNS, STORED, flag, help_of, parse

from agent import Agent, UsageError, __version__

REFERENCE = Path(__file__).parents[2] / "docs/cli.md"
TABLE = re.compile(r"^\| Option \| Meaning \|.*\n(\|.*\n)+", re.MULTILINE)


def table():
    rows = ["| Option | Meaning | Goes with | More |", "|---|---|---|---|"]
    for name, option in sorted(OPTIONS.items()):
        forms = f"`{flag(name)} {option.metavar}`" if option.metavar else f"`{flag(name)}`"
        if (option.kind is bool and name in STORED) or option.is_list_or_switch:
            forms += f", `{flag(f'no_{name}')}`"
        text = help_of(option)
        text = text[0].upper() + re.sub(r"--[\w-]+|'.*'|{.*}", r"`\g<0>`", text[1:])
        page = option.topic.page
        more = "" if page == REFERENCE.name else f"[{page.removesuffix('.md')}]({page})"
        rows.append(f"| {forms} | {text} | {taken_by(option.actions)} | {more} |")
    return "\n".join(rows) + "\n"


def taken_by(actions):
    others = [f"`{flag(one)}`" for one in EVERY_ACTION if one not in actions]
    if len(others) <= 1:
        return " but ".join(["Every action", *others])
    if set(RUNS) <= set(actions):
        return ", ".join(["A run", *(f"`{flag(one)}`" for one in actions if one not in RUNS)])
    return ", ".join(f"`{flag(one)}`" for one in actions if one in ACTIONS)


def words_of(action):
    if action == "preview":
        return ["--resume", "a", "--dry-run"]
    return [flag(action), *("a" for _ in ACTIONS[action].operands.split())]


def test_the_reference_has_the_declared_options():
    assert TABLE.search(REFERENCE.read_text())[0] == table(), "Write it as docs/development.md says"


def test_the_keywords_of_an_agent_are_the_declared_options():
    others = {"goal", "resume", "on_event", "on_request"}
    assert {*STORED, *NOT_STORED, *others} == inspect.signature(Agent).parameters.keys()


def test_help_is_short_and_has_every_action(lab, monkeypatch):
    monkeypatch.setenv("COLUMNS", "40")
    ran = lab.cli("--help")
    assert ran.code == 0 and len(ran.out.splitlines()) <= 50
    assert all(f" {flag(action)} " in ran.out for action in ACTIONS)
    for name, text in re.findall(r"^  --([\w-]+) \w* +(.*)", ran.out.split("common")[1], re.M)[:-1]:
        assert text == help_of(OPTIONS[name.replace("-", "_")])
    assert lab.cli("--version").out == f"stayer {__version__}\n"


@pytest.mark.parametrize("words", ["--undo --help", "-h --undo a", "--undo=a --help"])
def test_help_beside_an_action_has_its_options(lab, words):
    ran = lab.cli(*words.split())
    listed = set(re.findall(r"^  (--[\w-]+)", ran.out, re.MULTILINE))
    assert ran.code == 0
    assert listed == set("--dir --user --trust --workspace --json --dry-run --yes --at".split())


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("--fork a --max-steps 77", "--max-steps does not go with --fork"),
        ("--tell a Go --no-sandbox", "--no-sandbox does not go with --tell"),
        ("--list --request 0", "--request does not go with --list"),
        ("--resume a --dry-run --check true", "--check does not go with --resume --dry-run"),
        ("--resume a --dry-run --max-cost 1", "--resume --dry-run, which runs nothing"),
        ("--goal G --max-cots 1", "Did you mean --max-cost?"),
        ("--goal G --price 3", "two numbers, IN,OUT"),
        ("--queue", "no action is given"),
        ("--chat --every 1h", "--every does not go with --chat"),
    ],
)
def test_an_option_that_is_misplaced_or_mistyped_is_refused(lab, words, said):
    ran = lab.cli(*words.split())
    assert ran.code == 2 and said in ran.err and not lab.dir.exists()


def test_the_help_of_a_dry_run_has_no_option_that_it_refuses(lab):
    listed = lab.cli("--resume", "--dry-run", "--help").out
    assert "--workspace" in listed and "--max-cost" not in listed


@pytest.mark.parametrize("action", EVERY_ACTION)
def test_every_action_takes_the_general_options(action):
    assert parse([*words_of(action), "--json", "--trust", "--dir", "d"])[0] == action


@pytest.mark.parametrize("every", ["1 day 2 hours 30 minutes", "1d 1h 1m 1s 5ms", "0 6 * jan mon"])
def test_a_schedule_of_many_words(lab, every):
    lab.plan({"run": "true"})
    assert lab.run(plan="plan.json", every=every, no_wait=True).reason == "schedule"


@pytest.mark.parametrize(
    "option",
    [
        *({"keep": 0}, {"parallel": 1001}, {"price": "1,-2"}, {"every": "x"}, {"check": ""}),
        *({"notify": 3}, {"trust": "x"}, {"user": 3}),
    ],
)
def test_a_value_outside_the_declared_range_is_refused(lab, option):
    with pytest.raises(UsageError, match=f"Bad option {next(iter(option))}"):
        lab.run("G", **option)


def test_off_clears_an_option_that_takes_one_path(lab):
    lab.plan({"run": "true"})
    assert lab.cli("--id", "a", "--plan", "plan.json", "--mirror", "copy").code == 0
    assert Path(Agent(resume="a").show()["mirror"]).samefile("copy")
    assert lab.cli("--resume", "a", "--mirror", "off").code == 0
    assert Agent(resume="a").show()["mirror"] is None and not Path("off").exists()


def test_off_is_not_made_absolute_for_an_option_that_is_declared_as_a_path(lab, monkeypatch):
    monkeypatch.setitem(STORED, "mirror", STORED["mirror"]._replace(path="folder"))
    lab.plan({"run": "true"})
    lab.run(id="a", plan="plan.json", mirror="copy")
    assert lab.run(resume="a", mirror="off").status == "completed"
    assert Agent(resume="a").show()["mirror"] is None


if __name__ == "__main__":
    REFERENCE.write_text(TABLE.sub(lambda _: table(), REFERENCE.read_text()))
