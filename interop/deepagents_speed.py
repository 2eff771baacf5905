"""Times deepagents for the benchmarks, and prints the medians in seconds as a JSON list.

`tools N` times start, check and list with N running tasks, on a client that answers at once.
`turn URL N` times a turn of a supervisor with N running tasks on that server. It prints `begin`
and waits for a line first, so that the caller can count the turns' requests.
"""

import asyncio
import json
import statistics
import sys
import time
import uuid
from types import SimpleNamespace

from deepagents.middleware.async_subagents import AsyncSubAgentMiddleware, _ClientCache
from langchain.agents import create_agent
from langchain.tools import ToolRuntime
from langchain_core.language_models.fake_chat_models import GenericFakeChatModel
from langchain_core.messages import AIMessage
from langgraph.checkpoint.memory import InMemorySaver

TEXT = "0123456789" * 20
START = {"description": TEXT, "subagent_type": "parked"}


def middleware(url):
    spec = {"name": "parked", "description": "Works.", "graph_id": "parked", "url": url}
    return AsyncSubAgentMiddleware(async_subagents=[spec])


async def median(rounds, work):
    times = []
    for _ in range(rounds):
        began = time.perf_counter()
        await work()
        times.append(time.perf_counter() - began)
    return statistics.median(times)


async def tools(count):
    async def answer(**_):
        return {"thread_id": str(uuid.uuid4())}

    async def running(**_):
        return {"run_id": "run", "status": "running"}

    subagents, state = middleware("http://127.0.0.1"), {"async_tasks": {}, "messages": []}
    client = SimpleNamespace(
        threads=SimpleNamespace(create=answer), runs=SimpleNamespace(create=running, get=running)
    )
    _ClientCache.get_async = lambda *_: client
    runtime = ToolRuntime(state, None, {}, lambda _: None, "call", None)
    by_name = {tool.name: tool for tool in subagents.tools}

    async def call(name, **args):
        # As LangGraph's tool node calls it, but with no merge into the state.
        made = {"type": "tool_call", "id": "c", "name": name, "args": {**args, "runtime": runtime}}
        update = (await by_name[name].ainvoke(made)).update
        assert update["async_tasks"]
        return update["async_tasks"]

    for _ in range(int(count)):
        state["async_tasks"].update(await call("start_async_task", **START))
    task_id = next(iter(state["async_tasks"]))
    return [
        await median(1000, lambda: call("start_async_task", **START)),
        await median(1000, lambda: call("check_async_task", task_id=task_id)),
        await median(11 if int(count) > 1000 else 101, lambda: call("list_async_tasks")),
    ]


class Scripted(GenericFakeChatModel):
    def bind_tools(self, tools, **kwargs):
        return self


async def turn(url, count):
    calls = [{"id": f"c{n}", "name": "start_async_task", "args": START} for n in range(int(count))]
    replies = iter([AIMessage("", tool_calls=calls), *["Fine."] * 12])
    agent = create_agent(
        Scripted(messages=replies), middleware=[middleware(url)], checkpointer=InMemorySaver()
    )

    async def say():
        state = await agent.ainvoke({"messages": "Hello"}, {"configurable": {"thread_id": "1"}})
        assert len(state["async_tasks"]) == int(count)

    await say()
    print("begin", flush=True)
    input()
    return [await median(11, say)]


print(json.dumps(asyncio.run({"tools": tools, "turn": turn}[sys.argv[1]](*sys.argv[2:]))))
