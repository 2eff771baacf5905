// The threads that the page knows of, and their order as trees.

import { plain } from "./show.js";

/**
 * @typedef {import("./api.js").Summary} Summary
 * @typedef {Summary & {status: string, purpose: string, agent: string, words: string,
 *   created: number, started: number?, ended: number?}} Task
 * @typedef {{task: Task, depth: number, children: number, tasks: number, open: boolean}} Row
 */

/** The most threads that are kept: those that changed last. */
export const KEPT = 20_000;

export const STATUSES = ["running", "waiting", "pending", "idle", "success", "error", "timeout", "cancelled"];

/** @type {Map<string, Task>} In the order of their last changes. */
export const tasks = new Map();

/** @param {Task} task */
export const isWorking = ({ run }) => run?.status === "running" || run?.status === "pending";

/** @type {(task: Task, now: number) => number?} */
export const elapsed = ({ started, ended }, now) => (started === null ? null : (ended ?? now) - started);

/**
 * Milliseconds with their fraction, since one turn's launches are closer than that.
 * @param {string} text
 */
const instant = (text) => Date.parse(`${text.slice(0, 19)}Z`) + Number(`0${text.slice(19, -1)}`) * 1000;

/** @param {Summary} summary */
export function remember(summary) {
  const { thread_id: id, run } = summary;
  const purpose = plain(summary.description.trim()) || id;
  const agent = plain(summary.subagent_name ?? run?.graph_id ?? "");
  const rests = !run || (summary.standby && run.status === "success");
  const goesOn = run?.status === "running";
  tasks.delete(id);
  tasks.set(id, {
    ...summary,
    status: rests ? "idle" : run.status,
    purpose,
    agent,
    words: `${purpose} ${agent} ${id}`.toLowerCase(),
    created: instant(summary.created_at),
    started: run?.started_at ? instant(run.started_at) : null,
    ended: run && !goesOn ? instant(run.updated_at) : null,
  });
}

export function forgetOldest() {
  for (const id of tasks.keys()) {
    if (tasks.size <= KEPT) return;
    tasks.delete(id);
  }
}

/**
 * The newest trees first, each with its tasks in the order of their launches. A match is shown
 * with the threads above it.
 * @param {{text: string, status: string?}} filter
 * @param {Set<string>} closed
 * @returns {{rows: Row[], counts: Map<string, number>}}
 */
export function arrange({ text, status }, closed) {
  const wanted = text.toLowerCase().split(/\s+/).filter(Boolean);
  /** @type {Map<string, number>} */
  const counts = new Map();
  /** @type {Map<Task | undefined, Task[]>} */
  const below = new Map();
  /** @type {Set<Task>} */
  const shown = new Set();
  /** @type {Map<string?, number>} */
  const launched = new Map();
  for (const match of tasks.values()) {
    launched.set(match.parent_thread_id, (launched.get(match.parent_thread_id) ?? 0) + 1);
    if (!wanted.every((word) => match.words.includes(word))) continue;
    counts.set(match.status, (counts.get(match.status) ?? 0) + 1);
    if (status !== null && match.status !== status) continue;
    /** @type {Task | undefined} */
    let task = match;
    while (task && !shown.has(task)) {
      shown.add(task);
      const parent = parentOf(task);
      const siblings = below.get(parent);
      if (siblings) siblings.push(task);
      else below.set(parent, [task]);
      task = parent;
    }
  }

  /** @type {Row[]} */
  const rows = [];
  const stack = (below.get(undefined) ?? []).sort(byLaunch).map((task) => ({ task, depth: 0 }));
  for (let next = stack.pop(); next; next = stack.pop()) {
    const children = below.get(next.task) ?? [];
    const open = !closed.has(next.task.thread_id);
    rows.push({ ...next, children: children.length, tasks: launched.get(next.task.thread_id) ?? 0, open });
    if (!open) continue;
    for (const task of children.sort(byLaunch).reverse()) stack.push({ task, depth: next.depth + 1 });
  }
  return { rows, counts };
}

/** @type {(a: Task, b: Task) => number} */
const byLaunch = (a, b) => a.created - b.created || (a.thread_id < b.thread_id ? -1 : 1);

/**
 * Odd metadata can make a loop of parents. Each thread in one then stands alone.
 * @param {Task} task
 */
function parentOf(task) {
  const above = (/** @type {Task} */ below) => tasks.get(below.parent_thread_id ?? "");
  let top = above(task);
  for (let depth = 0; top && depth < 100; depth++) top = above(top);
  return top ? undefined : above(task);
}
