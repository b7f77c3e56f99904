"""The footing of everything that is stored."""

from typing import Any, Self

from pydantic import BaseModel, ConfigDict

FORMAT_VERSION = 2  # version 1 reads as it is: each field that 2 adds has a default


class Frozen(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)

    def but(self, **changes: Any) -> Self:
        return self.model_copy(update=changes)
