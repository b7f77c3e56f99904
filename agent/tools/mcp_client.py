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
from mcp.client.stdio import stdio_client
from mcp.client.streamable_http import streamable_http_client
from mcp.client.subscriptions import ListenNotSupportedError
from mcp.shared.exceptions import ConnectionClosedError, MCPError
from pydantic import ValidationError

from agent.common import threads
from agent.common.errors import ToolError, UsageError, explain
from agent.common.network import Network
from agent.common.text import as_text, one_line
from agent.common.threads import Clock
from agent.common.transport import Transport
from agent.llm.schemas import external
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


for _name in ("mcp", "client"):  # with no handler, the SDK's tracebacks would reach the terminal
    logging.getLogger(_name).addHandler(logging.NullHandler())


class _GatewayError(httpx2.RequestError):
    """The SDK fails the one request that met it as a lost connection, with this as the cause."""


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

    async def start(self) -> None:
        """Start the server, or raise ToolError with the cause."""
        await self._stop()
        ready: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._holder = asyncio.create_task(self._hold(ready))
        try:
            await asyncio.wait_for(ready, START_SECONDS)
        except Exception as error:
            cause = self._why(error)
            raise ToolError(f"the MCP server {self._name!r} will not start: {cause}") from None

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
            hooks = {"response": [_raise_for_gateway_error]}
            await threads.run(partial(self._network.check, entry.url))
            transport = await threads.run(partial(Transport, self._network))
            http = httpx2.AsyncClient(
                headers=entry.headers, timeout=timeout, event_hooks=hooks, transport=transport
            )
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
            result = await client.call_tool(name, arguments)
        except MCPError as error:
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

    def _failure(self, error: MCPError) -> Exception:
        """Classify a failed call. Without the server's own answer, it may have taken effect."""
        server = f"MCP server {self._name!r}"
        if isinstance(error.__cause__, _GatewayError):
            return CutOffError(f"The call to the {server} ended with {error.__cause__}.")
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
            page = await client.list_tools()
            tools = list(page.tools)
            while page.next_cursor:
                page = await client.list_tools(cursor=page.next_cursor)
                tools += page.tools
            if tools != self._listed:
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
        for one in listed:
            try:
                tools.append(self._tool(one))
            except Exception as error:
                name, cause = _valid_name(self._name, one.name), one_line(str(error), 200)
                faults.append(f"{name} is left out, as its input schema is not valid: {cause}")
        return tools, faults

    def _tool(self, listed: types.Tool) -> Tool:
        async def call(**arguments: Any) -> str | Illustrated:
            return await self._call(listed.name, arguments)

        entry, name = self._entry, _valid_name(self._name, listed.name)
        hints = (entry.trust_hints and listed.annotations) or types.ToolAnnotations()
        parameters = plain_schema(listed.input_schema, name)
        description = listed.description or listed.title or name
        spec = external({"name": name, "description": description, "parameters": parameters})
        is_idempotent = bool(hints.read_only_hint or hints.idempotent_hint)
        repeatable = is_idempotent or covers(entry.repeatable, listed.name)
        approval = not (hints.read_only_hint or covers(entry.auto_approve, listed.name))
        return Tool(name, call, None, {}, spec, repeatable=repeatable, approval=approval)

    def _why(self, error: BaseException) -> str:
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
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


async def _raise_for_gateway_error(response: httpx2.Response) -> None:
    """Raise for a gateway's error, which the SDK would report as the server's own failure."""
    status, request = response.status_code, response.request
    is_in_doubt = status >= 500 or status in (408, 499)  # a proxy's timeouts and lost connections
    if not (is_in_doubt and request.method == "POST"):
        return
    if json.loads(await request.aread()).get("method") != "tools/call":
        return
    if status == 500:
        with suppress(ValueError):
            types.JSONRPCError.model_validate_json(await response.aread())
            return  # the server's own answer
    raise _GatewayError(f"HTTP {status}", request=request)


def _valid_name(server: str, tool: str) -> str:
    """Name a tool without regard to others, so that a waiting approval keeps its meaning."""
    name = f"{server}__{tool}"
    if TOOL_NAME.fullmatch(name) and name.count("__") == 1 and "___" not in name:
        return name
    digest = hashlib.sha256(repr((server, tool)).encode()).hexdigest()[:6]
    return re.sub(r"[^A-Za-z0-9_-]", "_", f"{server[:16]}__{tool[:39]}_{digest}")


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
