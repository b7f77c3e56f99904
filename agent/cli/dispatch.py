"""From arguments to an exit code. Only a bug of ours is ever more than a line or two."""

import sys
import tempfile
import traceback
from argparse import ArgumentError, ArgumentParser, Namespace
from contextlib import suppress

from agent.cli.parser import RUNS, parse
from agent.cli.signals import Signals
from agent.errors import WRONG_PLACE, Pause, UsageError


def dispatch(argv: list[str], signals: Signals) -> int:
    try:
        action, args = parse(argv)
    except SystemExit as exit:  # argparse has printed the help, or the fault
        if exit.code:
            _notify_of_bad_flags(argv)
        return 2 if exit.code else 0
    try:
        return _act(action, args, signals)
    except UsageError as error:
        return _complain(str(error), 2)
    except Pause as pause:
        return _complain(str(pause), pause.exit_code)
    except OSError as error:
        code = 2 if error.errno in WRONG_PLACE else 75
        return _complain(f"Cannot use {error.filename}: {error.strerror}.", code)
    except ModuleNotFoundError as error:
        return _complain(f"{error}. Run: pip install -r requirements.txt", 2)
    except Exception as error:  # outside a run, so there is no agent's log to write to
        with tempfile.NamedTemporaryFile("w", prefix="stayer-", suffix=".log", delete=False) as log:
            traceback.print_exc(file=log)
        return _complain(f"A bug in Stayer: {error!r}. The traceback is in {log.name}.", 70)


def _act(action: str, args: Namespace, signals: Signals) -> int:
    # Each action imports just what it needs: --list should not wait for the run's libraries.
    if action in RUNS and not args.dry_run:
        from agent.cli.running import run

        return run(args, signals)
    if action == "chat":
        from agent.cli.chatting import Chat

        return Chat(args).run(signals)
    signals.exit_on_any()
    if action in ("memory", "forget"):
        from agent.cli.remembering import forget, show_memory

        return show_memory(args) if action == "memory" else forget(args)
    if action in ("list", "health"):
        from agent.cli.listing import show_health, show_list

        return show_list(args) if action == "list" else show_health(args)
    if action == "show":
        from agent.cli.showing import show

        return show(args)
    if action in ("follow", "report"):
        from agent.cli.watching import follow, report

        return follow(args) if action == "follow" else report(args)
    if action in ("redo", "resume"):
        from agent.cli.redoing import preview, redo

        return redo(args) if action == "redo" else preview(args)
    if action in ("fork", "delete", "prune"):
        from agent.cli.managing import fork, remove

        return fork(args) if action == "fork" else remove(action, args)
    from agent.cli.reaching import reach

    return reach(action, args)


def _notify_of_bad_flags(argv: list[str]) -> None:
    """For a call that nobody watches. The fault is not quoted, since it may hold a secret."""
    if sys.stderr.isatty():
        return
    lenient = ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    for flags in ("--goal -g", "--plan", "--resume -r", "--id", "--health"):
        lenient.add_argument(*flags.split(), nargs="?", const=True)
    for flag in ("--dir", "--notify"):
        lenient.add_argument(flag, nargs="?")
    with suppress(ArgumentError, ModuleNotFoundError):
        args = lenient.parse_known_args(argv)[0]
        if args.goal or args.plan or args.resume or args.id or args.health:
            from agent.api.notify_failure import FailureNotifier, name_of

            failures = FailureNotifier(args.notify, args.dir, name_of(args.id, args.resume))
            detail = "Its command line is not valid. Run it by hand to see why."
            failures.send("could not run", detail, lambda text: print(text, file=sys.stderr))


def _complain(message: str, code: int) -> int:
    from agent.state.clean import printable  # which --help should not wait for

    print(f"Error: {printable(message)}", file=sys.stderr)
    return code
