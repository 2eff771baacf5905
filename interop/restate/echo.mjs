// Restate's side of the benchmark: a handler that answers with its input.
import { createServer } from "node:http2";
import { createEndpointHandler, service } from "@restatedev/restate-sdk";

const echo = service({ name: "echo", handlers: { run: async (_context, text) => text } });
createServer(createEndpointHandler({ services: [echo] })).listen(Number(process.argv[2]), "127.0.0.1");
