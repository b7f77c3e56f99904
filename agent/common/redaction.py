"""Redact values as they enter, so that whatever is written can be read back and sent again."""

import json
import math
import re
from collections.abc import Mapping
from typing import Any, Protocol, Self, TypeVar

from agent.common import secret_shapes
from agent.common.secret_shapes import REDACTED as REDACTED

MAX_DEPTH = 40
_SURROGATE = re.compile("[\ud800-\udfff]")


class _Dumpable(Protocol):
    def model_dump(self) -> dict[str, Any]: ...

    @classmethod
    def model_validate(cls, data: Any, /) -> Self: ...


M = TypeVar("M", bound=_Dumpable)


class Redactor:
    """Takes out lone surrogates, non-finite numbers, deep nesting and secrets."""

    def __init__(self, secrets: Mapping[str, str] | None = None) -> None:
        """Start with `secrets`, which maps each secret to the name of its variable.

        Unless it is None, whatever has the shape of a secret is taken out too.
        """
        self._by_shape = secrets is not None
        self.secrets: list[str] = []
        self._names: dict[str, str] = {}
        self._exempt: set[str] = set()
        self._exempt_shapes: set[str] = set()
        self.learn_all(secrets or {})

    def learn(self, secret: str, name: str = "a key") -> None:
        self.learn_all({secret: name})

    def learn_all(self, secrets: Mapping[str, str]) -> None:
        for secret, name in secrets.items():
            self._names |= dict.fromkeys((secret, json.dumps(secret)[1:-1]), name)
        # Longest first: one secret may hold another.
        self.secrets = sorted(self._names.keys() - self._exempt, key=len, reverse=True)

    def exempt_those_in(self, text: str) -> None:
        self._exempt |= {secret for secret in self.secrets if secret in text}
        self.learn_all({})
        self.exempt_shapes_in(text)

    def exempt_shapes_in(self, text: str) -> None:
        self._exempt_shapes |= {text[start:end] for start, end, _ in self.shapes_in(text)}

    def shapes_in(self, text: str) -> list[secret_shapes.Secret]:
        return secret_shapes.find(text, self._exempt_shapes) if self._by_shape else []

    def stream(self) -> secret_shapes.Stream:
        return secret_shapes.Stream(self._exempt_shapes)

    def without_shapes(self) -> "Redactor":
        """Return a copy that takes out only the secrets whose values are known."""
        known = Redactor()
        known.secrets, known._names = self.secrets, self._names
        return known

    @property
    def exempt(self) -> list[str]:
        return sorted({self._names[secret] for secret in self._exempt})

    def secret_in(self, data: str | bytes, *, by_shape: bool = False) -> str | None:
        """Describe the first secret in the data, without giving its value."""
        for secret in self.secrets:
            if secret in data if isinstance(data, str) else secret.encode(errors="replace") in data:
                return f"a secret ({self._names[secret]})"
        if not by_shape:
            return None
        text = data if isinstance(data, str) else data.decode("latin-1")
        return next((kind for _, _, kind in self.shapes_in(text)), None)

    def by_shape(self, text: str, after: str = "") -> str:
        """Redact only by shape, which keeps every line. `after` is the text that came before."""
        if not self._by_shape:
            return text
        after = after[-secret_shapes.REACH :]
        return secret_shapes.redact(after + text, self._exempt_shapes, len(after))

    def text(self, text: str) -> str:
        for secret in self.secrets:
            text = text.replace(secret, REDACTED)
        text = self.by_shape(text)
        return text if text.isascii() else _SURROGATE.sub("\ufffd", text)

    def value(self, value: object, depth: int = MAX_DEPTH) -> Any:
        match value:
            case str():
                return self.text(value)
            case bytes() | bytearray():
                return self.text(value.decode(errors="replace"))
            case float() if not math.isfinite(value):
                return str(value)
            case int() if value.bit_length() > 1000:  # JSON readers refuse very long numbers
                return hex(value)
            case dict() | list() | tuple() if depth == 0:
                return "[nested too deeply]"
            case dict():
                return {self.text(str(k)): self.value(v, depth - 1) for k, v in value.items()}
            case list() | tuple():
                return [self.value(item, depth - 1) for item in value]
        return value

    def model(self, model: M, **changes: object) -> M:
        # Twice the depth, so that a clean value passes unchanged wherever a model holds it.
        data = self.value(model.model_dump(), 2 * MAX_DEPTH)
        return model.model_validate(data | changes)
