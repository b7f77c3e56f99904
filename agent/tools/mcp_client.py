"""Offer an MCP server's tools through the official SDK, and put their results in words."""

import asyncio
import base64
import hashlib
import json
import logging
import re
import tempfile
from collections.abc import Callable
from contextlib import AsyncExitStack, suppress
from difflib import get_close_matches
from functools import partial
from pathlib import Path
from typing import Any

import httpx2
import mcp
import tenacity
from mcp import types
from mcp.client.oauth import OAuthError
from mcp.client.sse import sse_client
from mcp.client.stdio import stdio_client
from mcp.client.streamable_http import streamable_http_client
from mcp.client.subscriptions import ListenNotSupportedError
from mcp.shared.exceptions import ConnectionClosedError, MCPError, RequestTimeoutError
from pydantic import ValidationError

from agent.common import threads
from agent.common.errors import NotCalledError, ToolError, UsageError, explain
from agent.common.network import Network
from agent.common.text import as_text, one_line, some_of
from agent.common.threads import Clock
from agent.common.transport import Transport
from agent.llm.schemas import branches, external
from agent.tools.declare import TOOL_NAME, CutOffError, Tool
from agent.tools.images import Illustrated
from agent.tools.mcp_config import ServerConfig, covers
from agent.tools.schemas import plain_schema

START_SECONDS = 60
PROBE_SECONDS = 10
CLOSE_SECONDS = 6
LIST_SECONDS = 60
AFTER_CALL_SECONDS = 2  # the call's result is not on disk yet
PAUSE_SECONDS = 0.2
_BACKOFF = tenacity.wait_exponential(multiplier=2 * PAUSE_SECONDS, max=60)
# The SDK's words for an answer that came and could not be read. It gives them no type of their own.
_UNREADABLE = (
    "Failed to parse JSON response",
    "Failed to parse SSE message",
    "SSE stream failed",
    "Unexpected content type",
    "server answered a request with 202",
)
_LOG_IN = 'Give a valid token in its "headers".'
_ARGUMENT_NAME = re.compile(r"[A-Za-z0-9_.-]{1,64}")  # Anthropic refuses a request with any other


for _name in ("mcp", "client"):  # with no handler, the SDK's tracebacks would reach the terminal
    logging.getLogger(_name).addHandler(logging.NullHandler())


class _HttpError(OAuthError):
    """A request failed. With this public base class, both transports fail only that request."""

    def __init__(self, cause: str, status: int | None = None) -> None:
        super().__init__(cause)
        self.status = status
        # With no answer, or with a proxy's timeout or lost connection, the server may have acted.
        self.is_in_doubt = status is None or status >= 500 or status in (408, 499)


class _HttpClient(httpx2.AsyncClient):
    """This client raises a failure with its status, which the SDK would drop."""

    is_sse = False  # that transport reads no answer from the body of a POST

    async def send(self, request: httpx2.Request, **options: Any) -> httpx2.Response:
        try:
            response = await super().send(request, **options)
        except httpx2.TransportError as error:
            raise _HttpError(str(error)) from None
        if response.is_error and (self.is_sse or not await _is_for_the_sdk(response)):
            await response.aclose()
            status = response.status_code
            raise _HttpError(f"HTTP {status} {response.reason_phrase}".strip(), status)
        return response


