"""Text from models, tools and files stays text: no escape code in it reaches the terminal."""

import inspect
import json
import re
import shlex
from argparse import Namespace
from collections.abc import Callable
from typing import Any

from agent.cli.parser import program

# Control characters, marks that reorder a line, and halves of characters.
_ACTIVE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Shown and not dropped, so that a command put up for approval hides nothing."""
    return _ACTIVE.sub(lambda found: ascii(found[0])[1:-1], text.replace("\r\n", "\n"))


def command(args: Namespace, *words: str) -> str:
    where = ("--dir", args.dir) if args.dir else ()
    return f"{program()} {shlex.join((*words, *where))}"


def keywords_for(function: Callable[..., object], args: Namespace) -> dict[str, Any]:
    """The flags that were given, and that the function takes."""
    taken = inspect.signature(function).parameters
    return {
        name: value for name, value in vars(args).items() if name in taken and value is not None
    }


def print_json(value: object, indent: int | None = 2) -> None:
    def plain(odd: object) -> str:
        return getattr(odd, "isoformat", odd.__str__)()

    print(json.dumps(value, indent=indent, default=plain), flush=True)
