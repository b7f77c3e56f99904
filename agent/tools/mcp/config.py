"""Read the usual `mcpServers` file. Keys that other clients know, and we do not, are ignored."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from agent.documents import read_document
from agent.errors import UsageError, explain
from agent.settings import is_secret
from agent.state.clean import Cleaner
from agent.tools.mcp.entry import ServerConfig

_VARIABLE = re.compile(r"\$\{(?:env:)?(\w+)(?::-([^}]*))?\}")


def read_servers(
    path: Path, variables: Mapping[str, str], cleaner: Cleaner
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
                cleaner.learn(token, name)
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
