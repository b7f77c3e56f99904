"""Give the built-in tools their view of the run: stored outputs, the result's type, and masks.

The model is shown a mask in place of a secret, and a mask is never written back in its place.
"""

import hashlib
import json
import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice, product
from pathlib import Path
from typing import Any, BinaryIO

from pydantic import PydanticUserError, TypeAdapter, ValidationError

from agent.common.containment import contained, describe
from agent.common.errors import ToolError, UsageError, explain
from agent.common.fs import Disk
from agent.common.output import PREFIX, READABLE, excerpt, open_output
from agent.common.redaction import REDACTED, Redactor
from agent.common.text import one_line
from agent.llm.schemas import Schema, external
from agent.state.events import Event
from agent.state.model import AgentState
from agent.state.task import Task
from agent.tools.declare import Injected, Tool
from agent.tools.schemas import Inliner, corrected
from agent.workspace.access import Workspace

EXCERPT = 12_000
IMAGE = re.compile(r"outputs/\w+\.(?:png|jpeg|pdf)")
STARS = "\n[A secret is shown as stars. The file has its real value, which edit_file keeps.]"
_CHUNK = 1_000_000
_MASK = re.compile(rf"{re.escape(REDACTED)}|\*{{4,}}")
_LAST_WORD = re.compile(r"\w+(?=\W*\Z)")
_ESCAPE = re.compile(r"\\[nr]")
_MaskPlace = tuple[str, str]  # the last word before a mask on its line, and the mask


class Excerpt(str):
    """Marks a result that has been cut to size already."""


class Outputs:
    """Stores large values in the agent's folder. The model gets an excerpt, and can read on."""

    def __init__(self, folder: Path, disk: Disk, redactor: Redactor) -> None:
        self._folder, self._disk, self._redactor = folder, disk, redactor
        self.limit = EXCERPT  # until it is fitted to the model's window

    def clip(self, text: str) -> str:
        limit = self.limit
        if len(text) <= limit:
            return self._redactor.text(text)
        name = self.save(text, ".txt")
        with self.open(name) as file:
            return excerpt(file, name, limit)

    def save(self, text: str, suffix: str) -> str:
        name = f"outputs/{os.urandom(6).hex()}{suffix}"
        self._disk.replace(self._folder / name, self._clean_chunks(text))
        return name

    def save_image(self, data: bytes, suffix: str) -> str:
        """Store an image once, under a digest of its content, and return its reference."""
        name = f"outputs/{hashlib.sha256(data).hexdigest()[:12]}{suffix}"
        if not (self._folder / name).exists():
            self._disk.replace(self._folder / name, [data])
        return PREFIX + name

    def image_at(self, reference: str) -> Path | None:
        name = reference.removeprefix(PREFIX)
        return self._folder / name if name != reference and IMAGE.fullmatch(name) else None

    def open(self, name: str) -> BinaryIO:
        return open_output(self._folder, name)

    def path_of(self, name: str) -> Path | None:
        return self._folder / name if READABLE.fullmatch(name) else None

    def _clean_chunks(self, text: str) -> Iterator[bytes]:
        """Redact the text a piece at a time, so that a huge result is not copied whole."""
        start, known, stream = 0, self._redactor.without_shapes(), self._redactor.stream()
        while start < len(text):
            end = start + _CHUNK
            for secret in self._redactor.secrets:
                cut = text.find(secret, max(end - len(secret) + 1, 0), end + len(secret) - 1)
                end = end if cut < 0 else cut + len(secret)
            yield stream.add(known.text(text[start:end]), is_last=end >= len(text)).encode()
            start = end


class OutputType:
    """Checks an agent's typed result against a Python type, or against a JSON Schema alone.

    Making one is slow, so do it in a thread. It raises UsageError for a shape it cannot use.
    """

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
        """Make mark_task_complete ask for a result of this shape, for the last task."""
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
            value = json.loads(text)
            if faults := list(map(_fault, islice(self._validator.iter_errors(value), 5))):
                raise ValueError("; ".join(faults))
            return value
        try:
            with contained():  # a validator is the user's code
                return self._adapter.validate_json(text)
        except ValidationError as error:
            raise ValueError(explain(error)) from None
        except Exception as error:
            raise ValueError(describe(error)) from None

    @cached_property
    def _validator(self) -> Any:
        from referencing import Registry

        kind = _validator_for(self.schema)
        return kind(self.schema, registry=Registry(), format_checker=kind.FORMAT_CHECKER)


