"""The actions, the flags that follow from the declared options, and the help."""

import argparse
import sys
from dataclasses import MISSING, dataclass
from functools import partial
from typing import Any, Literal, NamedTuple, get_args, get_origin

from agent import __version__
from agent.state import options as declared
from agent.state.options import EVERY_ACTION, GENERAL, RUNS, WORKERS, Option, Topic

EXAMPLES = """\
%(prog)s --goal "Fix the failing tests" --check pytest
       %(prog)s --list
       %(prog)s --resume --max-cost 50"""
ABOUT = "Stayer runs an LLM agent for days or months. Ctrl+C at any moment loses nothing."
EPILOG = """\
--help beside an action, as in --undo --help, lists all of its options.
exit codes: 0 completed, 1 failed, 2 bad usage, 3 needs a person, 70 a bug,
75 try again later, 128+n stopped by signal n"""
COMMONEST = ("id", "check", "model", "max_cost", "yes", "dir", "json")


class Action(NamedTuple):
    operands: str  # as the help shows them
    help: str
    short: str | None = None


ACTIONS = {
    "goal": Action("TEXT", "plan this goal into tasks, and run them", "-g"),
    "plan": Action("FILE", "run the tasks of a YAML or JSON file"),
    "resume": Action("[ID]", "carry on where it stopped", "-r"),
    "worker": Action("", "run every ready agent in --dir"),
    "list": Action("", "list the agents", "-l"),
    "show": Action("[ID]", "show its answer, progress, cost and requests"),
    "diff": Action("[ID]", "show its changes to the workspace"),
    "follow": Action("[ID]", "watch a running agent"),
    "report": Action("[ID]", "write an HTML report, and print its path"),
    "health": Action("", "find corruption, crashes and stalls"),
    "tell": Action("ID TEXT", "send an instruction, an answer or a new goal"),
    "untell": Action("ID TEXT", "withdraw a --tell containing TEXT"),
    "skip": Action("ID TASK", "continue without this task"),
    "approve": Action("ID", "approve its pending request"),
    "deny": Action("ID [REASON]", "deny its pending request"),
    "stop": Action("ID", "stop it, and end its commands"),
    "chat": Action("", "chat, with long-term memory"),
    "memory": Action("", "show what is remembered, with dates"),
    "forget": Action("[TEXT]", "forget this text, or everything"),
    "redo": Action("ID GLOB", "reset these tasks, or @stale or @failed"),
    "undo": Action("ID", "restore the files, and reset the tasks"),
    "fork": Action("ID", "make a new agent from this one; --id names it"),
    "delete": Action("ID", "delete an agent's records"),
    "prune": Action("", "delete the completed agents"),
}


