"""An MCP server's tools, through the official SDK. A server that has died is started again."""

import asyncio
import hashlib
import json
import logging
import re
import tempfile
from contextlib import AsyncExitStack, suppress
from pathlib import Path
from typing import Any

import httpx2
import mcp
from mcp import types
from mcp.client.stdio import stdio_client
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.exceptions import ConnectionClosedError, MCPError

from agent.state.clean import as_text, one_line
from agent.tools.declare import CutOffError, Tool, ToolError, plain_schema
from agent.tools.mcp.entry import Entry, covers

START_SECONDS, PROBE_SECONDS, CLOSE_SECONDS = 60, 10, 6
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
    def __init__(self, name: str, entry: Entry, workspace: Path) -> None:
        self._name, self._entry, self._workspace = name, entry, workspace
        self._stderr = tempfile.TemporaryFile("a+", errors="replace")  # noqa: SIM115
        self._client: mcp.Client | None = None
        self._holder: asyncio.Task[None] | None = None
        self._release, self._probing = asyncio.Event(), asyncio.Lock()
        self._calls_under_way = 0

    async def start(self) -> list[Tool]:
        """ToolError, with the cause, if it will not start."""
        await self._stop()
        ready: asyncio.Future[list[types.Tool]] = asyncio.get_running_loop().create_future()
        self._holder = asyncio.create_task(self._hold(ready))
        try:
            return list(map(self._tool, await asyncio.wait_for(ready, START_SECONDS)))
        except Exception as error:
            raise ToolError(
                f"the MCP server {self._name!r} will not start: {self._why(error)}"
            ) from None

    async def close(self) -> None:
        await self._stop()
        self._stderr.close()

    async def _hold(self, ready: "asyncio.Future[list[types.Tool]]") -> None:
        """In a task of its own: the SDK must be left in the task that entered it."""
        try:
            async with AsyncExitStack() as stack:
                transport = await self._transport(stack)
                client = await stack.enter_async_context(mcp.Client(transport, cache=None))
                page = await client.list_tools()
                tools = list(page.tools)
                while page.next_cursor:
                    page = await client.list_tools(cursor=page.next_cursor)
                    tools += page.tools
                self._client = client
                ready.set_result(tools)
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
            http = httpx2.AsyncClient(headers=entry.headers, timeout=timeout, event_hooks=hooks)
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

    async def _call(self, name: str, arguments: dict[str, Any]) -> str:
        async with self._probing:  # so that a death between calls puts no call in doubt
            is_busy = self._client and self._calls_under_way  # it may serve one request at a time
            if not (is_busy or await self._answers()):
                await self.start()
        assert self._client is not None
        self._stderr.truncate(0)  # only its latest words are of use
        self._calls_under_way += 1
        try:
            result = await self._client.call_tool(name, arguments)
        except MCPError as error:
            raise self._failure(error) from None
        finally:
            self._calls_under_way -= 1
        text = "\n".join(map(_as_text, result.content)) or as_text(
            result.structured_content or "Done."
        )
        if result.is_error:
            raise ToolError(text)
        return text

    def _failure(self, error: MCPError) -> Exception:
        """Without the server's own answer, the call may have taken effect."""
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

    def _tool(self, listed: types.Tool) -> Tool:
        async def call(**arguments: Any) -> str:
            return await self._call(listed.name, arguments)

        entry, name = self._entry, _valid_name(self._name, listed.name)
        hints = (entry.trust_hints and listed.annotations) or types.ToolAnnotations()
        parameters = {"type": "object", "properties": {}} | plain_schema(dict(listed.input_schema))
        return Tool(
            name,
            call,
            arguments=None,
            injected={},
            spec={
                "name": name,
                "description": listed.description or name,
                "parameters": parameters,
            },
            repeatable=covers(entry.repeatable, listed.name)
            or bool(hints.read_only_hint or hints.idempotent_hint),
            approval=not (covers(entry.auto_approve, listed.name) or hints.read_only_hint),
        )

    def _why(self, error: BaseException) -> str:
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        cause = f"{error} {error.__cause__ or ''}"
        if isinstance(error, TimeoutError):
            cause = f"no answer in {START_SECONDS} s"
        self._stderr.seek(0)
        said = self._stderr.read().strip().rpartition("\n")[2]
        return one_line(f"{cause} ({said})" if said else cause, 500)


async def _raise_for_gateway_error(response: httpx2.Response) -> None:
    """The SDK would drop the status, and report the call as one that the server had failed."""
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
    """It depends on no other tool, so that a waiting approval keeps its meaning."""
    name = f"{server}__{tool}"
    if re.fullmatch(r"[A-Za-z0-9_-]{1,64}", name) and name.count("__") == 1 and "___" not in name:
        return name
    digest = hashlib.sha256(repr((server, tool)).encode()).hexdigest()[:6]
    return re.sub(r"[^A-Za-z0-9_-]", "_", f"{server[:16]}__{tool[:39]}_{digest}")


def _as_text(part: types.ContentBlock) -> str:
    match part:
        case types.TextContent(text=text):
            return text
        case types.EmbeddedResource(resource=types.TextResourceContents(text=text)):
            return text
        case types.ResourceLink(uri=uri):
            return f"[a link to {uri}]"
    return f"[{part.type} content, which cannot be shown]"
