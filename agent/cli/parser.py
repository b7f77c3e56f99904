"""The flags, their checks and the help of each action, which all follow from the declarations."""

import argparse
import sys
from dataclasses import MISSING, dataclass
from typing import Any, Literal, get_args, get_origin

from agent import __version__
from agent.cli.overview import ACTIONS, overview, program
from agent.state import options as declared
from agent.state.options import EVERY_ACTION, GENERAL, RUNS, WORKERS, Option, Topic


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
        print(_help(argv))
        sys.exit(0)
    parser = _new_parser("%(prog)s ACTION [OPTIONS]; --help lists them")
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
        print(overview(), file=sys.stderr)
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


def _help(argv: list[str]) -> str:
    """Return all the options of the action that is named, or else the overview."""
    words = {word.partition("=")[0] for word in argv}
    action = next((name for name, one in ACTIONS.items() if words & {flag(name), one.short}), None)
    if action is None:
        return overview()
    operands, text, _ = ACTIONS[action]
    usage = f"%(prog)s {flag(action)} {operands}".rstrip()
    parser = _new_parser(f"{usage} [OPTIONS]", text)
    topics: dict[Topic, list[str]] = {}
    for name, option in OPTIONS.items():
        if action in option.actions:
            topics.setdefault(option.topic, []).append(name)
    for topic, names in topics.items():
        group = parser.add_argument_group(topic.title)
        for name in names:
            _add_option(group, name)
    return parser.format_help().rstrip()


def _new_parser(usage: str, description: str | None = None) -> argparse.ArgumentParser:
    return argparse.ArgumentParser(
        program(), usage, description, allow_abbrev=False, add_help=False
    )


def _add_action(parser: argparse.ArgumentParser, name: str) -> None:
    operands, _, short = ACTIONS[name]
    form: dict[str, Any] = {}
    if not operands:
        form = {"action": "store_const", "const": True}
    elif " " in operands:
        form = {"nargs": "+" if "[" in operands else 2}
    elif "[" in operands:
        form = {"nargs": "?", "const": True}
    parser.add_argument(*filter(None, (short, flag(name))), **form)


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
