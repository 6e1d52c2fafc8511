"""The four tools as an MCP server, on standard input and output."""

from typing import Any

import anyio
from mcp import stdio_server, types
from mcp.server import Server

from metaharness.bpe.errors import BpeError
from metaharness.bpe.library import BPE, dispatch


def serve(bpe: BPE) -> None:
    async def list_tools(context: Any, params: Any) -> types.ListToolsResult:
        return types.ListToolsResult(tools=[types.Tool(**tool) for tool in bpe.tools("anthropic")])

    async def call_tool(context: Any, params: types.CallToolRequestParams) -> types.CallToolResult:
        try:
            text = await anyio.to_thread.run_sync(dispatch, bpe, params.name, params.arguments)
            failed = False
        except (BpeError, OSError) as error:
            text, failed = str(error), True
        return types.CallToolResult(content=[types.TextContent(text=text)], is_error=failed)

    server = Server(
        "bpe", instructions=bpe.instructions, on_list_tools=list_tools, on_call_tool=call_tool
    )

    async def main() -> None:
        async with stdio_server() as (reader, writer):
            await server.run(reader, writer, server.create_initialization_options())

    anyio.run(main)
