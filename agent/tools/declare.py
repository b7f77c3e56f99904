"""Declare a tool, check its arguments, and turn what it returns or raises into text.

A tool is declared once: its signature gives the schema, and its docstring the description.
"""

import inspect
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, Generic, get_args, get_origin, get_type_hints, overload

from pydantic import BaseModel, ConfigDict, Field, PydanticUserError, create_model
from pydantic.fields import FieldInfo
from pydantic_core import to_jsonable_python
from typing_extensions import TypeVar

from agent.common.containment import contained, describe
from agent.common.errors import UsageError
from agent.common.redaction import Redactor
from agent.common.text import as_text
from agent.llm.schemas import external
from agent.state.task import Task
from agent.tools.schemas import corrected, plain_schema, types_only

F = TypeVar("F", bound=Callable[..., Any])
Deps = TypeVar("Deps", default=Any)
Functions = tuple[Callable[..., object], ...]
TOOL_NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")
_FLAGS = "__stayer_tool__"
_ARGUMENTS = ConfigDict(extra="forbid", coerce_numbers_to_str=True)
_FOR_A_REVIEW = frozenset(
    "read_file list_files search_files view_image search_history get_progress recall_finding "
    "run_command check_command stop_command add_task remember_finding forget_finding ask_user "
    "notify_user mark_task_complete mark_task_failed".split()
)
_BY_ROLE: dict[str | None, frozenset[str]] = {
    "review": _FOR_A_REVIEW | {"reject_work"},
    "output": _FOR_A_REVIEW - {"add_task", "run_command", "check_command", "stop_command"},
}
# A turn of a chat has no plan to change, and its reply is its way to ask or tell the user.
FOR_A_CHAT = frozenset(
    "read_file list_files search_files view_image write_file edit_file search_history "
    "run_command check_command stop_command".split()
)
# Calls that were cancelled, and whose threads or processes may run on for ever.
cut_off: set[object] = set()


class Injected:
    """A parameter of such a type is filled in by the runner, and the model never sees it."""


@dataclass(frozen=True)
class ToolContext(Injected, Generic[Deps]):
    """Give a tool a parameter of this type to learn where and for whom it runs."""

    workspace: Path
    user: str
    idempotency_key: str  # the same when this call runs again after a crash
    deps: Deps = None  # type: ignore[assignment]  # what the agent was given as `deps`


class CutOffError(Exception):
    """The other side went away in mid-call, and may or may not have acted."""


@dataclass(frozen=True)
class Tool:
    name: str
    function: Callable[..., Any]
    arguments: type[BaseModel] | None  # None where a server checks them
    injected: dict[str, type]
    spec: dict[str, Any]
    repeatable: bool = False
    approval: bool = False
    is_built_in: bool = False
    inline: bool = False  # it only returns what is to happen, so it cannot be cut off

    @classmethod
    def of(
        cls, function: Callable[..., Any], *, is_built_in: bool = False, inline: bool = False
    ) -> "Tool":
        name = getattr(function, "__name__", repr(function))
        try:
            if not TOOL_NAME.fullmatch(name):
                raise TypeError("a name is 1 to 64 ASCII letters, digits and underscores")
            arguments, injected = _parameters(name, function)
            schema = arguments.model_json_schema()
            parameters = types_only(schema) if is_built_in else plain_schema(schema, name)
        except (PydanticUserError, NameError, TypeError) as error:
            raise UsageError(f"Cannot use {name} as a tool: {str(error).splitlines()[0]}") from None
        description = inspect.getdoc(function) or name.replace("_", " ")
        spec = {"name": name, "description": description, "parameters": parameters}
        spec = spec if is_built_in else external(spec)
        flags = getattr(function, _FLAGS, {}) | {"is_built_in": is_built_in, "inline": inline}
        return cls(name, function, arguments, injected, spec, **flags)

    @property
    def properties(self) -> dict[str, Any]:
        return dict(self.spec["parameters"]["properties"])

    def offering(self, properties: dict[str, Any], **spec: str) -> "Tool":
        """Return the same tool, described to the model with these arguments."""
        parameters = self.spec["parameters"] | {"properties": properties}
        return replace(self, spec=self.spec | spec | {"parameters": parameters})

    def can_repeat(self, arguments: dict[str, Any]) -> bool:
        """Return whether a call that was cut off may run again, as one that appends may not."""
        appends = self.is_built_in and arguments.get("append") not in (None, False, "", "false")
        return self.repeatable and not appends

    def accepts(self, arguments: dict[str, Any]) -> bool:
        try:
            self.validate(arguments)
        except Exception:
            return False
        return True

    def validate(self, arguments: dict[str, Any]) -> dict[str, Any]:
        if self.arguments is None:
            return corrected(arguments, self.spec["parameters"])
        if self.is_built_in:  # a model that fills in every argument gives "" or 0 for "none"
            unset = (name for name, value in arguments.items() if value in ("", 0))
            fields = {one.alias: one for one in self.arguments.model_fields.values()}
            empty = {name for name in unset if name in fields and _can_be_unset(fields[name])}
            arguments = {name: one for name, one in arguments.items() if name not in empty}
        try:  # as given first, since a validator may take more than the schema says
            with contained():
                valid = self.arguments.model_validate(arguments)
        except Exception:
            if (meant := corrected(arguments, self.spec["parameters"])) == arguments:
                raise
            with contained():  # a validator is the user's code
                valid = self.arguments.model_validate(meant)
        return {name.removeprefix("arg_"): value for name, value in vars(valid).items()}


