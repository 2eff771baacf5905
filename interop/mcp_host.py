"""Uses `asyncagent mcp` through the official Python client, in the current folder."""

import asyncio
import sys
from pathlib import Path

from mcp import Client, StdioServerParameters
from mcp.types import Implementation


def host(name, *args, mode="auto"):
    server = StdioServerParameters(command=sys.argv[1], args=["mcp", *args])
    return Client(server, client_info=Implementation(name=name, version="1"), mode=mode)


async def call(client, tool, **args):
    plural = "s" if tool in ("list", "wait") else ""
    return (await client.call_tool(f"{tool}_async_task{plural}", args)).structured_content


async def start(client, subagent, description):
    reply = await call(client, "start", subagent_type=subagent, description=description)
    return reply["task_id"]


async def next_notices(client):
    while "notices" not in (reply := await call(client, "list")):
        await asyncio.sleep(0.05)
    return "".join(notice["text"] for notice in reply["notices"])


async def tools_and_outcomes(mode):
    async with host(mode, mode=mode) as client:
        tools = {tool.name: tool for tool in (await client.list_tools()).tools}
        assert len(tools) == 6
        assert tools["check_async_task"].annotations.read_only_hint
        assert tools["cancel_async_task"].annotations.destructive_hint
        assert "forked" not in tools["start_async_task"].description
        assert (await client.call_tool("check_async_task", {"task_id": "x"})).is_error

        gated = await start(client, "gated", mode)
        progressed = asyncio.Event()

        async def on_progress(*_):
            progressed.set()

        waiting = asyncio.create_task(
            client.call_tool("wait_async_tasks", {}, progress_callback=on_progress)
        )
        await progressed.wait()
        assert (await call(client, "check", task_id=gated))["status"] == "running"
        waiting.cancel()
        await asyncio.gather(waiting, return_exceptions=True)
        await call(client, "list")

        Path(mode).touch()
        assert f"<result>{mode}</result>" in await next_notices(client)
        assert "notices" not in await call(client, "list")
        await call(client, "update", task_id=gated, message="never")
        assert (await call(client, "cancel", task_id=gated))["stop_confirmed"]


async def two_windows_keep_their_own():
    async with host("twice") as first, host("twice") as second:
        for client, text in ((first, "one"), (second, "two")):
            await start(client, "echo", text)
        for client, text in ((first, "one"), (second, "two")):
            reply = await call(client, "wait")
            assert [task["result"] for task in reply["tasks"]] == [text]
    async with host("a", "--thread", "t") as first, host("b", "--thread", "t") as second:
        await call(first, "list")
        assert "another host" in (await second.call_tool("list_async_tasks", {})).content[0].text


async def a_restart_finds_its_tasks():
    async with host("restarts") as client:
        tasks = [await start(client, name, "kept") for name in ("echo", "gated", "remote")]
    async with host("restarts") as client:
        outcomes = (await call(client, "wait", task_ids=tasks))["tasks"]
        by_name = {task["subagent"]: task.get("result") or task["error"] for task in outcomes}
        assert by_name["echo"] == by_name["remote"] == "kept"
        assert "interrupted by a restart" in by_name["gated"]


async def main():
    await asyncio.gather(tools_and_outcomes("auto"), tools_and_outcomes("legacy"))
    await two_windows_keep_their_own()
    await a_restart_finds_its_tasks()
    print("ok")


asyncio.run(main())
