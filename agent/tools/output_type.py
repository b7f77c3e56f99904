"""The shape of an agent's typed result: a Python type, or a JSON Schema alone."""

import json
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from itertools import islice
from typing import Any

from pydantic import PydanticUserError, TypeAdapter, ValidationError

from agent.errors import UsageError, explain
from agent.llm.schemas import external
from agent.state.clean import one_line
from agent.state.json_schema import Schema
from agent.tools.arguments import corrected
from agent.tools.containment import contained, describe
from agent.tools.declare import Tool
from agent.tools.plain_schema import Inliner


class OutputType:
    """Making one is slow, so do it in a thread. Raises UsageError for a shape it cannot use."""

    def __init__(self, schema: Schema, adapter: TypeAdapter[Any] | None = None) -> None:
        self.schema, self._adapter = schema, adapter
        inliner = Inliner(schema, "result")
        result = inliner.whole()
        if inliner.unresolved:
            raise _unusable(f"{inliner.unresolved[0]} is not defined in it, and nothing is fetched")
        self._parameters: Schema = {
            "type": "object",
            "properties": {"result": result},
            "required": ["result"],
        }
        if "$defs" in result:
            self._parameters["$defs"] = result.pop("$defs")

    @classmethod
    def of_type(cls, kind: Any) -> "OutputType":
        try:
            if isinstance(kind, str | dict):
                raise TypeError("it is no type. For a JSON Schema, use output_schema")
            adapter: TypeAdapter[Any] = TypeAdapter(kind)
            return cls(adapter.json_schema(), adapter)
        except (PydanticUserError, NameError, TypeError) as error:
            raise UsageError(f"Cannot use output_type: {str(error).splitlines()[0]}") from None

    @classmethod
    def of_schema(cls, schema: Schema) -> "OutputType":
        from jsonschema import SchemaError

        try:
            _validator_for(schema).check_schema(schema)
        except SchemaError as error:
            raise _unusable(_fault(error)) from None
        return cls(schema)

    def offered_in(self, tool: Tool) -> Tool:
        """Give mark_task_complete, as the last task is offered it, a result of this shape."""
        description = f"{tool.spec['description']} It must have the shape that is given here."
        spec = external(tool.spec | {"parameters": self._parameters})
        properties = tool.properties | self._parameters["properties"]
        return replace(tool, spec=spec).offering(properties, description=description)

    def accepted(self, result: object) -> str:
        """Return the result as JSON, or raise ValueError with what is wrong with it."""
        try:
            value = self.parse(text := json.dumps(result, ensure_ascii=False))
        except ValueError:
            meant = corrected({"result": result}, self._parameters)["result"]
            value = self.parse(text := json.dumps(meant, ensure_ascii=False))
        if self._adapter:  # with its defaults, which a factory would make anew at each restart
            with suppress(Exception):
                whole = self._adapter.dump_json(
                    value, by_alias=True, round_trip=True, warnings=False
                ).decode()
                text = whole if self.parse(whole) == value else text
        return text

    def parse(self, text: str) -> Any:
        if not self._adapter:
            return self._checked(json.loads(text))
        try:
            with contained():  # a validator is the user's code
                return self._adapter.validate_json(text)
        except ValidationError as error:
            raise ValueError(explain(error)) from None
        except Exception as error:
            raise ValueError(describe(error)) from None

    def _checked(self, value: object) -> object:
        if faults := list(map(_fault, islice(self._validator.iter_errors(value), 5))):
            raise ValueError("; ".join(faults))
        return value

    @cached_property
    def _validator(self) -> Any:
        from referencing import Registry

        kind = _validator_for(self.schema)
        return kind(self.schema, registry=Registry(), format_checker=kind.FORMAT_CHECKER)


def _validator_for(schema: Schema) -> Any:
    from jsonschema import Draft202012Validator, validators

    named = schema if isinstance(schema.get("$schema"), str) else {}
    return validators.validator_for(named, Draft202012Validator)


def _fault(error: Any) -> str:
    return f"{error.json_path}: {one_line(error.message, 300)}"


def _unusable(fault: str) -> UsageError:
    return UsageError(f"--output-schema is not a usable JSON Schema: {fault}.")
