"""Graphs that aren't agents."""

import asyncio
import contextlib
import operator
import os
import sys
import time
from pathlib import Path
from typing import Annotated, TypedDict

from langchain_core.language_models import FakeListChatModel
from langchain_core.messages import AIMessage, RemoveMessage
from langgraph.config import get_store, get_stream_writer
from langgraph.func import entrypoint, task
from langgraph.graph import END, START, MessagesState, StateGraph
from langgraph.types import interrupt
from langgraph_sdk import get_client


class Tally(TypedDict):
    count: int
    seen: Annotated[list, operator.add]


class Counting(Tally):
    until: int


def add_one(state: Counting):
    get_stream_writer()({"at": state["count"]})
    return {"count": state["count"] + 1, "seen": [state["count"]], "until": state["until"]}


def again(state: Counting):
    return "add_one" if state["count"] < state["until"] else END


counting = StateGraph(Counting, output_schema=Tally).add_node(add_one).add_edge(START, "add_one")
counter = counting.add_conditional_edges("add_one", again, ["add_one", END]).compile()


class Form(TypedDict, total=False):
    name: str
    town: str
    age: str


def personal(state):
    return {"name": interrupt("Name?"), "town": interrupt("Town?")}


inner = StateGraph(Form).add_node(personal).add_edge(START, "personal").compile()
both = (
    StateGraph(Form).add_node("inner", inner).add_node("age", lambda _: {"age": interrupt("Age?")})
)
forms = both.add_edge(START, "inner").add_edge(START, "age").compile()


def forget(state):
    return {"messages": [RemoveMessage(state["messages"][0].id), AIMessage("Forgotten.")]}


gate = StateGraph(MessagesState).add_node(forget).add_edge(START, "forget")
gated = gate.compile(interrupt_before=["forget"])


@contextlib.asynccontextmanager
async def made(config):
    def greet(state, config):
        words = [os.environ["GREETING"], os.environ["PRICE"], to, config["metadata"].get("why")]
        return {"messages": [AIMessage(str(words))]}

    to = config["configurable"].get("to")
    yield StateGraph(MessagesState).add_node(greet).add_edge(START, "greet").compile()


def moody(config):
    if os.path.exists("broken"):
        raise ConnectionError("its tools are down")
    return StateGraph(MessagesState).add_node(step_two).add_edge(START, "step_two").compile()


def speaker(words):
    async def speak(state):
        return {"messages": [await FakeListChatModel(responses=[words], sleep=0.01).ainvoke("")]}

    return speak


voices = StateGraph(MessagesState).add_node("a", speaker("a" * 20)).add_node("b", speaker("é" * 20))
duet = voices.add_edge(START, "a").add_edge(START, "b").compile()
ERRANDS = []


async def errand(state):
    """Has a task that the first run has left behind make a thread."""

    async def make():
        await ERRANDS[0].wait()
        return await get_client().threads.create()

    if not ERRANDS:
        ERRANDS.extend([asyncio.Event(), asyncio.create_task(make())])
    else:
        ERRANDS[0].set()
        await ERRANDS[1]


errands = StateGraph(MessagesState).add_node(errand).add_edge(START, "errand").compile()


@task
def double(number):
    return number * 2


@entrypoint()
def doubler(order):
    return [double(number).result() for number in order["numbers"]]


def spin(path):
    while True:
        Path(path).write_text(str(os.getpid()))
        time.sleep(0.02)


async def misbehave(state):
    """Does what the last message says: a word, and then a file."""
    word, _, path = state["messages"][-1].text.partition(" ")
    match word:
        case "crash":
            os.write(2, b"about to crash\n")
            os._exit(7)
        case "exit":
            sys.exit(3)
        case "fail":
            raise ValueError("no such town")
        case "swell":
            return {"messages": [AIMessage("x" * (70 << 20))]}
        case "store":
            await get_store().aget(("a",), "b")
        case "hold":
            spin(path)
        case "block":
            await asyncio.to_thread(spin, path)
        case "wait":
            Path(f"{path}.began").write_text(str(os.getpid()))
            while not os.path.exists(path):
                await asyncio.sleep(0.02)
    os.write(1, b'[1, 0, {"end": {"failed": "a print got in"}}]\n')
    return {"messages": [AIMessage(f"{word} is done")]}


def step_two(state):
    return {"messages": [AIMessage(f"{state['messages'][-1].text} in {os.getpid()}")]}


steps = StateGraph(MessagesState).add_sequence([misbehave, step_two])
trouble = steps.add_edge(START, "misbehave").compile()
