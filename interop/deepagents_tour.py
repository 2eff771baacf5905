"""Runs an unchanged deepagents supervisor whose async subagent is on the given server."""

import json
import sys
import time

from deepagents import create_deep_agent
from langchain_core.language_models.fake_chat_models import GenericFakeChatModel
from langchain_core.messages import AIMessage
from langgraph.checkpoint.memory import InMemorySaver


class Scripted(GenericFakeChatModel):
    def bind_tools(self, tools, **kwargs):
        return self


script = []
model = Scripted(messages=iter(lambda: script.pop(0), None))
worker = {"name": "worker", "description": "Works.", "graph_id": "worker", "url": sys.argv[1]}
agent = create_deep_agent(model=model, subagents=[worker], checkpointer=InMemorySaver())


def call(tool, **args):
    """Has the model make one call, and returns the tool's reply and the agent's tasks."""
    script[:] = [AIMessage("", tool_calls=[{"id": "c", "name": tool, "args": args}]), "ok", "ok"]
    state = agent.invoke({"messages": "go"}, {"configurable": {"thread_id": "1"}})
    reply = next(each for each in reversed(state["messages"]) if each.type == "tool")
    return reply.text, state.get("async_tasks", {})


def start(description):
    reply, tasks = call("start_async_task", description=description, subagent_type="worker")
    return next(task for task in tasks if task in reply)


def outcome(task):
    while True:
        report = json.loads(call("check_async_task", task_id=task)[0])
        if report["status"] not in ("pending", "running"):
            return report
        time.sleep(0.05)


assert outcome(start("hello"))["result"] == "hello"
assert "no paper" in outcome(start("fail: no paper"))["error"]
assert outcome(start("ask: which?"))["status"] == "waiting"

steered, stopped = start("sleep: 600"), start("sleep: 600")
call("update_async_task", task_id=steered, message="finish")
assert outcome(steered)["result"] == "sleep: 600 | finish"
call("cancel_async_task", task_id=stopped)
assert outcome(stopped)["status"] == "cancelled"
assert steered in call("list_async_tasks")[0]
print("ok")
