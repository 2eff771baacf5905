"""The conformance suite's agent on the official SDK, 1.x or 0.3: `agent.py PORT streams|polls`."""

import asyncio
import base64
import collections
import sys
import uuid

import uvicorn
from a2a import types
from a2a.server.agent_execution import AgentExecutor
from a2a.server.request_handlers import DefaultRequestHandler
from a2a.server.tasks import InMemoryTaskStore, TaskUpdater

port, streams = int(sys.argv[1]), sys.argv[2] == "streams"
url, is_older = f"http://127.0.0.1:{port}/", hasattr(types, "TextPart")
said = collections.defaultdict(list)

if is_older:
    from a2a.utils import new_task

    def text(words):
        return types.Part(types.TextPart(text=words))

    AGENT = types.Role.agent
    OTHERS = [
        types.DataPart(data={"metres": 3.5}),
        types.FilePart(file=types.FileWithBytes(name="a.bin", bytes=base64.b64encode(b"\0\xff"))),
        types.FilePart(file=types.FileWithUri(uri=f"{url}never", mime_type="text/csv")),
    ]
else:
    from a2a.helpers import new_data_part
    from a2a.helpers import new_task_from_user_message as new_task

    def text(words):
        return types.Part(text=words)

    AGENT = types.Role.ROLE_AGENT
    OTHERS = [
        new_data_part({"metres": 3.5}),
        types.Part(filename="a.bin", raw=b"\0\xff"),
        types.Part(url=f"{url}never", media_type="text/csv"),
    ]


class Behave(AgentExecutor):
    """Does what `conformance::Behaviour` describes. `reply` makes no task, and `parts` has each kind."""

    async def execute(self, context, queue):
        words, updater = (
            context.get_user_input(),
            TaskUpdater(queue, context.task_id, context.context_id),
        )
        word, _, rest = words.partition(": ")
        if context.current_task:
            return await updater.complete(updater.new_agent_message([text(f"answer: {words}")]))
        said[context.context_id].append(words)
        all_said = " | ".join(said[context.context_id])
        if word == "reply":
            await asyncio.sleep(int(rest))
            reply = {"message_id": str(uuid.uuid4()), "context_id": context.context_id}
            return await queue.enqueue_event(
                types.Message(role=AGENT, parts=[text(all_said)], **reply)
            )
        await queue.enqueue_event(new_task(context.message))
        if word == "fail":
            return await updater.failed(updater.new_agent_message([text(rest)]))
        if word == "ask":
            question, last = (
                updater.new_agent_message([text(rest)]),
                {"final": True} if is_older else {},
            )
            return await updater.requires_input(question, **last)
        if word == "sleep":
            await updater.start_work()
            await asyncio.sleep(int(rest))
        await updater.add_artifact([text(all_said), *(OTHERS if word == "parts" else [])])
        await updater.complete()

    async def cancel(self, context, queue):
        await TaskUpdater(queue, context.task_id, context.context_id).cancel()


about = {
    "name": "worker",
    "description": "Behaves.",
    "version": "1",
    "capabilities": types.AgentCapabilities(streaming=streams),
    "default_input_modes": ["text/plain"],
    "default_output_modes": ["text/plain"],
    "skills": [],
}
if is_older:
    from a2a.server.apps import A2AStarletteApplication

    handler = DefaultRequestHandler(Behave(), InMemoryTaskStore())
    app = A2AStarletteApplication(types.AgentCard(url=url, **about), handler).build()
else:
    from a2a.server.routes import create_agent_card_routes, create_jsonrpc_routes
    from starlette.applications import Starlette

    interface = types.AgentInterface(url=url, protocol_binding="JSONRPC", protocol_version="1.0")
    card = types.AgentCard(supported_interfaces=[interface], **about)
    handler = DefaultRequestHandler(Behave(), InMemoryTaskStore(), card)
    app = Starlette(routes=[*create_agent_card_routes(card), *create_jsonrpc_routes(handler, "/")])
uvicorn.run(app, host="127.0.0.1", port=port, log_level="warning")
