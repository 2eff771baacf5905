// Uses a server through the real JavaScript SDK.
import assert from "node:assert/strict";
import { Client } from "@langchain/langgraph-sdk";

const { assistants, runs, threads } = new Client({ apiUrl: process.argv[2], apiKey: null });
const say = (content) => ({ input: { messages: [{ role: "user", content }] } });
const last = (values) => values.messages.at(-1).content;

assert.equal((await assistants.search({ graphId: "worker" }))[0].graph_id, "worker");
const { thread_id: thread } = await threads.create({ metadata: { from: "js" } });
const run = await runs.create(thread, "worker", say("héllo"));
assert.equal(last(await runs.join(thread, run.run_id)), "héllo");
assert.equal((await runs.get(thread, run.run_id)).status, "success");
assert.equal(last((await threads.getState(thread)).values), "héllo");
assert.equal((await threads.getHistory(thread)).length, 2);
assert.equal((await threads.search({ metadata: { from: "js" } }))[0].thread_id, thread);
await assert.rejects(runs.wait(thread, "worker", say("fail: no paper")), /no paper/);

const { __interrupt__: asked } = await runs.wait(thread, "worker", say("ask: which?"));
assert.equal(asked[0].value, "which?");
assert.equal(last(await runs.wait(thread, "worker", { command: { resume: "this" } })), "answer: this");

const streamMode = ["values", "updates", "messages-tuple"];
const parts = [];
for await (const part of runs.stream(thread, "worker", { ...say("hi"), streamMode })) parts.push(part);
assert.deepEqual(parts.map((part) => part.event), ["metadata", "values", "messages", "updates", "values"]);
const rest = [];
const rejoin = { lastEventId: parts[2].id, streamMode };
for await (const part of runs.joinStream(thread, parts[0].data.run_id, rejoin)) rest.push(part);
assert.deepEqual(rest, parts.slice(3));

const slow = await runs.create(thread, "worker", say("sleep: 600"));
await runs.cancel(thread, slow.run_id, true);
assert.equal((await runs.list(thread))[0].status, "interrupted");
await threads.delete(thread);
assert.equal(await threads.count({ metadata: { from: "js" } }), 0);
console.log("ok");
