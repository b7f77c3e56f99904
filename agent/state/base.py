"""Every stored value is a `Frozen`, and every stored format has a version.

Pydantic is imported late, since `--help` reads the options.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Self, dataclass_transform

from agent.common.errors import UsageError

if TYPE_CHECKING:
    from pydantic import ConfigDict, TypeAdapter

FORMAT_VERSION = 3
STRICT: "ConfigDict" = {"extra": "forbid", "allow_inf_nan": False}
_STATED = re.compile(rb'"format_version":\s*(\d{1,9})')


@dataclass_transform(frozen_default=True, kw_only_default=True, field_specifiers=(field,))
class _FrozenType(type):
    """This is a metaclass because `__init_subclass__` comes too late to give a class slots."""

    def __new__(cls, name: str, bases: Any, body: dict[str, Any], kw_only: bool = True) -> Any:
        made: Any = super().__new__(cls, name, bases, body)
        if "__slots__" in body:  # it is `Frozen` itself, or the copy that `dataclass` makes
            return made
        if not body["__module__"].startswith("agent.state."):  # it has its own `@dataclass`
            return made
        return dataclass(frozen=True, kw_only=kw_only, slots=True)(made)


class Frozen(metaclass=_FrozenType):
    """Each subclass is a frozen, keyword-only dataclass with slots, so mypy checks `replace`.

    Pydantic reads and writes them, and only `model_validate` checks the fields. The methods have
    pydantic's names, since users get these values inside events, which are pydantic models.
    """

    __slots__ = ()
    __pydantic_config__: ClassVar = STRICT

    @classmethod
    def model_validate(cls, data: object) -> Self:
        valid: Self = _adapter(cls).validate_python(data)
        return valid

    @classmethod
    def model_validate_json(cls, data: str | bytes) -> Self:
        valid: Self = _adapter(cls).validate_json(data)
        return valid

    def model_dump(self, **options: Any) -> dict[str, Any]:
        data: dict[str, Any] = _adapter(type(self)).dump_python(self, **options)
        return data

    def model_dump_json(self, **options: Any) -> str:
        return _adapter(type(self)).dump_json(self, **options).decode()


class CheckedBy:
    """In an annotation, this is pydantic's `AfterValidator`, but it does not import pydantic."""

    def __init__(self, check: Callable[[Any], object]) -> None:
        self._check = check

    def __get_pydantic_core_schema__(self, source: Any, handler: Any) -> Any:
        from pydantic import AfterValidator

        return AfterValidator(self._check).__get_pydantic_core_schema__(source, handler)


@cache
def _adapter(cls: Any) -> "TypeAdapter[Any]":
    from pydantic import TypeAdapter

    return TypeAdapter(cls)


def stated_version(data: bytes) -> int | None:
    """Read the version without parsing the rest, which a later format may write in any way."""
    found = _STATED.search(data, endpos=100)
    return int(found[1]) if found else None


def refuse_newer(version: object, path: Path) -> None:
    """Refuse a file that a later release wrote, so that it is left alone."""
    if isinstance(version, int | float) and version > FORMAT_VERSION:
        raise UsageError(
            f"{path} has format_version {version}, and this Stayer reads up to {FORMAT_VERSION}. "
            "Upgrade Stayer. Nothing was changed."
        )