class Server:
    """Keeps the list of a server's tools current, and starts the server again if it has died."""

    def __init__(
        self,
        name: str,
        entry: ServerConfig,
        workspace: Path,
        network: Network,
        on_change: Callable[[str], None],
        announce: Callable[[str], None],
        clock: Clock,
    ) -> None:
        """Prepare the server. `on_change` gets its name whenever `tools` has changed."""
        self.tools: list[Tool] = []
        self._name, self._entry, self._workspace = name, entry, workspace
        self._network = network
        self._on_change, self._announce = on_change, announce
        self._retrying = partial(tenacity.AsyncRetrying, clock.sleep, wait=_BACKOFF)
        self._stale, self._reading = asyncio.Event(), asyncio.Lock()
        self._listed: list[types.Tool] = []
        self._stderr = tempfile.TemporaryFile("a+", errors="replace")  # noqa: SIM115
        self._client: mcp.Client | None = None
        self._holder: asyncio.Task[None] | None = None
        self._release, self._probing = asyncio.Event(), asyncio.Lock()
        self._calls_under_way = 0
        self._is_sse = entry.type == "sse"

    async def start(self) -> None:
        """Start the server, or raise ToolError. If a login or time may help, raise a pause."""
        await self._stop()
        ready: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._holder = asyncio.create_task(self._hold(ready))
        try:
            await asyncio.wait_for(ready, START_SECONDS)
        except Exception as error:
            text = f"The MCP server {self._name!r} will not start: {self._why(error)}."
            match _first(error):
                case _HttpError(status=401 | 403):
                    raise NotCalledError("login", f"{text} {_LOG_IN}") from None
                case _HttpError(is_in_doubt=True) | _HttpError(status=429) | TimeoutError():
                    if not self.tools:  # in mid-run, the model is told and may go on without it
                        raise NotCalledError("mcp", text) from None
                case _HttpError(status=400 | 404 | 405) if not self._is_sse:
                    self._is_sse = True  # the protocol says to try the older transport then
                    with suppress(ToolError):
                        return await self.start()
                    self._is_sse = False
            raise ToolError(text) from None

    async def close(self) -> None:
        await self._stop()
        self._stderr.close()

    def may_add(self, name: str) -> bool:
        """Return whether a later tool could have this name. One like a present name is a typo."""
        prefix = f"{self._name}__"
        present = [tool.name.removeprefix(prefix) for tool in self.tools]
        is_new = not get_close_matches(name.removeprefix(prefix), present, cutoff=0.85)
        return name.startswith(prefix) and is_new and _may_change(self._client)

    async def _hold(self, ready: "asyncio.Future[None]") -> None:
        """Keep the connection in a task of its own: the SDK must be left where it was entered."""
        try:
            async with AsyncExitStack() as stack:
                transport = await self._transport(stack)
                client = mcp.Client(transport, cache=None, message_handler=self._on_message)
                client.mode = "legacy" if self._is_sse else "auto"
                client.validate_tool_results = False  # a mismatch would hide the call's effect
                await stack.enter_async_context(client)
                await self._read_list(client)
                for follow in (self._read_when_stale, self._subscribe):
                    following = asyncio.create_task(follow(client))
                    stack.push_async_callback(asyncio.wait, [following])
                    stack.callback(following.cancel)
                self._client = client
                ready.set_result(None)
                await self._release.wait()
        except Exception as error:
            if not ready.done():
                ready.set_exception(error)
        finally:
            self._client = None

    async def _transport(self, stack: AsyncExitStack) -> Any:
        entry = self._entry
        if entry.url:
            timeout = httpx2.Timeout(30, read=None)  # a tool may take hours
            await threads.run(partial(self._network.check, entry.url))
            transport = await threads.run(partial(Transport, self._network))
            http = _HttpClient(headers=entry.headers, timeout=timeout, transport=transport)
            if self._is_sse:
                http.is_sse = True
                return sse_client(entry.url, httpx_client_factory=lambda *_, **__: http)
            await stack.enter_async_context(http)
            return streamable_http_client(
                entry.url, http_client=http, keep_open_on_network_error=True
            )
        process = mcp.StdioServerParameters(
            command=str(entry.command),
            args=entry.args,
            env=entry.env,
            cwd=self._workspace / entry.cwd,
        )
        return stdio_client(process, errlog=self._stderr)

    async def _stop(self) -> None:
        if holder := self._holder:
            self._release.set() if self._client else holder.cancel()
            await asyncio.wait([holder], timeout=CLOSE_SECONDS)
            holder.cancel()
        self._holder, self._release = None, asyncio.Event()

    async def _call(self, name: str, arguments: dict[str, Any]) -> str | Illustrated:
        async with self._probing:  # a server that died between calls is restarted before this one
            is_busy = self._client and self._calls_under_way  # it may serve one request at a time
            if not (is_busy or await self._answers()):
                await self.start()
        client = self._client
        assert client is not None
        self._stderr.truncate(0)  # only its latest output is of use
        self._calls_under_way += 1
        try:
            result = await client.call_tool(name, arguments, self._entry.call_seconds)
        except (MCPError, _HttpError) as error:
            raise self._failure(error) from None
        except ValidationError as error:
            raise ToolError(f"the call was made, but {self._why(error)}") from None
        finally:
            self._calls_under_way -= 1
        try:  # the next step needs what the call has changed, and the notification may come later
            await asyncio.wait_for(self._read_list(client), AFTER_CALL_SECONDS)
        except Exception:
            self._stale.set()
        return await threads.run(lambda: for_model(result))

    def _failure(self, error: MCPError | _HttpError) -> Exception:
        """Classify a failed call. Without the server's own answer, it may have taken effect."""
        server = f"MCP server {self._name!r}"
        match error:
            case _HttpError(is_in_doubt=True) | RequestTimeoutError():
                return CutOffError(f"The call to the {server} ended with: {error}.")
            case _HttpError(status=401):
                return NotCalledError("login", f"The {server} answers {error}. {_LOG_IN}")
            case MCPError(code=types.URL_ELICITATION_REQUIRED):
                return ToolError(f"a person must first act: {error} {as_text(error.data)}")
        if isinstance(error, ConnectionClosedError):
            fate = "was disconnected" if self._entry.url else "died"
            return CutOffError(f"The {server} {fate} during the call.")
        if self._entry.url and str(error).startswith(_UNREADABLE):
            cause = one_line(str(error), 200)
            return CutOffError(f"The answer of the {server} could not be read ({cause}).")
        return ToolError(str(error))

    async def _answers(self) -> bool:
        if self._client:
            with suppress(Exception):
                await asyncio.wait_for(self._client.list_tools(), PROBE_SECONDS)
                return True
        return False

    async def _on_message(self, message: object) -> None:
        if isinstance(message, types.ToolListChangedNotification):
            self._stale.set()

    async def _read_list(self, client: mcp.Client) -> None:
        async with self._reading:  # so that an older list never replaces a newer one
            if (tools := await _all_tools(client)) != self._listed:
                self.tools, faults = await threads.run(lambda: self._usable(tools))
                self._listed = tools
                self._on_change(self._name)
                for fault in faults:
                    self._announce(fault)

    async def _read_when_stale(self, client: mcp.Client) -> None:
        while await self._stale.wait():
            async for attempt in self._retrying(after=self._report):
                with attempt:
                    self._stale.clear()
                    await asyncio.wait_for(self._read_list(client), LIST_SECONDS)
            await asyncio.sleep(PAUSE_SECONDS)  # some servers announce a change at every listing

    def _report(self, attempt: tenacity.RetryCallState) -> None:
        """Report the first of a row of failures, unless the server is just busy."""
        error = attempt.outcome and attempt.outcome.exception()
        if error and attempt.attempt_number == 1 and not isinstance(error, TimeoutError):
            cause = self._why(error)
            self._announce(f"The MCP server {self._name!r} does not list its tools now: {cause}")

    async def _subscribe(self, client: mcp.Client) -> None:
        """Ask for notifications: since protocol 2026-07-28, a server sends none unasked."""
        async for attempt in self._retrying():
            with attempt, suppress(ListenNotSupportedError):
                if _may_change(client):
                    async with client.listen(tools_list_changed=True) as changes:
                        self._stale.set()  # earlier changes are not sent again
                        async for _ in changes:
                            self._stale.set()
                    raise tenacity.TryAgain

    def _usable(self, listed: list[types.Tool]) -> tuple[list[Tool], list[str]]:
        """Return the tools that can be used, and a message for each that cannot."""
        tools, faults = [], []
        names = {one.name: _valid_name(self._name, one.name) for one in listed}
        if unmatched := self._entry.unmatched([*names, *names.values()]):
            faults.append(f"The MCP server {self._name!r} has no tool like {some_of(unmatched)}.")
        for one in listed:
            if not self._entry.offers(one.name, name := names[one.name]):
                continue
            if one.execution and one.execution.task_support == "required":
                faults.append(f"{name} is left out, as it runs only as an MCP task.")
                continue
            try:
                tools.append(self._tool(one, name))
            except Exception as error:
                cause = one_line(str(error), 200)
                faults.append(f"{name} is left out, as its input schema is not valid: {cause}")
        return tools, faults

    def _tool(self, listed: types.Tool, name: str) -> Tool:
        async def call(**arguments: Any) -> str | Illustrated:
            return await self._call(listed.name, {own.get(k, k): v for k, v in arguments.items()})

        entry = self._entry
        hints = (entry.trust_hints and listed.annotations) or types.ToolAnnotations()
        parameters = plain_schema(listed.input_schema, name)
        own = _rename_arguments(parameters)
        description = listed.description or listed.title or name
        spec = external({"name": name, "description": description, "parameters": parameters})
        is_idempotent = bool(hints.read_only_hint or hints.idempotent_hint)
        repeatable = is_idempotent or covers(entry.repeatable, listed.name)
        approval = not (hints.read_only_hint or entry.approves(listed.name))
        return Tool(name, call, None, {}, spec, repeatable=repeatable, approval=approval)

    def _why(self, error: BaseException) -> str:
        error = _first(error)
        cause = f"{error} {error.__cause__ or ''}"
        if isinstance(error, ValidationError):
            cause = f"its answer breaks the protocol: {explain(error)}"
        if isinstance(error, TimeoutError):
            cause = f"no answer in {START_SECONDS} s"
        with suppress(UsageError):  # which is then the cause
            proxy = self._entry.url and self._network.proxies.for_url(self._entry.url)
            cause += f", through {proxy}" if proxy and str(proxy) not in cause else ""
        self._stderr.seek(0)
        said = self._stderr.read().strip().rpartition("\n")[2]
        return one_line(f"{cause} ({said})" if said else cause, 500)


