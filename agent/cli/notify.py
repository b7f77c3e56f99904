"""--notify, for a call that fails before it has an `Agent`. An `Agent` sends its own."""

import sys
from argparse import ArgumentError, ArgumentParser, Namespace
from contextlib import suppress
from functools import partial

from agent.errors import UsageError


def notify_of_bad_flags(argv: list[str]) -> None:
    """For a call that nobody watches. The fault is not quoted, since it may hold a secret."""
    if sys.stderr.isatty():
        return
    lenient = ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    for flags in ("--goal -g", "--plan", "--resume -r", "--id", "--health", "--worker"):
        lenient.add_argument(*flags.split(), nargs="?", const=True)
    for flag in ("--dir", "--notify"):
        lenient.add_argument(flag, nargs="?")
    with suppress(ArgumentError, ModuleNotFoundError):
        args = lenient.parse_known_args(argv)[0]
        if args.goal or args.plan or args.resume or args.id or args.health or args.worker:
            error = UsageError("Its command line is not valid. Run it by hand to see why.")
            notify_failure(error, args)


def notify_failure(error: Exception, args: Namespace) -> None:
    from agent import Agent  # which --help should not wait for

    name = next((name for name in (args.id, args.resume) if isinstance(name, str)), None)
    on_notice = partial(print, file=sys.stderr)
    Agent.notify_failure(error, name=name, dir=args.dir, notify=args.notify, on_notice=on_notice)
