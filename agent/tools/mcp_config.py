"""Read any usual client's MCP file. What it says takes effect, is refused, or gets a notice."""

import json
import re
from collections.abc import Callable, Mapping
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BaseModel, BeforeValidator, Field, ValidationError

from agent.common.documents import read_commented
from agent.common.errors import UsageError, explain
from agent.common.redaction import Redactor
from agent.common.settings import Settings, is_secret

MOST_SECONDS = 3600  # Cline and Roo give a timeout in seconds, up to this, and others in ms
_WRAPPERS = ("mcpServers", "servers", "mcp.servers", "context_servers")
_URLS = ("url", "httpUrl", "serverUrl")
_SWITCHES = ("disabled", "enabled")
_TYPES = ("type", "transport", "transportType")
_DESCRIPTION = re.compile(r"description|name|version|gallery|source|//|[_$]?(comment|meta|schema)")
_OF_AN_EDITOR = {"dev", "watchPaths", "alwaysLoad"}
_HARMLESS_IF_EMPTY = {*_URLS, "command", "disabled", "settings", "oauth", "sandboxEnabled"}
_MAY_LIMIT = re.compile(r".*[tT]ools|permission|agent|projects|disabledMcp|deniedMcp")
_VARIABLE = re.compile(
    r"\$?\{file:[\w~./][\w~./-]*\}|\$\{(?:command|config|workspaceFolder):\w[^}]*\}"  # refused
    r"|(?:\$\{|\$?\{env:)(?P<name>\w+|/)(?::-(?P<default>(?:(?!\$\{)[^}])*))?\}"
    r"|\$\{input:(?P<input>[^}]+)\}|\$(?P<bare>\w+)"
)
Text = Annotated[str, BeforeValidator(lambda v: str(v).lower() if isinstance(v, bool) else v)]
Which = bool | list[str]  # all of the server's tools, none, or those named
Http = Literal["http", "streamable-http", "streamable_http", "streamableHttp", "remote"]


def _from(*keys: str, default: Any, **limits: Any) -> Any:
    """Declare a field that clients give under any of these keys."""
    return Field(default, validation_alias=AliasChoices(*keys), **limits)


class ServerConfig(BaseModel, extra="forbid"):
    command: str | None = Field(None, min_length=1)
    args: list[Text] = []
    env: dict[str, Text] = _from("env", "environment", default={})
    env_file: str = Field("", alias="envFile")
    cwd: str = "."
    url: str | None = _from(*_URLS, default=None, pattern=r"^https?://\S+$")
    headers: dict[str, Annotated[str, Field(pattern=r"^[ -~]*$")]] = {}
    type: Literal["stdio", "local", "sse", Http] = _from(*_TYPES, default="stdio")
    enabled: bool = True
    disabled: bool = False
    timeout: float = Field(0, ge=0, allow_inf_nan=False)
    included: list[str] = _from("includeTools", "tools", default=["*"])
    excluded: list[str] = Field([], alias="excludeTools")
    disabled_tools: list[str] = Field([], alias="disabledTools")
    auto_approve: Which = Field(False, alias="autoApprove")
    always_allow: list[str] = Field([], alias="alwaysAllow")
    trust: bool = False
    repeatable: Which = False
    trust_hints: bool = Field(False, alias="trustHints")

    @property
    def call_seconds(self) -> float | None:
        return self.timeout / 1000 if self.timeout > MOST_SECONDS else self.timeout or None

    def offers(self, *names: str) -> bool:
        """Return whether to offer the tool that has these names: the server's own, and Stayer's."""
        is_included = any(_matches(name, self.included) for name in names)
        return is_included and not any(_matches(name, self.excluded) for name in names)

    def unmatched(self, names: list[str]) -> list[str]:
        patterns = (one for one in (*self.included, *self.excluded) if one != "*")
        return [one for one in patterns if not any(fnmatchcase(name, one) for name in names)]

    def approves(self, tool: str) -> bool:
        return self.trust or tool in self.always_allow or covers(self.auto_approve, tool)


