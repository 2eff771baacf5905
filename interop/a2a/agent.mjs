// The conformance suite's agent on the official JavaScript SDK: agent.mjs PORT
import { setTimeout as sleep } from "node:timers/promises";
import { AgentCard, Task, TaskArtifactUpdateEvent, TaskStatusUpdateEvent } from "@a2a-js/sdk";
import { AgentEvent, DefaultRequestHandler, InMemoryTaskStore } from "@a2a-js/sdk/server";
import { UserBuilder, agentCardHandler, jsonRpcHandler } from "@a2a-js/sdk/server/express";
import express from "express";

const port = Number(process.argv[2]);
const [said, contexts, cancelled] = [new Map(), new Map(), new Set()];

function report(bus, taskId, state, text) {
  const message = text && { messageId: crypto.randomUUID(), role: "ROLE_AGENT", parts: [{ text }] };
  const status = { state: `TASK_STATE_${state}`, message, timestamp: new Date().toISOString() };
  const update = { taskId, contextId: contexts.get(taskId), status };
  bus.publish(AgentEvent.statusUpdate(TaskStatusUpdateEvent.fromJSON(update)));
  bus.finished();
}

const executor = {
  async execute({ taskId, contextId, task, userMessage }, bus) {
    const words = userMessage.parts[0].content.value;
    const [word, rest] = words.split(": ");
    contexts.set(taskId, contextId);
    const working = Task.fromJSON({ id: taskId, contextId, status: { state: "TASK_STATE_WORKING" } });
    bus.publish(AgentEvent.task({ ...working, history: task?.history ?? [userMessage] }));
    if (task) return report(bus, taskId, "COMPLETED", `answer: ${words}`);
    said.set(contextId, [...(said.get(contextId) ?? []), words]);
    const text = said.get(contextId).join(" | ");
    if (word === "fail") return report(bus, taskId, "FAILED", rest);
    if (word === "ask") return report(bus, taskId, "INPUT_REQUIRED", rest);
    if (word === "sleep") await sleep(1000 * Number(rest));
    if (cancelled.has(taskId)) return;
    const update = { taskId, contextId, artifact: { artifactId: "a", parts: [{ text }] } };
    bus.publish(AgentEvent.artifactUpdate(TaskArtifactUpdateEvent.fromJSON(update)));
    report(bus, taskId, "COMPLETED");
  },
  async cancelTask(taskId, bus) {
    cancelled.add(taskId);
    report(bus, taskId, "CANCELED");
  },
};

const card = AgentCard.fromJSON({
  name: "worker",
  version: "1",
  capabilities: { streaming: true },
  supportedInterfaces: [{ url: `http://127.0.0.1:${port}/rpc`, protocolBinding: "JSONRPC", protocolVersion: "1.0" }],
});
const requestHandler = new DefaultRequestHandler(card, new InMemoryTaskStore(), executor);
express()
  .use("/.well-known/agent-card.json", agentCardHandler({ agentCardProvider: requestHandler }))
  .use("/rpc", jsonRpcHandler({ requestHandler, userBuilder: UserBuilder.noAuthentication }))
  .listen(port, "127.0.0.1");
