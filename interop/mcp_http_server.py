"""An MCP server over HTTP on loopback, on the official Python SDK. It prints its port."""

import socket

import uvicorn
from mcp.server import MCPServer
from mcp.server.mcpserver import Context
from mcp.types import CallToolResult, EmbeddedResource, TextContent, TextResourceContents

server = MCPServer("test")


@server.tool()
def whoami(ctx: Context) -> str:
    """Gives the token that the request came with."""
    return f"token {ctx.request_context.request.headers['x-token']}"


@server.tool(name="rows.find")
def find_rows() -> CallToolResult:
    """Has a name that providers refuse, and a part of its result in each possible place."""
    resource = TextResourceContents(uri="rows://all", text="EMBEDDED")
    content = [TextContent(text="Found."), EmbeddedResource(resource=resource)]
    return CallToolResult(content=content, structured_content={"rows": [7]})


class Mangling:
    """Ends a string with half a surrogate pair, as a server in JavaScript would."""

    def __init__(self, app):
        self.app = app

    async def __call__(self, scope, receive, send):
        async def mangle(event):
            if "body" in event:
                event["body"] = event["body"].replace(b"<HALF>", rb"\ud83d")
            await send(event)

        await self.app(scope, receive, mangle)


@server.tool()
def cut() -> str:
    """Gives text that was cut inside an emoji."""
    return "cut <HALF>"


app = Mangling(server.streamable_http_app())
listener = socket.create_server(("127.0.0.1", 0))
print(listener.getsockname()[1], flush=True)
uvicorn.Server(uvicorn.Config(app, log_level="error")).run([listener])
