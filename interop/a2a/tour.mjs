// The official JavaScript SDK as a client of ours: tour.mjs URL
import assert from "node:assert/strict";
import { ListTasksRequest, SendMessageRequest, TaskState } from "@a2a-js/sdk";
import { ClientFactory } from "@a2a-js/sdk/client";

const client = await new ClientFactory().createFromUrl(`${process.argv[2]}/`);
const request = (text, more = {}, configuration = {}) =>
  SendMessageRequest.fromJSON({
    message: { messageId: crypto.randomUUID(), role: "ROLE_USER", parts: [{ text }], ...more },
    configuration,
  });
const reply = (task) => task.artifacts[0].parts[0].content.value;

const asked = await client.sendMessage(request("ask: Which colour?"));
assert.equal(asked.status.state, TaskState.TASK_STATE_INPUT_REQUIRED);
assert.equal(reply(await client.sendMessage(request("blue", { taskId: asked.id }))), "answer: blue");

const kinds = [];
for await (const { payload } of client.sendMessageStream(request("more", { contextId: asked.contextId }))) {
  kinds.push(payload.$case);
}
assert.deepEqual([kinds[0], ...kinds.slice(-2)], ["task", "artifactUpdate", "statusUpdate"]);
const listed = await client.listTasks(ListTasksRequest.fromJSON({ contextId: asked.contextId }));
assert.equal(listed.totalSize, 2);
assert.equal(reply(await client.getTask({ id: listed.tasks[0].id })), "ask: Which colour? | more");

const { id } = await client.sendMessage(request("sleep: 600", {}, { returnImmediately: true }));
let last;
for await (const { payload } of client.resubscribeTask({ id })) {
  if (payload.$case === "task") await client.cancelTask({ id });
  last = payload.value;
}
assert.equal(last.status.state, TaskState.TASK_STATE_CANCELED);
await assert.rejects(client.getTask({ id: "none" }), /not found/i);