@overload
def tool(function: F, /) -> F: ...
@overload
def tool(*, repeatable: bool = False, approval: bool = False) -> Callable[[F], F]: ...
def tool(
    function: F | None = None, /, *, repeatable: bool = False, approval: bool = False
) -> F | Callable[[F], F]:
    """Offer a function, sync or async, to the model. It stays an ordinary function.

    `repeatable` says that it is safe to run again after a crash; `approval` asks a person first.
    """

    def mark(function: F) -> F:
        setattr(function, _FLAGS, {"repeatable": repeatable, "approval": approval})
        return function

    return mark(function) if function else mark


def is_declared(value: object) -> bool:
    return callable(value) and isinstance(getattr(value, _FLAGS, None), dict)


@contained()  # a generator, a serializer or `__str__` is the user's code too
def result_text(result: object, redactor: Redactor) -> str:
    if isinstance(result, str):
        return result
    if result is None:
        return "Done."
    value = redactor.value(result.model_dump() if isinstance(result, BaseModel) else result)
    try:
        value = to_jsonable_python(value, fallback=_json_fallback, inf_nan_mode="strings")
    except ValueError:
        value = _json_fallback(value)
    return as_text(value)


def error_text(error: BaseException) -> str:
    return f"Error: {describe(error)}"


def tools_for(task: Task, tools: Mapping[str, Tool]) -> Mapping[str, Tool]:
    """Pick the tools that a task may call. A review gets no user's tool, since any may write."""
    if not (names := _BY_ROLE.get(task.definition.role)):
        return tools
    return {name: tool for name, tool in tools.items() if name in names and tool.is_built_in}


def _can_be_unset(field: FieldInfo) -> bool:
    return not field.is_required() and field.default is not True


def _parameters(name: str, function: Callable[..., Any]) -> tuple[type[BaseModel], dict[str, type]]:
    hints = get_type_hints(function, include_extras=True)
    fields: dict[str, Any] = {}
    injected = {}
    for parameter in inspect.signature(function).parameters.values():
        hint = hints.get(parameter.name, Any)
        if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            raise TypeError(f"the parameter {parameter} cannot be given by name")
        # Also of `ToolContext[Deps] | None`.
        parts = (get_origin(one) or one for one in (hint, *get_args(hint)))
        kinds = filter(inspect.isclass, parts)
        if kind := next((one for one in kinds if issubclass(one, Injected)), None):
            injected[parameter.name] = kind
        else:  # under an alias, since pydantic keeps names such as `schema` for itself
            default = ... if parameter.default is parameter.empty else parameter.default
            aliased = Annotated[hint, Field(alias=parameter.name)]  # type: ignore[valid-type]
            fields[f"arg_{parameter.name}"] = (aliased, default)
    return create_model(name, __config__=_ARGUMENTS, **fields), injected


def _json_fallback(value: Any) -> object:
    with suppress(Exception):
        return value.tolist()  # NumPy and similar arrays
    with suppress(Exception):
        return str(value)
    return object.__repr__(value)
