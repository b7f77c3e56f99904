"""A real MCP server with the tools of catalogue.json, on stdio or, given a port, on HTTP.

A call returns its own arguments, or its argument `result`. With `tools`, it changes the list.
"""

import asyncio
import json
import sys
from pathlib import Path

import anyio
import uvicorn
from mcp import types
from mcp.server import NotificationOptions, Server
from mcp.server.runner import serve_loop
from mcp.server.stdio import stdio_server
from mcp.server.subscriptions import InMemorySubscriptionBus, ListenHandler, ToolsListChanged

PAGE = 50


def serve(how):
    catalogue, bus = json.loads(Path("catalogue.json").read_text()), InMemorySubscriptionBus()
    background = []

    async def list_tools(context, params):
        start = int((params and params.cursor) or 0)
        page = list(catalogue.items())[start : start + PAGE]
        return types.ListToolsResult(
            tools=[types.Tool(name=name, input_schema=schema) for name, schema in page],
            next_cursor=str(start + PAGE) if start + PAGE < len(catalogue) else None,
        )

    async def change(session, tools, when=None):
        while when and not Path(when).exists():
            await anyio.sleep(0.02)
        for name, schema in tools.items():
            catalogue.update({name: schema}) if schema else catalogue.pop(name)
        await (
            session.send_tool_list_changed() if how == "old" else bus.publish(ToolsListChanged())
        )

    async def call_tool(context, params):
        given = params.arguments or {}
        if "when" in given:
            work = change(context.session, given["tools"], given["when"])
            background.append(asyncio.create_task(work))
        elif "tools" in given:
            await change(context.session, given["tools"])
        echo = {"content": [{"type": "text", "text": json.dumps(given)}]}
        return types.CallToolResult.model_validate(given.get("result", echo))

    handlers = {"on_list_tools": list_tools, "on_call_tool": call_tool}
    server = Server("lab", on_subscriptions_listen=ListenHandler(bus), **handlers)
    options = server.create_initialization_options(NotificationOptions(tools_changed=True))

    async def on_stdio():
        async with stdio_server() as streams:
            if how == "old":  # the protocol of 2025, with its handshake
                await serve_loop(server, *streams, lifespan_state={}, init_options=options)
            else:
                await server.run(*streams, options)

    if how.isdigit():
        uvicorn.run(server.streamable_http_app(), host="127.0.0.1", port=int(how))
    else:
        anyio.run(on_stdio)


if __name__ == "__main__":
    serve("".join(sys.argv[1:]))
