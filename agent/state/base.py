"""The base of every stored value. Pydantic is imported late, since `--help` reads the options."""

from collections.abc import Callable
from functools import cache
from typing import TYPE_CHECKING, Any, ClassVar, Self

if TYPE_CHECKING:
    from pydantic import ConfigDict, TypeAdapter

FORMAT_VERSION = 3
STRICT: "ConfigDict" = {"extra": "forbid", "allow_inf_nan": False}


class Frozen:
    """Stored values are frozen dataclasses, so that mypy checks each `replace`.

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


def _new_adapter(cls: Any) -> "TypeAdapter[Any]":
    from pydantic import TypeAdapter

    return TypeAdapter(cls)


_adapter: Callable[[Any], "TypeAdapter[Any]"] = cache(_new_adapter)
