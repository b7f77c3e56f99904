"""From arguments to an exit code. An error is a line or two, and a traceback goes to a file.

Each function imports what only it needs, so that `--list` does not wait for the runtime.
"""

import sys
from argparse import Namespace

from agent.cli.notify import notify_of_bad_flags
from agent.cli.parser import parse
from agent.cli.process.exit import Exit
from agent.cli.process.signals import Signals
from agent.errors import WRONG_PLACE, Pause, UntrustedError, UsageError
from agent.state.options import REVISING, RUNS_AND_CHAT, STEERING


def dispatch(argv: list[str], signals: Signals, exit: Exit) -> int:
    try:
        action, args = parse(argv)
    except SystemExit as ended:  # the help, or the fault, has been printed
        if ended.code:
            notify_of_bad_flags(argv)
        return 2 if ended.code else 0
    try:
        if action in (*RUNS_AND_CHAT, "worker"):
            from agent.cli.process.tracing import exporting_spans

            with exporting_spans():
                return _act_once_trusted(action, args, signals, exit)
        signals.exit_on_any()
        return _act_once_trusted(action, args, signals, exit)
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


def _act(action: str, args: Namespace, signals: Signals, exit: Exit) -> int:
    from agent import Agent

    if action in RUNS_AND_CHAT and not args.queue:
        Agent.serve_one_user()
    if action == "chat":
        from agent.cli import chat

        return chat.main(args, signals, exit)
    if action in (*RUNS_AND_CHAT, "worker"):
        from agent.cli import run

        return run.main(args, signals, exit)
    if action == "show":
        from agent.cli import show

        return show.main(args)
    if action in STEERING:
        from agent.cli import steer

        return steer.main(action, args)
    if action in (*REVISING, "forget"):
        from agent.cli.revise import ACTIONS
    else:
        from agent.cli.status import ACTIONS
    return ACTIONS[action](args) or 0


def _act_once_trusted(action: str, args: Namespace, signals: Signals, exit: Exit) -> int:
    """An action that meets an untrusted line has changed nothing, so it can start again."""
    while True:
        try:
            return _act(action, args, signals, exit)
        except UntrustedError as error:
            signals.exit_on_any()
            if not (args.trust or _is_trusted_at_the_terminal(error.lines)):
                raise
            if not error.trust():
                warning = "Warning: the config folder is not writable, so this holds once."
                print(warning, file=sys.stderr)


def _is_trusted_at_the_terminal(lines: str) -> bool:
    from agent.cli.printing.prompt import is_interactive
    from agent.state.clean import printable

    if not is_interactive():
        return False
    question = "Trust these lines, now and in later runs? [y/N] "
    print(f"{printable(lines)}\n{question}", end="", file=sys.stderr, flush=True)
    return sys.stdin.readline().strip().lower() in ("y", "yes")


def _print_error(message: str, code: int) -> int:
    from agent.state.clean import printable

    print(f"Error: {printable(message)}", file=sys.stderr)
    return code