def _requests(text: str) -> int | set[int]:
    from agent.state.questions import from_ranges  # which --help should not wait for

    try:
        return int(text) if text.isdecimal() else from_ranges(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


@dataclass(init=False, repr=False, eq=False)
class _Flags:
    """The options that are no keywords of `Agent`."""

    json: bool = GENERAL(False, help="print the result as JSON", actions=EVERY_ACTION)
    dry_run: bool = GENERAL(
        False,
        help="show what would happen, and change nothing",
        actions=("resume", *declared.REVISING, "forget"),
    )
    task: str | None = GENERAL(
        None, "TASK", "show only this task's transcript or changes", actions=("show", "diff")
    )
    request: object = GENERAL(
        None,
        "N",
        "which request: one, or a sweep's, as 3-6",
        parse=_requests,
        actions=("tell", "approve", "deny"),
    )
    at: str | None = declared.HISTORY(
        None, "TASK", "go back to before this task", actions=("undo", "fork")
    )
    with_files: bool = declared.HISTORY(
        False, help="write the files of that moment into --workspace", actions=("fork",)
    )
    queue: bool = WORKERS(False, help="queue the agent for a worker, and do not run it")
    concurrency: int | None = WORKERS(
        None, "N", "agents to run at once (default: 10)", actions=("worker",)
    )
    timeout: float | None = declared.MEMORY(
        None, "SECONDS", "time limit per turn", actions=("chat",)
    )


OPTIONS = {
    name: option
    for name, option in (
        declared.STORED | declared.NOT_STORED | declared.declarations(_Flags)
    ).items()
    if option.help
}


def program() -> str:
    """Return how the person started Stayer, for the commands that it suggests."""
    script = sys.argv[0]
    return f"python {script}" if script.endswith(".py") else "stayer"


def flag(name: str) -> str:
    """Return how an action or an option is written on the command line."""
    return "--resume --dry-run" if name == "preview" else f"--{name.replace('_', '-')}"


def help_of(option: Option) -> str:
    """Return an option's help, with its choices and the default that its field has."""
    text = f"{option.help}; or off" if option.off else f"{option.help}"
    if get_origin(option.kind) is Literal:
        text += f": {', '.join(get_args(option.kind))}"
    if option.default and option.default is not MISSING:
        text += f" (default: {'yes' if option.default is True else option.default})"
    return text


def parse(argv: list[str]) -> tuple[str, argparse.Namespace]:
    """Return the action and the flags. Raises SystemExit once it has printed help or a fault."""
    if "--help" in argv or "-h" in argv:  # first, since beside it an action needs no operand
        _help(argv).print_help()
        sys.exit(0)
    parser = _new_parser(EXAMPLES)
    parser.add_argument("--version", action="version", version=f"stayer {__version__}")
    for name in ACTIONS:
        _add_action(parser, name)
    for name in OPTIONS:
        _add_option(parser, name)
    args = parser.parse_args(argv)
    actions = [name for name in ACTIONS if getattr(args, name) is not None]
    if actions == ["goal", "plan"] or (not actions and args.id):
        actions = ["plan"]
    if not actions:
        _help([]).print_help(sys.stderr)
        sys.exit(2)
    if len(actions) > 1:
        parser.error(f"one action per call: --{actions[0]} and --{actions[1]} do not go together")
    for name in (*ACTIONS, "dir", "mirror"):
        if isinstance(value := getattr(args, name), str) and not value.strip():
            parser.error(f"--{name} is empty")
    action = "preview" if args.resume and args.dry_run else actions[0]
    for name in OPTIONS:
        is_given = getattr(args, name) is not parser.get_default(name)
        if is_given and action not in OPTIONS[name].actions:
            parser.error(_misplaced(name, getattr(args, name), action))
    if fault := _bad_combination(action, args):
        parser.error(fault)
    return action, args


def _misplaced(name: str, value: object, action: str) -> str:
    given, fitting = flag(f"no_{name}" if value is False else name), OPTIONS[name].actions
    if action == "worker" and "goal" in fitting:
        return f"{given} does not go with --worker: give it with --queue"
    others = ", ".join(flag(one) for one in fitting if one in ACTIONS)
    return f"{given} does not go with {flag(action)}: it goes with {others}"


def _bad_combination(action: str, args: argparse.Namespace) -> str | None:
    if args.tell and isinstance(args.request, set):
        return "--tell answers one --request"
    if args.queue and args.no_wait:
        return "--queue does not go with --no-wait"
    if action in RUNS and args.temporal not in (None, "off") and not args.queue:
        return "--temporal needs --queue"
    if args.mirror and not args.temporal and action not in (*RUNS, "list"):
        return f"--mirror with --{action} needs --temporal"
    return None


def _help(argv: list[str]) -> argparse.ArgumentParser:
    """Return a parser that has only what the help shows: an action's options, or the overview."""
    words = {word.partition("=")[0] for word in argv}
    action = next((name for name, one in ACTIONS.items() if words & {flag(name), one.short}), None)
    if action is None:
        parser = _new_parser(EXAMPLES, description=ABOUT, epilog=EPILOG)
        group = parser.add_argument_group(
            "actions (an ID may be shortened; [ID] defaults to the latest)"
        )
        for name in ACTIONS:
            _add_action(group, name)
        group = parser.add_argument_group("common options")
        for name in COMMONEST:
            _add_option(group, name)
        group.add_argument("--version", action="store_true", help="print the version")
        return parser
    operands, text, _ = ACTIONS[action]
    usage = f"%(prog)s {flag(action)} {operands}".rstrip()
    parser = _new_parser(f"{usage} [OPTIONS]", description=text)
    topics: dict[Topic, list[str]] = {}
    for name, option in OPTIONS.items():
        if action in option.actions:
            topics.setdefault(option.topic, []).append(name)
    for topic, names in topics.items():
        group = parser.add_argument_group(topic.title)
        for name in names:
            _add_option(group, name)
    return parser


def _new_parser(usage: str, **texts: Any) -> argparse.ArgumentParser:
    # At a fixed width, the overview fits in 50 lines on any terminal.
    layout = partial(argparse.RawDescriptionHelpFormatter, width=80, max_help_position=28)
    return argparse.ArgumentParser(
        program(), usage, formatter_class=layout, allow_abbrev=False, add_help=False, **texts
    )


def _add_action(parser: Any, name: str) -> None:
    operands, text, short = ACTIONS[name]
    words = tuple(word.strip("[]") for word in operands.split())
    if not words:
        form: dict[str, Any] = {"action": "store_const", "const": True}
    elif len(words) == 2:
        form = {"metavar": words, "nargs": "+" if "[" in operands else 2}
    elif "[" in operands:
        form = {"metavar": words[0], "nargs": "?", "const": True}
    else:
        form = {"metavar": words[0]}
    parser.add_argument(*filter(None, (short, flag(name))), help=text, **form)


def _add_option(parser: Any, name: str) -> None:
    option = OPTIONS[name]
    form: dict[str, Any] = {"metavar": option.metavar}
    if option.kind is bool:  # one that is remembered needs a --no- form, to be turned off again
        is_stored = name in declared.STORED
        form = {"action": argparse.BooleanOptionalAction if is_stored else "store_true"}
    elif option.is_list:  # a shell's glob gives several paths at once
        form |= {"action": "extend", "nargs": "+" if option.path else 1}
    elif get_origin(option.kind) is Literal:
        form = {"metavar": "NAME", "choices": get_args(option.kind)}
    else:
        form["type"] = option.kind if option.kind in (int, float) else option.parse
    parser.add_argument(flag(name), help=help_of(option).replace("%", "%%"), **form)
