"""Read the usual `mcpServers` file. Keys that other clients know, and we do not, are ignored."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, Field, ValidationError, model_validator

from agent.common.documents import read_document
from agent.common.errors import UsageError, explain
from agent.common.redaction import Redactor
from agent.common.settings import is_secret

_VARIABLE = re.compile(r"\$\{(?:env:)?(\w+)(?::-([^}]*))?\}")
Text = Annotated[str, BeforeValidator(lambda v: str(v).lower() if isinstance(v, bool) else v)]
Which = bool | list[str]  # all of the server's tools, none, or those named


class ServerConfig(BaseModel):
    command: str | None = Field(None, min_length=1)
    args: list[Text] = []
    env: dict[str, Text] = {}
    cwd: str = "."
    url: str | None = Field(None, pattern=r"^https?://\S+$")
    headers: dict[str, Annotated[str, Field(pattern=r"^[ -~]*$")]] = {}
    type: Literal["stdio", "http", "streamable-http", "streamable_http", "streamableHttp"] = "stdio"
    auto_approve: Which = Field(False, alias="autoApprove")
    repeatable: Which = False
    trust_hints: bool = Field(False, alias="trustHints")

    @model_validator(mode="after")
    def _has_one_transport(self) -> Self:
        if bool(self.command) == bool(self.url):
            raise ValueError('it needs either a "command" or a "url"')
        return self


def covers(which: Which, tool: str) -> bool:
    return which if isinstance(which, bool) else tool in which


def read_servers(
    path: Path, variables: Mapping[str, str], redactor: Redactor
) -> dict[str, ServerConfig]:
    document, _ = read_document(path)
    servers = document.get("mcpServers") if isinstance(document, dict) else None
    if not isinstance(servers, dict):
        raise UsageError(f'{path} needs an "mcpServers" object, with an entry for each server.')
    entries = {}
    for name, given in servers.items():
        try:
            if not (isinstance(given, dict) and given.get("disabled") is True):
                entries[name] = ServerConfig.model_validate(_expanded(given, variables))
        except ValueError as error:
            cause = explain(error) if isinstance(error, ValidationError) else error
            raise UsageError(f"{path}, server {name!r}: {cause}.") from None
    for entry in entries.values():
        for name, value in (entry.env | entry.headers).items():
            token = value.removeprefix("Bearer ").strip()
            if is_secret(name.upper().replace("-", "_").replace("AUTHORIZATION", "KEY"), token):
                redactor.learn(token, name)
    return entries


def _expanded(node: Any, variables: Mapping[str, str]) -> Any:
    def value(found: re.Match[str]) -> str:
        if (known := variables.get(found[1], found[2])) is None:
            raise ValueError(f"{found[0]} is not set in the environment or in .env")
        return known

    if isinstance(node, dict):
        return {key: _expanded(item, variables) for key, item in node.items() if item is not None}
    if isinstance(node, list):
        return [_expanded(item, variables) for item in node]
    return _VARIABLE.sub(value, node) if isinstance(node, str) else node
