"""Turn arguments into an exit code. Flags and help follow from the declarations.

An error is a line or two, and a traceback goes to a file. Each function imports what only it needs,
so that `--list` does not wait for the runtime.
"""

import re
import sys
from argparse import Action, ArgumentParser, ArgumentTypeError, BooleanOptionalAction, Namespace
from contextlib import suppress
from dataclasses import MISSING, dataclass
from functools import cache
from importlib import import_module
from typing import Any, Literal, get_args, get_origin

from agent import __version__
from agent.cli.actions import ACTIONS, overview, program
from agent.cli.process import Process, notify_of_bad_flags
from agent.cli.spans import exporting_spans
from agent.common.errors import WRONG_PLACE, Pause, UntrustedError, UsageError
from agent.common.text import printable
from agent.state import options as declared
from agent.state.options import GENERAL, RUNS, WORKERS, Option

LONGEST_RANGE = 100_000  # of --request
_LONG_RUNNING = (*RUNS, "chat", "worker")


def _request_numbers(text: str) -> int | set[int]:
    if text.isdecimal():
        return int(text)
    if not re.fullmatch(r"\d{1,9}(-\d{1,9})?(,\d{1,9}(-\d{1,9})?)*", text):
        raise ArgumentTypeError("it takes a number, or several as in 3-6,9")
    ends = [list(map(int, part.split("-"))) for part in text.split(",")]
    if not all(0 <= one[-1] - one[0] < LONGEST_RANGE for one in ends):
        raise ArgumentTypeError(f"a range goes upward, over {LONGEST_RANGE:,} numbers at most")
    return {number for one in ends for number in range(one[0], one[-1] + 1)}


class _ListOrSwitch(Action):
    """Collects the values of a flag. If it is never given one, it is True."""

    def __call__(self, _: Any, args: Namespace, values: Any, __: str | None = None) -> None:
        earlier = getattr(args, self.dest)
        setattr(args, self.dest, [*(earlier if isinstance(earlier, list) else ()), *values] or True)


@dataclass(init=False, repr=False, eq=False)
class _Flags:
    """These options are not keywords of `Agent`."""

    json: bool = GENERAL(False, help="print the result as JSON", actions=declared.EVERY_ACTION)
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
        parse=_request_numbers,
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


def dispatch(argv: list[str], process: Process) -> int:
    try:
        action, args = parse(argv)
    except SystemExit as ended:  # the help, or the fault, has been printed
        if ended.code:
            notify_of_bad_flags(argv)
        return 2 if ended.code else 0
    try:
        if action in _LONG_RUNNING:
            with exporting_spans():
                return _act_once_trusted(action, args, process)
        process.signals.exit_on_any()
        return _act_once_trusted(action, args, process)
    except UsageError as error:
        return _print_error(str(error), 2)
    except Pause as pause:
        return _print_error(str(pause), pause.exit_code)
    except OSError as error:
        code = 2 if error.errno in WRONG_PLACE else 75
        return _print_error(f"Cannot use {error.filename}: {error.strerror}.", code)
    except ModuleNotFoundError as error:
        return _print_error(f"{error}. Run: pip install -r requirements.txt", 2)
    except Exception as error:  # outside a run, so there is no agent's log to write to
        import tempfile
        import traceback

        with tempfile.NamedTemporaryFile("w", prefix="stayer-", suffix=".log", delete=False) as log:
            traceback.print_exc(file=log)
        return _print_error(f"A bug in Stayer: {error!r}. The traceback is in {log.name}.", 70)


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


def parse(argv: list[str]) -> tuple[str, Namespace]:
    """Return the action and the flags. Raise SystemExit after printing help or a fault."""
    if "--help" in argv or "-h" in argv:  # first, since beside it an action needs no operand
        print(_help(argv))
        sys.exit(0)
    parser = _new_parser("%(prog)s ACTION [OPTIONS]; --help lists them")
    parser.add_argument("--version", action="version", version=f"stayer {__version__}")
    for name in ACTIONS:
        _add_action(parser, name)
    for name in OPTIONS:
        _add_option(parser, name)
    args, unknown = parser.parse_known_args(argv)
    if unknown:
        from difflib import get_close_matches

        close = get_close_matches(unknown[0], map(flag, (*ACTIONS, *OPTIONS)), 1, cutoff=0.75)
        advice = f". Did you mean {close[0]}?" if close else ""
        parser.error(f"unrecognized arguments: {' '.join(unknown)}{advice}")
    actions = [name for name in ACTIONS if getattr(args, name) is not None]
    if actions == ["goal", "plan"] or (not actions and args.id):
        actions = ["plan"]
    if not actions:
        print(f"{overview()}\n\nError: no action is given, such as --goal.", file=sys.stderr)
        sys.exit(2)
    if len(actions) > 1:
        parser.error(f"one action per call: --{actions[0]} and --{actions[1]} do not go together")
    for name in (*ACTIONS, "dir", "mirror"):
        if isinstance(value := getattr(args, name), str) and not value.strip():
            parser.error(f"--{name} is empty")
    action = "preview" if args.resume and args.dry_run else actions[0]
    given = [name for name in OPTIONS if getattr(args, name) is not parser.get_default(name)]
    if fault := _bad_combination(action, given, args):
        parser.error(fault)
    return action, args


