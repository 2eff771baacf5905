// The server's public API. Paths are relative, so the page also works under a prefix.

/** @import {ListedRun, MessagePage, Result, Summary} from "./types.js" */

import { learnTime } from "./clock.js";
import { parse } from "./json.js";
import { Saved } from "./saved.js";

const REPLY_WITHIN = 60_000;

/** @type {Saved<string>} */
const access = new Saved("access");

/** No reply came, so the request may or may not have been carried out. */
export class Unreachable extends Error {
  message = "The server can't be reached.";
}

export class Refused extends Error {
  /**
   * @param {number} status
   * @param {unknown} detail
   */
  constructor(status, detail) {
    super(typeof detail === "string" ? `The server refused (${status}): ${detail}` : `The server answered ${status}.`);
    this.status = status;
  }
}

/** @type {(error: unknown) => string} */
export const explain = (error) => (error instanceof Error ? error.message : String(error));

export const hasKey = () => access.get("key") !== undefined;

/** @param {string} typed */
export function setKey(typed) {
  const key = typed.trim();
  if (!/^[ -~]+$/.test(key)) throw new Error("A key has only printable ASCII characters, so no server can have this one.");
  access.set("key", key);
}

const unreachable = () => Promise.reject(new Unreachable());

/**
 * A GET, or a POST if there is a body.
 * @param {string} path
 * @param {unknown} [body]
 * @param {{headers?: Record<string, string>, signal?: AbortSignal}} [options]
 */
async function request(path, body, { headers = {}, signal = AbortSignal.timeout(REPLY_WITHIN) } = {}) {
  const key = access.get("key");
  const sentAt = Date.now();
  const response = await fetch(path, {
    ...(body === undefined ? {} : { method: "POST", body: JSON.stringify(body) }),
    headers: { ...headers, ...(key === undefined ? {} : { "x-api-key": key }) },
    cache: "no-store",
    signal,
  }).catch(unreachable);
  learnTime(response.headers.get("date"), sentAt);
  if (response.ok) return response;
  const refusal = await response.json().catch(() => null);
  throw new Refused(response.status, refusal?.detail);
}

/** @param {Promise<Response>} reply */
const json = async (reply) => parse(await (await reply).text().catch(unreachable));

/** @param {Promise<Response>} reply */
const bytes = async (reply) => (await reply).blob().catch(unreachable);

/** @param {string} id */
const task = (id) => `tasks/${encodeURIComponent(id)}`;

/** @param {string} id */
const threadRuns = (id) => `threads/${encodeURIComponent(id)}/runs`;

/** @type {(query: object) => Promise<Summary[]>} */
export const search = (query) => json(request("tasks/search", query));

/** @type {(id: string, offset: number, limit: number) => Promise<MessagePage>} */
export const messages = (id, offset, limit) => json(request(`${task(id)}/messages?offset=${offset}&limit=${limit}`));

/** @type {(id: string, limit: number) => Promise<ListedRun[]>} */
export const runs = (id, limit) => json(request(`${task(id)}/runs?limit=${limit}`));

/** @type {(id: string, run: string, offset: number) => Promise<string[]>} */
export const notes = (id, run, offset) => json(request(`${task(id)}/runs/${run}/notes?offset=${offset}`));

/** @type {(id: string, run: string) => Promise<Result?>} */
export const result = async (id, run) => (await json(request("tasks/check", [{ thread_id: id, run_id: run }])))[0];

/** @type {(id: string, run: string, name: string) => Promise<Blob>} */
export const file = (id, run, name) => bytes(request(`${task(id)}/runs/${run}/file?${new URLSearchParams({ name })}`));

/** @type {(id: string, action: "diff" | "apply" | "discard") => Promise<Blob>} */
export const workspace = (id, action) => bytes(request(`${task(id)}/workspace?action=${action}`, {}));

/** @type {() => Promise<{graph_id: string}[]>} */
export const graphs = () => json(request("assistants/search", { limit: 1000 }));

/** @type {(id: string, options: {tree: boolean}) => Promise<unknown>} */
export const cancel = (id, { tree }) => request(`${task(id)}/cancel?tree=${tree}`, {});

/** @type {(id: string, run: string) => Promise<unknown>} */
export const cancelRun = (id, run) => request(`${threadRuns(id)}/${run}/cancel`, {});

/**
 * @param {string?} id The thread, or null for a new one.
 * @param {object} body
 * @param {string} key Requests with the same key make one run.
 * @returns {Promise<{thread_id: string}>}
 */
export const createRun = (id, body, key) =>
  json(request(id === null ? "runs" : threadRuns(id), body, { headers: { "idempotency-key": key } }));

/**
 * The stream of changes, as the fields of each event. A heartbeat has none. `EventSource` can't send a key.
 * @param {string?} after The id of the last event that was read.
 * @param {AbortSignal} signal
 * @returns {AsyncGenerator<{id?: string, event?: string, data?: string}>}
 */
export async function* changes(after, signal) {
  const { body } = await request("tasks/changes", undefined, { headers: after ? { "last-event-id": after } : {}, signal });
  const reader = /** @type {ReadableStream} */ (body).pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (;;) {
    const { done, value } = await reader.read().catch(unreachable);
    if (done) throw new Unreachable();
    const events = (rest + value).split("\n\n");
    rest = events.pop() ?? "";
    for (const event of events) {
      yield Object.fromEntries(Array.from(event.matchAll(/(?:^|\n)(\w+): ?([^\n]*)/g), ([, name, text]) => [name, text]));
    }
  }
}
