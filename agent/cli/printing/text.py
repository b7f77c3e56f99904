"""Flags in, and suggested commands and JSON out."""

import inspect
import json
import shlex
import textwrap
from argparse import Namespace
from collections.abc import Callable
from datetime import datetime
from itertools import islice
from typing import Any, TextIO

from agent.cli.overview import program
from agent.state.options import STEERING


def command(args: Namespace, *words: str) -> str:
    """With the flags that say where the agent is: under Temporal, it may have no copy here."""
    action, where = words[0].removeprefix("--"), {"--dir": args.dir}
    if args.temporal not in (None, "off"):
        if action in ("queue", "show", *STEERING):
            where["--temporal"] = args.temporal
        if "--temporal" in where or action == "resume":
            where["--mirror"] = args.mirror
    flags = (word for flag, value in where.items() if value for word in (flag, value))
    return f"{program()} {shlex.join((*words, *flags))}"


def hanging(text: str) -> str:
    """Its later lines are indented, so that none passes for one of ours."""
    return textwrap.indent(text, "    ").strip()


def keywords_for(function: Callable[..., object], args: Namespace) -> dict[str, Any]:
    """The flags that were given, and that the function takes."""
    taken = inspect.signature(function).parameters
    return {
        name: value for name, value in vars(args).items() if name in taken and value is not None
    }


def print_json(value: object, indent: int | None = 2, file: TextIO | None = None) -> None:
    """In pieces: the whole text of a large sweep's tasks would take hundreds of megabytes."""
    pieces = json.JSONEncoder(indent=indent, default=_as_text).iterencode(value)
    while text := "".join(islice(pieces, 10_000)):
        print(text, end="", file=file)
    print(file=file, flush=True)


def as_json(value: object) -> str:
    return json.dumps(value, default=_as_text)


def _as_text(value: object) -> str:
    return value.isoformat() if isinstance(value, datetime) else str(value)