def _bad_combination(action: str, given: list[str], args: Namespace) -> str | None:
    for name in given:
        if action not in (fitting := OPTIONS[name].actions):
            written = flag(f"no_{name}" if getattr(args, name) is False else name)
            if action == "worker" and "goal" in fitting:
                return f"{written} does not go with --worker: give it with --queue"
            if action == "preview" and "resume" in fitting:
                return f"{written} does not go with --resume --dry-run, which runs nothing"
            others = ", ".join(flag(one) for one in fitting if one in ACTIONS)
            return f"{written} does not go with {flag(action)}: it goes with {others}"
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
    if action == "resume" and "--dry-run" in words:
        action, usage, text = "preview", f"{usage} --dry-run", "show what a resume would rerun"
    parser = _new_parser(f"{usage} [OPTIONS]", text)
    group_for, has_topics = cache(parser.add_argument_group), action in declared.RUNS_AND_CHAT
    for name, option in OPTIONS.items():
        if action in option.actions:
            _add_option(group_for(option.topic.title) if has_topics else parser, name)
    return parser.format_help().rstrip()


def _new_parser(usage: str, description: str | None = None) -> ArgumentParser:
    return ArgumentParser(program(), usage, description, allow_abbrev=False, add_help=False)


def _add_action(parser: ArgumentParser, name: str) -> None:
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
        form = {"action": BooleanOptionalAction if is_stored else "store_true"}
    elif option.is_list_or_switch:
        form |= {"action": _ListOrSwitch, "nargs": "*"}
    elif option.is_list:  # a shell's glob gives several paths at once
        form |= {"action": "extend", "nargs": "+" if option.path else 1}
    elif get_origin(option.kind) is Literal:
        form = {"metavar": "NAME", "choices": get_args(option.kind)}
    else:
        form["type"] = option.kind if option.kind in (int, float) else option.parse
    parser.add_argument(flag(name), help=help_of(option).replace("%", "%%"), **form)
    if option.is_list_or_switch:
        parser.add_argument(flag(f"no_{name}"), dest=name, action="store_const", const=False)


def _act_once_trusted(action: str, args: Namespace, process: Process) -> int:
    """Start the action again once an untrusted line is trusted; it has changed nothing yet."""
    while True:
        try:
            return _act(action, args, process)
        except UntrustedError as error:
            process.signals.exit_on_any()
            if not (args.trust or _is_trusted_at_the_terminal(error.lines)):
                raise
            if not error.trust():
                warning = "Warning: the config folder is not writable, so this holds once."
                print(warning, file=sys.stderr)


def _act(action: str, args: Namespace, process: Process) -> int:
    """Import the action's module, and call its `main` or its `do_<action>`."""
    if action in _LONG_RUNNING:
        module = import_module("agent.cli.chat" if action == "chat" else "agent.cli.run")
        return int(module.main(args, process))
    if action in declared.STEERING:
        return int(import_module("agent.cli.steer").main(action, args))
    is_revising = action in (*declared.REVISING, "forget")
    module = import_module("agent.cli.revise" if is_revising else "agent.cli.status")
    return getattr(module, f"do_{action}")(args) or 0


def _is_trusted_at_the_terminal(lines: str) -> bool:
    from agent.cli.terminal import confirm, is_interactive

    with suppress(UsageError):  # no answer came
        return is_interactive() and confirm(f"{lines}\nTrust these lines, now and in later runs?")
    return False


def _print_error(message: str, code: int) -> int:
    print(f"Error: {printable(message)}", file=sys.stderr)
    return code
