"""The official Python SDK, 1.x, as a client of ours: `tour.py URL RECEIVER`."""

import asyncio
import sys
import uuid

from a2a import types
from a2a.client import ClientConfig, create_client
from a2a.helpers import get_data_parts, new_data_part
from a2a.utils.errors import InvalidParamsError, TaskNotCancelableError, TaskNotFoundError

url, receiver = sys.argv[1:]
State = types.TaskState


async def send(client, text, *more, **fields):
    fields.setdefault("message_id", str(uuid.uuid4()))
    message = types.Message(role="ROLE_USER", parts=[types.Part(text=text), *more], **fields)
    return [event async for event in client.send_message(types.SendMessageRequest(message=message))]


async def refused(kind, call):
    try:
        await call
    except kind:
        return True


async def main():
    plain = await create_client(url, ClientConfig(streaming=False))
    streaming = await create_client(url)
    polling = await create_client(url, ClientConfig(streaming=False, polling=True))

    file = types.Part(raw=b"\0\xff", media_type="image/png")
    (first,) = await send(plain, "parts", new_data_part({"n": 1.5}), file, message_id="once")
    (again,) = await send(plain, "other words", message_id="once")
    assert first == again and first.task.status.state == State.TASK_STATE_COMPLETED
    reply, data, file = first.task.artifacts
    assert reply.parts[0].text == "parts" and get_data_parts(data.parts) == [{"n": 1.5}]
    assert (file.parts[0].filename, file.parts[0].raw) == ("image/png", b"\0\xff")
    assert await refused(
        TaskNotCancelableError, plain.cancel_task(types.CancelTaskRequest(id=first.task.id))
    )
    assert await refused(TaskNotFoundError, plain.get_task(types.GetTaskRequest(id="none")))

    events = await send(streaming, "ask: Which colour?", context_id=first.task.context_id)
    assert events[-1].status_update.status.message.parts[0].text == "Which colour?"
    events = await send(streaming, "blue", task_id=events[0].task.id)
    assert events[-2].artifact_update.artifact.parts[0].text == "answer: blue"
    (failed,) = await send(plain, "fail: no paper", context_id=first.task.context_id)
    assert failed.task.status.message.parts[0].text == "no paper"

    query = {"context_id": first.task.context_id, "page_size": 2}
    page = await plain.list_tasks(types.ListTasksRequest(**query))
    rest = await plain.list_tasks(types.ListTasksRequest(**query, page_token=page.next_page_token))
    assert [task.id for task in [*page.tasks, *rest.tasks]] == [
        failed.task.id,
        events[0].task.id,
        first.task.id,
    ]
    assert (
        await plain.list_tasks(types.ListTasksRequest(**query, status="TASK_STATE_FAILED"))
    ).total_size == 1

    id = (await send(polling, "sleep: 600"))[0].task.id
    push = types.TaskPushNotificationConfig(task_id=id, id="p", url=receiver, token="t0ken")
    assert await plain.create_task_push_notification_config(push) == push
    listed = types.ListTaskPushNotificationConfigsRequest(task_id=id)
    assert list((await plain.list_task_push_notification_configs(listed)).configs) == [push]
    await plain.delete_task_push_notification_config(
        types.DeleteTaskPushNotificationConfigRequest(task_id=id, id="p")
    )
    assert not (await plain.list_task_push_notification_configs(listed)).configs
    unfit = types.TaskPushNotificationConfig(task_id=id, url="file:///notes")
    assert await refused(InvalidParamsError, plain.create_task_push_notification_config(unfit))
    await plain.create_task_push_notification_config(push)
    async for event in streaming.subscribe(types.SubscribeToTaskRequest(id=id)):
        if event.HasField("task"):
            await plain.cancel_task(types.CancelTaskRequest(id=id))
    assert event.status_update.status.state == State.TASK_STATE_CANCELED


asyncio.run(main())
