"""Uses `project` through the SDK on two servers, and compares: `project_tour.py URL URL`."""

import asyncio
import contextlib
import difflib
import json
import re
import sys

from langgraph.pregel.remote import RemoteGraph
from langgraph_sdk import get_client

VARYING = {
    "id",
    "response_schema",
    "created_at",
    "modified_at",
    "response_metadata",
    "additional_kwargs",
}


def steady(value):
    """Without ids and times, which differ from run to run."""
    if isinstance(value, dict):
        return {key: steady(each) for key, each in sorted(value.items()) if key not in VARYING}
    if isinstance(value, list | tuple):
        return [steady(each) for each in value]
    return re.sub(r"[0-9a-f-]{36}", "ID", value) if isinstance(value, str) else value


def plan(*turns):
    return {"messages": [{"role": "user", "content": json.dumps(turns)}]}


async def tour(url):
    client, seen = get_client(url=url), {}

    async def thread():
        return (await client.threads.create())["thread_id"]

    async def stream(id, graph, modes, **more):
        parts = client.runs.stream(id, graph, stream_mode=modes, **more)
        found = {}
        async for event, data, *_ in parts:
            if event.startswith("messages"):
                data = [data[0]["type"], data[0]["content"], data[1]["langgraph_node"]]
            found.setdefault(steady(event), []).append(data)
        del found["metadata"]
        return found

    async def state(id):
        now, whole = await client.threads.get_state(id), await client.threads.get(id)
        asked = [each["value"] for each in now["interrupts"]]
        return [now["values"], sorted(now["next"]), sorted(asked, key=str), whole["status"]]

    id, modes = await thread(), ["values", "updates", "messages-tuple", "custom"]
    write = ["write_file", {"file_path": "/a.md", "content": "é\n"}]
    brief = {"files": {"/brief.md": {"content": "the brief", "encoding": "utf-8"}}}
    work = plan([write], [["read_file", {"file_path": "/brief.md"}]], [["deploy", {"to": "prod"}]])
    team = {"team": "blue", "unknown": 1}
    seen["asks"] = await client.runs.wait(id, "deep", input=work | brief, context=team)
    seen["waiting"] = await state(id)
    yes = {"resume": {"decisions": [{"type": "approve"}]}}
    seen["approved"] = await stream(id, "deep", modes, command=yes, context=team)
    other = await thread()
    await client.runs.wait(other, "deep", input=plan([["deploy", {"to": "test"}]]))
    seen["default context"] = await client.runs.wait(other, "deep", command=yes)
    for turn in range(30):
        last = await client.runs.wait(
            id, "deep", input=plan([["ls", {"path": "/"}]] * (turn % 2 + 1))
        )
    seen["past a snapshot"] = [len(last["messages"]), last["messages"][-1], last["files"]]

    task = ["task", {"description": "Look.", "subagent_type": "general-purpose"}]
    seen["subgraph"] = await stream(
        await thread(),
        "deep",
        ["updates", "messages-tuple"],
        input=plan([task]),
        stream_subgraphs=True,
    )
    forecast = plan([["Forecast", {"metres": 3.5}]])
    seen["structured"] = await client.runs.wait(None, "structured", input=forecast)

    id = await thread()
    seen["counts"] = await stream(id, "counter", modes, input={"count": 0, "until": 3})
    seen["counts on"] = await client.runs.wait(id, "counter", input={"until": 5})
    seen["counted"] = await state(id)
    limited = {"input": {"count": 0, "until": 9}, "config": {"recursion_limit": 3}}
    failed = await client.runs.wait(None, "counter", raise_error=False, **limited)
    seen["limit"] = failed["__error__"]["error"]

    id = await thread()
    await client.runs.wait(id, "forms", input={})
    asked = (await client.threads.get_state(id))["interrupts"]
    answers = {each["id"]: each["value"].lower() for each in asked}
    seen["two at once"] = await state(id)
    await client.runs.wait(id, "forms", command={"resume": answers})
    seen["then one"] = (await state(id))[2]
    seen["filled"] = await client.runs.wait(id, "forms", command={"resume": "Oslo"})

    id = await thread()
    asked = (await client.runs.wait(id, "forms", input={}))["__interrupt__"]
    with contextlib.suppress(Exception):
        await client.runs.wait(id, "forms", command={"resume": "for nobody"})
    for each in sorted(asked, key=lambda each: each["value"]):
        await client.runs.wait(id, "forms", command={"resume": {each["id"]: each["value"]}})
    seen["one by one"] = await client.runs.wait(id, "forms", command={"resume": "Oslo"})

    id = await thread()
    await client.runs.wait(id, "gated", input={"messages": ["secret", "other"]})
    seen["any answer goes on"] = await client.runs.wait(id, "gated", command={"resume": "go"})

    id = await thread()
    await client.runs.wait(id, "trouble", input={"messages": ["fail"]}, raise_error=False)
    seen["failed at"] = await state(id)

    id = await thread()
    await client.runs.wait(id, "gated", input={"messages": ["secret", "other"]})
    seen["paused"] = await state(id)
    seen["goes on"] = await client.runs.wait(id, "gated", input=None)

    hello = {"messages": ["hi"]}
    settings = {"config": {"configurable": {"to": "you"}}, "metadata": {"why": "test"}}
    seen["factory"] = await client.runs.wait(None, "made", input=hello, **settings)
    seen["functional"] = await client.runs.wait(None, "doubler", input={"numbers": [1, 2]})
    seen["error"] = await stream(None, "trouble", ["updates"], input={"messages": ["fail"]})

    id = await thread()
    start = ["start_async_task", {"description": "Tides.", "subagent_type": "deep"}]
    (task_id,) = (await client.runs.wait(id, "supervisor", input=plan([start])))["async_tasks"]
    while (await client.threads.get(task_id))["status"] == "busy":
        await asyncio.sleep(0.05)
    checked = await client.runs.wait(
        id, "supervisor", input=plan([["check_async_task", {"task_id": task_id}]])
    )
    seen["async subagent"] = any(
        "Done: Tides." in str(each["content"]) for each in checked["messages"]
    )
    assert seen["async subagent"], checked

    remote = RemoteGraph("counter", url=url)
    config = {"configurable": {"thread_id": await thread()}, "recursion_limit": 10}
    seen["remote"] = await remote.ainvoke({"count": 0, "until": 2}, config)
    seen["remote state"] = (await remote.aget_state(config)).values
    seen["remote graph"] = (await remote.aget_graph()).draw_mermaid()
    seen["schema"] = (await client.assistants.search(graph_id="counter"))[0]["assistant_id"]
    seen["schema"] = (await client.assistants.get_schemas(seen["schema"]))["input_schema"]
    return json.dumps(steady(seen), indent=1, ensure_ascii=False).splitlines()


async def main():
    theirs, ours = await asyncio.gather(*map(tour, sys.argv[1:]))
    if theirs != ours:
        sys.exit("\n".join(difflib.unified_diff(theirs, ours, *sys.argv[1:], n=6, lineterm="")))
    print(f"the same in {len(ours)} lines")


asyncio.run(main())