class _Input(BaseModel):
    id: str
    default: Text | None = None
    password: bool = False


class _Outside(BaseModel, extra="allow"):
    """These settings stand outside the servers. The extra ones have no effect."""

    inputs: list[_Input] = _from("inputs", "mcp.inputs", default=[])
    allowed_servers: Which = _from("mcp.allowed", "allowMCPServers", default=True)
    excluded_servers: list[str] = _from("mcp.excluded", "excludeMCPServers", default=[])
    excluded_tools: list[str] = _from("tools.exclude", "excludeTools", default=[])


def covers(which: Which, name: str) -> bool:
    return which if isinstance(which, bool) else name in which


def read_servers(
    path: Path, root: Path, settings: Settings, redactor: Redactor, remark: Callable[[str], None]
) -> dict[str, ServerConfig]:
    """Return the servers that the file enables, and teach the redactor their secrets."""
    entries, place = {}, str(path)
    try:
        servers, rest = _split(read_commented(path))
        outside = _Outside.model_validate(rest)
        unused = [key for key in outside.model_extra or () if not _DESCRIPTION.fullmatch(key)]
        variables = _defined(path, root, outside.inputs) | settings.variables
        for name, given in servers.items():
            place = f"{path}, server {name!r}"
            if not _is_enabled(name, given, outside):
                continue
            _refuse_permissions(name, rest)
            usable, idle = _usable_keys(given)
            usable = _expanded(usable, variables, bare=".gemini" in path.parts)
            entries[name] = entry = ServerConfig.model_validate(usable)
            entry.excluded += entry.disabled_tools + outside.excluded_tools
            if entry.env_file:
                entry.env = settings.read_env(root / entry.env_file) | entry.env
            if 1000 <= entry.timeout <= MOST_SECONDS:
                remark(f"{place}: its timeout is read as {entry.timeout:g} s, and not as ms.")
            if left := re.findall(r"\$\{[^{}]*\}", _VARIABLE.sub("", json.dumps(given))):
                remark(f"{place}: {left[0]} is no variable of Stayer's, and is passed on as text.")
            unused += [f"{name}.{key}" for key in idle]
    except ValueError as error:
        cause = explain(error) if isinstance(error, ValidationError) else error
        raise UsageError(f"{place}: {cause}.") from None
    if not entries:
        remark(f"{path} enables no server.")
    if unused:
        remark(f"{path}: these settings have no effect in Stayer: {', '.join(unused)}.")
    values = [pair for one in entries.values() for pair in (one.env | one.headers).items()]
    passwords = (_input_name(one.id) for one in outside.inputs if one.password)
    for name, value in values + [("PASSWORD", variables.get(name, "")) for name in passwords]:
        token = value.removeprefix("Bearer ").strip()
        if is_secret(name.upper().replace("-", "_").replace("AUTHORIZATION", "KEY"), token):
            redactor.learn(token, name)
    return entries


