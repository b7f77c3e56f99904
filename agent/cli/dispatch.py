"""From arguments to an exit code. An error is a line or two, and a traceback goes to a file."""

import sys
import tempfile
import traceback
from argparse import Namespace
from importlib import import_module

from agent.cli.notify import notify_of_bad_flags
from agent.cli.parser import parse
from agent.cli.process.exit import Exit
from agent.cli.process.signals import Signals
from agent.cli.process.tracing import exporting_spans
from agent.errors import WRONG_PLACE, Pause, UntrustedError, UsageError
from agent.state.options import RUNS


def dispatch(argv: list[str], signals: Signals, exit: Exit) -> int:
    try:
        action, args = parse(argv)
    except SystemExit as ended:  # argparse has printed the help, or the fault
        if ended.code:
            notify_of_bad_flags(argv)
        return 2 if ended.code else 0
    try:
        return _act(action, args, signals, exit)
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
        with tempfile.NamedTemporaryFile("w", prefix="stayer-", suffix=".log", delete=False) as log:
            traceback.print_exc(file=log)
        return _print_error(f"A bug in Stayer: {error!r}. The traceback is in {log.name}.", 70)


def _act(action: str, args: Namespace, signals: Signals, exit: Exit) -> int:
    # Only the action's own module is imported: --list should not wait for the run's libraries.
    if action == "preview":
        action = "resume"
    elif action in RUNS:
        action = "queue" if args.queue else "run"
    if action in ("run", "chat"):
        from agent import Agent

        Agent.serve_one_user()
    if action in ("run", "queue", "worker", "chat"):
        with exporting_spans():
            return _asking_for_trust(action, args, signals, (signals, exit))
    signals.exit_on_any()
    return _asking_for_trust(action, args, signals, ())


def _asking_for_trust(
    action: str, args: Namespace, signals: Signals, more: tuple[object, ...]
) -> int:
    """An action that meets an untrusted line has changed nothing, so it can start again."""
    while True:
        try:
            return int(import_module(f"agent.cli.{action}").main(args, *more))
        except UntrustedError as error:
            from agent.cli.trust import gains_trust

            signals.exit_on_any()
            if not gains_trust(error, has_flag=args.trust):
                raise


def _print_error(message: str, code: int) -> int:
    from agent.state.clean import printable  # which --help should not wait for

    print(f"Error: {printable(message)}", file=sys.stderr)
    return code