def for_model(result: types.CallToolResult) -> str | Illustrated:
    """Decode a result, naming what cannot be passed on. This can be slow, or raise ToolError."""
    lines, images = [], list[bytes]()
    for part in result.content:
        match part:
            case types.TextContent(text=text):
                lines.append(text)
            case types.EmbeddedResource(resource=types.TextResourceContents() as document):
                lines += (f"[{document.uri}]", document.text)
            case types.ResourceLink():
                about = filter(None, (part.title or part.name, part.description, part.mime_type))
                lines.append(f"[a link to {part.uri}: {', '.join(about)}]")
            case types.ImageContent() | types.AudioContent():
                what = f"{part.type} ({part.mime_type})"
                lines.append(_binary(what, part.mime_type, part.data, images, result.is_error))
            case types.EmbeddedResource(resource=types.BlobResourceContents() as file):
                kind = file.mime_type or "binary"
                what = f"{file.uri} ({kind})"
                lines.append(_binary(what, kind, file.blob, images, result.is_error))
    structured = result.structured_content
    if structured is not None and not _repeats(structured, lines):
        lines.append(as_text(structured))
    text = "\n".join(lines)
    if result.is_error:
        raise ToolError(text or "the server gave no reason.")
    return Illustrated(text, images) if images else text or "Done."


