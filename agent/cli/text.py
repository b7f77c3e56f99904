"""Flags in, and suggested commands and JSON out."""

import inspect
import json
import shlex
from argparse import Namespace
from collections.abc import Callable
from typing import Any

from agent.cli.parser import program


def command(args: Namespace, *words: str) -> str:
    where = ("--dir", args.dir) if args.dir else ()
    return f"{program()} {shlex.join((*words, *where))}"


def subject(question: str) -> str:
    """What a request is about, without the words that ask."""
    return question.partition("?\n")[2] or question


def keywords_for(function: Callable[..., object], args: Namespace) -> dict[str, Any]:
    """The flags that were given, and that the function takes."""
    taken = inspect.signature(function).parameters
    return {
        name: value for name, value in vars(args).items() if name in taken and value is not None
    }


def as_json(value: object, indent: int | None = None) -> str:
    return json.dumps(value, indent=indent, default=lambda v: getattr(v, "isoformat", v.__str__)())


def print_json(value: object, indent: int | None = 2) -> None:
    print(as_json(value, indent), flush=True)
