"""Text from models, tools and files stays text: no escape code in it reaches the terminal."""

import json
import re
import shlex
from argparse import Namespace

from agent.cli.parser import program

# Control characters, marks that reorder a line, and halves of characters.
_ACTIVE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Shown and not dropped, so that a command put up for approval hides nothing."""
    return _ACTIVE.sub(lambda found: ascii(found[0])[1:-1], text.replace("\r\n", "\n"))


def command(args: Namespace, *words: str) -> str:
    where = ("--dir", args.dir) if args.dir else ()
    return f"{program()} {shlex.join((*words, *where))}"


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2, default=lambda v: getattr(v, "isoformat", v.__str__)()))
