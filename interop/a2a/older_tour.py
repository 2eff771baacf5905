"""The official Python SDK for A2A 0.3 as a client of ours: `older_tour.py URL RECEIVER`."""

import asyncio
import sys

from a2a import types
from a2a.client import ClientConfig, ClientFactory, create_text_message_object

url, receiver = sys.argv[1:]


async def send(client, text, *more, **fields):
    message = create_text_message_object(content=text).model_copy(update=fields)
    message.parts += map(types.Part, more)
    return [task async for task, _ in client.send_message(message)][-1]


async def main():
    for streaming in (True, False):
        client = await ClientFactory.connect(url, ClientConfig(streaming=streaming))
        asked = await send(client, "ask: Which colour?")
        assert asked.status.state == types.TaskState.input_required
        done = await send(client, "blue", task_id=asked.id)
        assert done.artifacts[0].parts[0].root.text == "answer: blue"
        file = types.FilePart(file=types.FileWithBytes(bytes="AP8=", mime_type="image/png"))
        done = await send(client, "parts", types.DataPart(data={"state": "working"}), file)
        _, data, file = (artifact.parts[0].root for artifact in done.artifacts)
        assert data.data == {"state": "working"} and file.file.bytes == "AP8="

    client = await ClientFactory.connect(url, ClientConfig(streaming=False, polling=True))
    id = (await send(client, "sleep: 600")).id
    secret = types.PushNotificationAuthenticationInfo(schemes=["Bearer"], credentials="s3cret")
    config = types.PushNotificationConfig(id="p", url=receiver, authentication=secret)
    push = types.TaskPushNotificationConfig(task_id=id, push_notification_config=config)
    assert await client.set_task_callback(push) == push
    assert await client.get_task_callback(types.GetTaskPushNotificationConfigParams(id=id)) == push
    assert (
        await client.cancel_task(types.TaskIdParams(id=id))
    ).status.state == types.TaskState.canceled
    assert (await client.get_task(types.TaskQueryParams(id=id))).history[0].role == types.Role.user


asyncio.run(main())