@dataclass(frozen=True)
class BuiltinContext(Injected):
    state: AgentState
    task: Task
    workspace: Workspace
    outputs: Outputs
    redactor: Redactor
    output_type: OutputType | None
    past: Callable[[Callable[[str], bool]], Iterator[Event]]  # newest first, of records that pass
    variables: Mapping[str, str]  # of the environment and `.env`
    dry_run: bool = False  # a file tool checks a change of an existing file, and does not make it


def with_stars(data: bytes, encoding: str, redactor: Redactor) -> bytes:
    """Turn each secret in a file's bytes to stars, so that no offset changes."""
    star = "*".encode(encoding)
    for secret, name in product(redactor.secrets, (encoding, "utf-8")):
        form = secret.encode(name, "replace")
        data = data.replace(form, (star * len(form))[: len(form)])
    masked, width = bytearray(data), len(star)
    low_bytes = data[max(star.find(b"*"), 0) :: width]
    for start, end, _ in redactor.shapes_in(low_bytes.decode("latin-1")):
        masked[start * width : end * width] = star * (end - start)
    return bytes(masked[: len(data)])


def refuse_masks(before: str, after: str, context: BuiltinContext) -> None:
    """Keep a file tool from writing a mask in a secret's place."""
    if puts_back_a_mask(before, after, context.state, context.redactor):
        raise ToolError(
            "the new text has the mask that was shown in place of a secret. Nothing was changed. "
            "Use edit_file on the text around it, or copy its file with a command."
        )


def puts_back_a_mask(before: str, after: str, state: AgentState, redactor: Redactor) -> bool:
    """Return whether `after` has a mask where a secret stood, in `before` or in a result."""
    if not _MASK.search(after):
        return False
    held = [secret for secret in redactor.secrets if secret in before]
    held += [before[start:end] for start, end, _ in redactor.shapes_in(before)]
    has_more_masks = len(_MASK.findall(after)) > len(_MASK.findall(before))
    if has_more_masks and any(after.count(secret) < before.count(secret) for secret in set(held)):
        return True
    shown, own = _masks_so_far(state)
    new = set(_places(after)) - set(_places(before)) - own
    # A secret that was shown alone on its line has no word to know it by.
    if ("", REDACTED) in shown and REDACTED not in before:
        return any(mask == REDACTED for _, mask in new) or bool(new & shown)
    return bool(new & shown)


def exempt_what_is_stored(state: AgentState, redactor: Redactor) -> None:
    """Keep redaction by shape from changing the agent's own goals, tasks and calls."""
    defined = (task.definition for task in state.tasks.values())
    tasks = [(one.description, one.run, one.check, one.foreach, one.item) for one in defined]
    calls = [call.arguments for message in state.transcript for call in message.calls]
    redactor.exempt_shapes_in(str((state.goals, tasks, calls)))


def _validator_for(schema: Schema) -> Any:
    from jsonschema import Draft202012Validator, validators

    named = schema if isinstance(schema.get("$schema"), str) else {}
    return validators.validator_for(named, Draft202012Validator)


def _fault(error: Any) -> str:
    return f"{error.json_path}: {one_line(error.message, 300)}"


def _unusable(fault: str) -> UsageError:
    return UsageError(f"--output-schema is not a usable JSON Schema: {fault}.")


def _masks_so_far(state: AgentState) -> tuple[set[_MaskPlace], set[_MaskPlace]]:
    """Return the masks that may have hidden a secret, and those that the model wrote before."""
    shown, own = {one for goal in state.goals for one in _places(goal)}, set[_MaskPlace]()
    file_reads = set[str]()
    for message in state.transcript:
        for call in message.calls:
            if not (call.fault or shown):
                own.update(_places(str(call.arguments)))
            if call.name == "read_file" and PREFIX not in str(call.arguments):
                file_reads.add(call.id)
        if message.role != "assistant":
            # read_file shows a secret as stars, so there the other mask is the file's own text.
            has_stars, is_a_file = STARS in message.content, message.call_id in file_reads
            places = _places(message.content)
            shown |= {one for one in places if (not is_a_file if REDACTED in one else has_stars)}
    return shown, own


def _places(text: str) -> Iterator[_MaskPlace]:
    for mask in _MASK.finditer(text):
        line = _ESCAPE.sub("\n", text[max(mask.start() - 60, 0) : mask.start()]).rpartition("\n")[2]
        word = _LAST_WORD.search(line)
        if word or mask[0] == REDACTED:  # a line of stars alone is a rule, or part of a comment
            yield word[0] if word else "", mask[0][: len(REDACTED)]
