// The server's public API. Paths are relative, so the page also works under a prefix.

/**
 * @typedef {{id: string, value: any}} Question
 * @typedef {{run_id: string, graph_id: string, status: string, created_at: string,
 *   started_at: string?, updated_at: string, steps: number, activity: string?, error: string?,
 *   question: Question?}} Run
 * @typedef {{thread_id: string, parent_thread_id: string?, subagent_name: string?,
 *   description: string, created_at: string, message_count: number,
 *   standby: boolean, usage: {total_tokens: number}, run: Run?}} Summary
 * @typedef {{type: string, content: string | any[], name: string?, status?: string,
 *   tool_calls?: {name: string, args: unknown}[], response_metadata?: Record<string, any>}} Message
 */

const KEY = "asyncagent-key";

/** The server wants a key, or another one. */
export class Locked extends Error {}

export const hasKey = () => sessionStorage.getItem(KEY) !== null;

/** @param {string} key */
export const setKey = (key) => sessionStorage.setItem(KEY, key.trim());

/**
 * A GET, or a POST if there is a body.
 * @param {string} path
 * @param {unknown} [body]
 * @param {{headers?: Record<string, string>, signal?: AbortSignal}} [options]
 */
async function request(path, body, { headers = {}, signal = AbortSignal.timeout(30_000) } = {}) {
  const key = sessionStorage.getItem(KEY);
  if (key !== null && !/^[ -~]*$/.test(key)) throw new Locked();
  const response = await fetch(path, {
    ...(body === undefined ? {} : { method: "POST", body: JSON.stringify(body) }),
    headers: { ...headers, ...(key === null ? {} : { "x-api-key": key }) },
    signal,
  }).catch(() => Promise.reject(new Error("The server can't be reached.")));
  if (response.status === 401) throw new Locked("The server wants its key.");
  if (response.ok) return response;
  const refusal = await response.json().catch(() => ({}));
  throw new Error(refusal.detail ?? `The server answered ${response.status}.`);
}

/** @type {(query: object) => Promise<Summary[]>} */
export const search = async (query) => (await request("tasks/search", query)).json();

/** @type {(id: string, offset: number, limit: number) => Promise<{messages: Message[], draft: string?, queued: string[]}>} */
export const messages = async (id, offset, limit) =>
  (await request(`tasks/${encodeURIComponent(id)}/messages?offset=${offset}&limit=${limit}`)).json();

/** @type {() => Promise<{graph_id: string}[]>} */
export const graphs = async () => (await request("assistants/search", { limit: 1000 })).json();

/** @param {string} id */
export const cancel = (id) => request(`tasks/${encodeURIComponent(id)}/cancel`, {});

/** A request that got no reply is sent again under the same key, so that it makes one run. */
let unanswered = { request: "", key: "" };

/**
 * @param {string | null} id The thread, or null for a new one.
 * @param {object} body
 * @returns {Promise<{thread_id: string}>}
 */
export async function createRun(id, body) {
  const path = id === null ? "runs" : `threads/${encodeURIComponent(id)}/runs`;
  const sent = JSON.stringify([path, body]);
  if (unanswered.request !== sent) {
    unanswered = { request: sent, key: crypto.getRandomValues(new Uint32Array(4)).join("-") };
  }
  const response = await request(path, body, { headers: { "idempotency-key": unanswered.key } });
  unanswered = { request: "", key: "" };
  return response.json();
}

/**
 * Tells of each changed thread until the stream ends, and gives null when any may have changed.
 * `EventSource` can't send a key.
 * @param {(id: string?) => void} changed
 * @param {AbortSignal} signal
 */
export async function watch(changed, signal) {
  const { body } = await request("tasks/changes", undefined, { signal });
  const reader = /** @type {ReadableStream} */ (body).pipeThrough(new TextDecoderStream()).getReader();
  changed(null);
  let rest = "";
  for (let chunk = await reader.read(); !chunk.done; chunk = await reader.read()) {
    const lines = (rest + chunk.value).split("\n");
    rest = lines.pop() ?? "";
    for (const line of lines) {
      if (line.startsWith("data:")) changed(JSON.parse(line.slice(5)).thread_id ?? null);
    }
  }
}
