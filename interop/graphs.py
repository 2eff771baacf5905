"""The graphs that the peers run: the conformance suite's, and an echo."""

import asyncio

from langchain_core.messages import AIMessage
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import interrupt


async def behave(state):
    """Does what `asyncagent_core::conformance::Behaviour` describes."""
    texts = [message.text for message in state["messages"] if message.type == "human"]
    word, _, rest = texts[-1].partition(": ")
    if word == "fail":
        raise ValueError(rest)
    if word == "ask":
        return {"messages": [AIMessage(f"answer: {interrupt(rest)}")]}
    if word == "sleep":
        await asyncio.sleep(int(rest))
    return {"messages": [AIMessage(" | ".join(texts))]}


async def repeat(state):
    return {"messages": [AIMessage(state["messages"][-1].content)]}


def graph_of(node):
    return StateGraph(MessagesState).add_node("model", node).add_edge(START, "model").compile()


worker = graph_of(behave)
echo = graph_of(repeat)
