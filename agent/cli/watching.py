"""--follow and --report."""

import sys
from argparse import Namespace
from datetime import UTC, datetime

from agent.cli.progress import Progress
from agent.cli.showing import find, heading, needs
from agent.cli.streams import has_failed
from agent.cli.terminal import Terminal
from agent.cli.text import print_json
from agent.fs import Disk
from agent.store.catalog import must_load
from agent.store.tail import tail
from agent.views.overview import overview


def follow(args: Namespace) -> int:
    home, loaded = find(args, args.follow)
    out, state = Terminal(sys.stderr if args.json else sys.stdout), loaded.state
    progress = Progress(out, lambda: state, args, following=True)
    heading(out, before := overview(home, loaded))
    if before["reason"] is None:
        progress.continuing(state)
        needs(out, before, args)
    for event, state in tail(home, loaded):  # noqa: B007
        if args.json:
            print(event.model_dump_json(), flush=True)
        else:
            progress(event)
        if has_failed(sys.stdout):  # as in `--follow | head`
            return 0
    after = overview(home, must_load(home))
    out.say((f"It is not running: {after['status']}.", "bold"))
    needs(out, after, args)
    return 0


def report(args: Namespace) -> int:
    from agent.views.page import write_page

    home, loaded = find(args, args.report)
    path = write_page(home, loaded, Disk(), datetime.now(UTC))
    print_json({"id": home.id, "path": path}) if args.json else Terminal(sys.stdout).say(str(path))
    return 0
