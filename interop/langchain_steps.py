"""Prints the CPU seconds of one step of LangChain's agent, with its checkpoints on SQLite.

Its arguments are the model's URL, a tool's result, the steps of a run, and how many run at once.
"""

import asyncio
import sys
import time
import uuid

from langchain.agents import create_agent
from langchain_openai import ChatOpenAI
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver

URL, RESULT, STEPS, AT_ONCE = sys.argv[1], sys.argv[2], int(sys.argv[3]), int(sys.argv[4])


async def read(path: str) -> str:
    """Reads a file."""
    return RESULT


async def main():
    async with AsyncSqliteSaver.from_conn_string("checkpoints.db") as saver:
        model = ChatOpenAI(model="loopback", base_url=URL, api_key="none")
        agent = create_agent(model, tools=[read], checkpointer=saver)

        async def run():
            config = {"configurable": {"thread_id": str(uuid.uuid4())}, "recursion_limit": 100}
            state = await agent.ainvoke({"messages": "Read the files."}, config)
            assert state["messages"][-1].content == "Done."
            assert len(state["messages"]) == 2 * STEPS

        await run()
        began, rounds = time.process_time(), max(1, 8 // AT_ONCE)
        for _ in range(rounds):
            await asyncio.gather(*[run() for _ in range(AT_ONCE)])
        print((time.process_time() - began) / (rounds * AT_ONCE * STEPS))


asyncio.run(main())
