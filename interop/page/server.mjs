// The binary under test, in a folder of its own.

import assert from "node:assert/strict";
import { spawn } from "node:child_process";
import { once } from "node:events";
import { mkdtempSync, rmSync, writeFileSync } from "node:fs";
import http from "node:http";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { createInterface } from "node:readline";
import { text } from "node:stream/consumers";

const [binary] = process.argv.slice(2);

export class Server {
  folder = mkdtempSync(join(tmpdir(), "page-"));
  url = "http://127.0.0.1:0";

  constructor(config) {
    writeFileSync(join(this.folder, "asyncagent.toml"), config);
  }

  /** A second start is on the same port. */
  async start({ args = ["serve", "--store", "memory"], key } = {}) {
    this.key = key;
    this.process = spawn(binary, [...args, "--listen", new URL(this.url).host], {
      cwd: this.folder,
      env: { PATH: process.env.PATH, HOME: this.folder, ...(key && { ASYNCAGENT_API_KEY: key }) },
    });
    // A test that crashes must leave no server behind.
    const stop = () => this.process.kill("SIGKILL");
    process.on("exit", stop);
    this.exited = once(this.process, "close").finally(() => process.off("exit", stop));
    let log = "";
    this.process.stderr.on("data", (bytes) => (log += bytes));
    const lines = createInterface(this.process.stdout);
    const listening = new Promise((resolve) => lines.on("line", (line) => line.includes("http://") && resolve(line.match(/http:\/\/[\d.:]+/)[0])));
    this.url = await Promise.race([listening, this.exited.then(() => assert.fail(`The server exited: ${log}`))]);
  }

  async kill() {
    this.process?.kill("SIGKILL");
    await this.exited;
  }

  async remove() {
    await this.kill();
    rmSync(this.folder, { recursive: true, maxRetries: 10 });
  }

  async request(method, path, body, key = this.key) {
    // Twenty thousand of these cost far less than with `fetch`.
    const sent = http.request(this.url + path, { method, headers: key ? { "x-api-key": key } : {} }).end(JSON.stringify(body));
    const [response] = await once(sent, "response");
    const reply = await text(response);
    assert.ok(response.statusCode < 300, `${path}: ${reply}`);
    return reply && JSON.parse(reply);
  }

  post(path, body = {}, key = this.key) {
    return this.request("POST", path, body, key);
  }

  /** Starts a task, and gives its id. */
  async task(graph, messages, description, metadata) {
    const run = await this.post("/runs", { assistant_id: graph, input: { messages }, thread_metadata: { description, ...metadata } });
    return run.thread_id;
  }

  /** Makes a thread with no run, and gives its id. */
  async thread(description, metadata, id) {
    return (await this.post("/threads", { thread_id: id, metadata: { description, ...metadata } })).thread_id;
  }

  async summary(id) {
    return (await this.post("/tasks/search", { ids: [id] }))[0];
  }

  /** The text of each message that a person has sent to a task, with those that are queued. */
  async instructions(id) {
    const { messages, queued } = await this.request("GET", `/tasks/${id}/messages`);
    return [...messages.filter(({ type }) => type === "human").map(({ content }) => content), ...queued];
  }
}
