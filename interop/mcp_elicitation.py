"""Answers a task's approvals through the official Python client's elicitation."""

import asyncio
import sys

from mcp import Client, StdioServerParameters
from mcp.types import ElicitResult, ErrorData


async def outcome(mode, replies, then=()):
    """What `wait` says of a task that asks twice, when the person gives these replies."""

    async def person(_context, params):
        assert "$ deploy" in params.message
        return replies.pop(0)

    server = StdioServerParameters(command=sys.argv[1], args=["mcp", "--store", "memory"])
    async with Client(server, mode=mode, elicitation_callback=person) as client:
        await client.call_tool("start_async_task", {"description": "ask twice"})
        reply = await client.call_tool("wait_async_tasks", {})
        replies.extend(then)
        while replies and then:
            await asyncio.sleep(0.5)
            reply = await client.call_tool("wait_async_tasks", {})
    assert not replies
    return reply.structured_content["tasks"][0]


async def main():
    allow = ElicitResult(action="accept", content={"decision": "allow"})
    refuse = ElicitResult(action="accept", content={"decision": "refuse", "reason": "Not today."})
    for mode in ("auto", "legacy"):
        assert "allow_once" in (await outcome(mode, [allow, allow]))["result"]
        assert "They said: Not today." in (await outcome(mode, [allow, refuse]))["result"]
        for silence in (ElicitResult(action="decline"), ElicitResult(action="accept", content={})):
            assert (await outcome(mode, [silence]))["status"] == "waiting"
    broken = ErrorData(code=-32603, message="the dialog can't be shown")
    assert (await outcome("legacy", [broken], then=[allow, allow]))["status"] == "success"
    print("ok")


asyncio.run(main())
