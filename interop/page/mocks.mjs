// A model, an MCP server and a proxy that a test controls.

import { once } from "node:events";
import http from "node:http";
import net from "node:net";
import { json } from "node:stream/consumers";

export const PNG = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mP8z8BQDwAEhQGAhKmMIQAAAABJRU5ErkJggg==";

async function listen(server) {
  await once(server.listen(0, "127.0.0.1"), "listening");
  return `http://127.0.0.1:${server.address().port}`;
}

/** A line of a prompt that makes the model call this tool. */
export const call = (name, args) => `call ${name} ${JSON.stringify(args)}`;

/**
 * The model goes by the last paragraph that it is sent. It makes the calls that are written there, and repeats anything
 * else. One that starts with `hold` gets a reply that the test writes, through `held`.
 */
export async function startMocks() {
  const made = [];
  const holding = [];
  let arrived = () => {};
  let callCount = 0;

  function complete({ messages }, response) {
    // A provider gets a row of a person's messages as one.
    const last = [messages.at(-1).content].flat().map((part) => part.text ?? part).join("\n\n").split("\n\n").at(-1);
    const event = (body) => response.write(`data: ${JSON.stringify(body)}\n\n`);
    const begin = () => response.headersSent || response.writeHead(200, { "content-type": "text/event-stream" });
    const reply = {
      write(delta) {
        begin();
        event({ choices: [{ delta: typeof delta === "string" ? { content: delta } : delta }] });
      },
      end(text) {
        const calls = Array.from(text.matchAll(/^call (\w+) (.*)$/gm), ([, name, args], index) => ({ index, id: `call_${callCount++}`, function: { name, arguments: args } }));
        reply.write(calls.length ? { tool_calls: calls } : text);
        event({ choices: [{ delta: {}, finish_reason: "stop" }] });
        event({ choices: [], usage: { prompt_tokens: 7, completion_tokens: 5, total_tokens: 12 } });
        response.end("data: [DONE]\n\n");
      },
      fail: (message) => response.writeHead(401).end(JSON.stringify({ error: { message } })),
    };
    if (!last.startsWith("hold")) return reply.end(/^(call |\{)/.test(last) ? last : `heard: ${last.replaceAll("\n", " ")}`);
    holding.push(reply);
    arrived();
  }

  function serveTools({ id, method, params }, response) {
    if (id === undefined) return response.writeHead(202).end();
    if (method === "tools/call") made.push([params.name, params.arguments]);
    const result = {
      initialize: { protocolVersion: "2025-06-18", capabilities: { tools: {} }, serverInfo: { name: "tools", version: "1" } },
      "tools/list": { tools: ["convert", "deploy", "draw"].map((name) => ({ name, description: name, inputSchema: { type: "object" } })) },
      "tools/call": { content: [params?.name === "draw" ? { type: "image", mimeType: "image/png", data: PNG } : { type: "text", text: "done" }] },
    }[method];
    const outcome = result ? { result } : { error: { code: -32601, message: "no such method" } };
    response.writeHead(200, { "content-type": "application/json" }).end(JSON.stringify({ jsonrpc: "2.0", id, ...outcome }));
  }

  const server = http.createServer(async (request, response) => {
    if (request.method !== "POST") return response.writeHead(405).end();
    const body = await json(request).catch(() => null);
    if (body) (request.url === "/mcp" ? serveTools : complete)(body, response);
  });
  return {
    url: await listen(server),
    /** The name and arguments of each tool call that has run. */
    made,
    async held() {
      if (!holding.length) await new Promise((resume) => (arrived = resume));
      return holding.shift();
    },
    close: () => server.close().closeAllConnections(),
  };
}

/** While it `isSilent`, connections stay open and nothing passes, as on a network that has gone. */
export async function startProxy(target) {
  const sockets = new Set();
  const server = net.createServer((near) => {
    const far = net.connect(Number(new URL(target).port), "127.0.0.1");
    for (const [from, to] of [[near, far], [far, near]]) {
      sockets.add(from);
      from.on("data", (bytes) => proxy.isSilent || to.write(bytes));
      from.on("error", () => to.destroy());
      from.on("close", () => to.end());
    }
  });
  const proxy = {
    url: await listen(server),
    isSilent: false,
    mend() {
      proxy.isSilent = false;
      for (const socket of sockets) socket.destroy();
    },
    close() {
      server.close();
      proxy.mend();
    },
  };
  return proxy;
}
