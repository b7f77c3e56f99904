"""The base of every stored value."""

from collections.abc import Callable
from functools import cache
from typing import Any, ClassVar, Self

from pydantic import ConfigDict, TypeAdapter

FORMAT_VERSION = 3
STRICT = ConfigDict(extra="forbid", allow_inf_nan=False)


class Frozen:
    """Of frozen dataclasses, so that mypy checks each `replace`. Pydantic reads and writes them.

    Only `model_validate` checks the fields. The methods have pydantic's names, since users get
    these values inside events, which are pydantic models.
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


_adapter: Callable[[Any], TypeAdapter[Any]] = cache(TypeAdapter)