def _split(document: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the file's servers, and its other settings under names such as `mcp.allowed`."""
    rest: dict[str, Any] = {}
    for key, value in document.items() if isinstance(document, dict) else ():
        is_group = key in ("mcp", "tools") and isinstance(value, dict) and not _is_a_server(value)
        rest |= {f"{key}.{inner}": value[inner] for inner in value} if is_group else {key: value}
    if wrappers := [key for key in _WRAPPERS if isinstance(rest.get(key), dict)]:
        return rest.pop(max(wrappers, key=lambda key: bool(rest[key]))), rest
    if not (found := [key for key in rest if _is_a_server(rest[key])]):
        raise ValueError('it needs an "mcpServers" object, with an entry for each server')
    found = [key for key in found if key.startswith("mcp.")] or found
    return {key.removeprefix("mcp."): rest.pop(key) for key in found}, rest


def _is_a_server(value: Any) -> bool:
    return isinstance(value, dict) and not value.keys().isdisjoint(("command", *_URLS))


def _matches(name: str, patterns: list[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def _is_enabled(name: str, given: Any, outside: _Outside) -> bool:
    if not isinstance(given, dict):
        raise ValueError("it must be an object")
    switches = ServerConfig.model_validate({key: given[key] for key in _SWITCHES if key in given})
    is_off = switches.disabled or not switches.enabled
    is_excluded = _matches(name, outside.excluded_servers)
    return covers(outside.allowed_servers, name) and not (is_off or is_excluded)


def _refuse_permissions(server: str, settings: dict[str, Any]) -> None:
    """Refuse a client's own permissions if they name the server, or forbid tools by a wildcard."""
    name = re.sub(r"\W", ".", server)
    limit = rf'[".](mcp[_:]+)?{name}[_*:"]|"mcp_*\*|(\*|"permission)": (false|"deny")'
    for key in filter(_MAY_LIMIT.match, settings):
        rules = settings[key] | {"allow": []} if isinstance(settings[key], dict) else settings[key]
        if re.search(limit, json.dumps({key: rules}, ensure_ascii=False)):
            raise ValueError(f'"{key}" may limit it, and cannot apply here. Use "excludeTools"')


def _usable_keys(given: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """Return a server's keys in the form of `ServerConfig`, and those that have no effect."""
    empty = {key for key in _HARMLESS_IF_EMPTY if not given.get(key)}
    entry = {k: v for k, v in given.items() if not (k in empty or _DESCRIPTION.fullmatch(k))}
    match entry.get("command"), entry.get("args", []):
        case [command, *first], list(args):  # opencode
            entry |= {"command": command, "args": first + args}
        case {"path": _}, []:  # Zed
            entry |= entry["command"]
            entry["command"] = entry.pop("path")
    if ("command" in entry) == any(key in entry for key in _URLS):
        raise ValueError('it needs either a "command" or a "url"')
    of_the_other = {"headers"} if "command" in entry else {"args", "env", "envFile", "cwd"}
    idle = [key for key in entry if key in _OF_AN_EDITOR | of_the_other]
    return entry, [key for key in idle if entry.pop(key)]


def _defined(path: Path, root: Path, inputs: list[_Input]) -> dict[str, str]:
    """Return the variables that clients define, and the defaults of VS Code's inputs."""
    return {
        **dict.fromkeys(("workspaceFolder", "workspaceRoot", "CLAUDE_PROJECT_DIR"), str(root)),
        **dict.fromkeys(("CLAUDE_PLUGIN_ROOT", "extensionPath"), str(path.parent)),
        **dict.fromkeys(("pathSeparator", "/"), "/"),
        "workspaceFolderBasename": root.name,
        "userHome": str(Path.home()),
        **{_input_name(one.id): one.default for one in inputs if one.default is not None},
    }


def _input_name(id: str) -> str:
    return "INPUT_" + re.sub(r"\W", "_", id).upper()


def _expanded(node: Any, variables: Mapping[str, str], bare: bool) -> Any:
    """Replace variables. `bare` includes `$NAME`, which in an argument may be meant for a shell."""

    def value(found: re.Match[str]) -> str:
        if found["bare"]:
            return variables.get(found["bare"], found[0]) if bare else found[0]
        if not (name := _input_name(found["input"]) if found["input"] else found["name"]):
            raise ValueError(f"{found[0]} is not supported. Use ${{NAME}}, and set NAME in .env")
        if (known := variables.get(name, found["default"])) is None:
            raise ValueError(f"{found[0]} is not set. Set {name} in the environment or in .env")
        return known

    if isinstance(node, dict):
        return {
            key: _expanded(item, variables, bare or key in ("env", "headers"))
            for key, item in node.items()
            if item is not None
        }
    if isinstance(node, list):
        return [_expanded(item, variables, bare) for item in node]
    return _VARIABLE.sub(value, node) if isinstance(node, str) else node