async def _is_for_the_sdk(response: httpx2.Response) -> bool:
    """Return whether an error is part of the protocol, such as the server's own answer."""
    request, status = response.request, response.status_code
    if json.loads(await request.aread() or "{}").get("method") in (None, "server/discover"):
        return True  # a server may refuse a GET, or the newer handshake, in any way
    with suppress(ValueError):
        types.JSONRPCError.model_validate_json(await response.aread())
        return status <= 500 and status not in (401, 408, 429, 499)
    return False


async def _all_tools(client: mcp.Client) -> list[types.Tool]:
    """Read every page of the list, and stop if the pages go round."""
    page, asked = await client.list_tools(), set()
    tools = {one.name: one for one in page.tools}
    while (cursor := page.next_cursor) is not None and (cursor, len(tools)) not in asked:
        asked.add((cursor, len(tools)))
        try:
            page = await client.list_tools(cursor=cursor)
        except MCPError:
            if cursor:  # an empty one is valid, but an older server may mean it as the end
                raise
        tools |= {one.name: one for one in page.tools}
    return list(tools.values())


def _first(error: BaseException) -> BaseException:
    return _first(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error


def _rename_arguments(schema: dict[str, Any]) -> dict[str, str]:
    """Give valid names to arguments such as `$top`, and return the server's name for each."""
    parts, new = list(branches(schema, schema.get("$defs", {}))), {}
    for properties in (part.get("properties", {}) for part in parts):
        for name in [name for name in properties if not _ARGUMENT_NAME.fullmatch(name)]:
            new[name], one = _hashed(name[:57], name), properties.pop(name)
            properties[new[name]] = {"title": name} | one if isinstance(one, dict) else one
    for part in (part for part in parts if "required" in part):
        part["required"] = [new.get(name, name) for name in part["required"]]
    return {valid: name for name, valid in new.items()}


def _valid_name(server: str, tool: str) -> str:
    """Name a tool without regard to others, so that a waiting approval keeps its meaning."""
    name = f"{server}__{tool}"
    if TOOL_NAME.fullmatch(name) and name.count("__") == 1 and "___" not in name:
        return name
    return _hashed(f"{server[:16]}__{tool[:39]}", (server, tool))


def _hashed(start: str, identity: object) -> str:
    digest = hashlib.sha256(repr(identity).encode()).hexdigest()[:6]
    return re.sub(r"[^A-Za-z0-9_-]", "_", f"{start}_{digest}")


def _may_change(client: mcp.Client | None) -> bool:
    tools = client and client.server_capabilities.tools
    return bool(tools and tools.list_changed)


def _binary(what: str, kind: str, encoded: str, images: list[bytes], is_error: bool) -> str:
    """Return the text that stands for binary data. An image is also added to `images`."""
    try:
        data = base64.b64decode(encoded)
        if kind.startswith("text/") or kind.endswith(("json", "xml")):
            return f"[{what}]\n{data.decode()}"
    except UnicodeDecodeError:
        return f"[{what}, not shown: it is not UTF-8.]"
    except ValueError:
        return f"[{what}, not shown: it is not valid base64.]"
    if not kind.startswith("image/"):
        return f"[{what}, not shown: only text and images can be.]"
    if is_error:
        return f"[{what}, not shown: it came with an error.]"
    images.append(data)
    return f"[{what}]"


def _repeats(structured: object, texts: list[str]) -> bool:
    """Return whether the texts already say the value. The SDK wraps it, and splits up a list."""
    if any(_says(text, structured) for text in texts):
        return True
    if not (texts and isinstance(structured, dict) and structured.keys() == {"result"}):
        return False
    value = structured["result"]
    if isinstance(value, list) and len(value) == len(texts):
        return all(map(_says, texts, value))
    return len(texts) == 1 and _says(texts[0], value)


def _says(text: str, value: object) -> bool:
    with suppress(ValueError, RecursionError):
        return text == value or bool(json.loads(text) == value)
    return False
