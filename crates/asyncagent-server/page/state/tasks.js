// The threads that the page knows of, and what follows from them.

/** @import {Summary} from "./types.js" */

/**
 * @typedef {Summary & {status: string, purpose: string, agent: string, words: string,
 *   created: number, started: number?, ended: number?}} Task
 * @typedef {{children: number, live: Task[], tokens: number}} Tree What is under a task. `tokens` has its own too.
 */

/** The most threads at rest that are kept: those that changed last. */
export const KEPT = 20_000;
const MAX_DEPTH = 100;

export const STATUSES = ["running", "waiting", "pending", "idle", "success", "error", "timeout", "cancelled"];

/** @type {Map<string, Task>} In the order of their last changes. */
const known = new Map();
/** @type {ReadonlyMap<string, Task>} */
export const tasks = known;

/** Grows with each change, so that what is worked out from the tasks can be kept until then. */
export let version = 0;

/** @type {(task: Summary) => boolean} */
export const isWorking = ({ run }) => run?.status === "running" || run?.status === "pending";

/** @type {(task: Summary) => boolean} */
export const isLive = (task) => isWorking(task) || task.run?.status === "waiting" || task.standby;

/** @type {(run: {status: string}) => boolean} */
export const wasCutShort = ({ status }) => ["error", "timeout", "cancelled"].includes(status);

/** @type {(task: Task, now: number) => number?} */
export const elapsed = ({ started, ended }, now) => (started === null ? null : (ended ?? now) - started);

/**
 * Text as search compares it: with no case and no accents.
 * @param {string} text
 */
export const searchable = (text) => text.normalize("NFKD").replace(/[\u0300-\u036f]/g, "").toLowerCase();

/**
 * Milliseconds with their fraction, since one turn's launches are closer than that.
 * @param {string} text
 */
const instant = (text) => Date.parse(`${text.slice(0, 19)}Z`) + Number(`0${text.slice(19, -1)}`) * 1000;

/** @param {Summary} summary */
function statusOf({ run, standby }) {
  // A supervisor whose tasks will wake it isn't over, however its last turn was ended.
  return !run || (standby && ["success", "cancelled"].includes(run.status)) ? "idle" : run.status;
}

/** @param {Summary} summary */
export function remember(summary) {
  const { thread_id: id, run } = summary;
  const agent = summary.subagent_name ?? run?.graph_id ?? "";
  forget(id);
  known.set(id, {
    ...summary,
    status: statusOf(summary),
    purpose: summary.description.trim() || id,
    agent,
    words: searchable(`${summary.description} ${agent} ${summary.owner ?? ""}`),
    created: instant(summary.created_at),
    started: run?.started_at ? instant(run.started_at) : null,
    ended: run && run.status !== "running" ? instant(run.updated_at) : null,
  });
}

/** @param {string} id */
export function forget(id) {
  known.delete(id);
  version++;
}

export function forgetAll() {
  known.clear();
  version++;
}

/** @param {string[]} inUse */
export function forgetOldest(inUse) {
  for (const [id, task] of known) {
    if (known.size <= KEPT) return;
    if (!isLive(task) && !inUse.includes(id)) forget(id);
  }
}

/** @param {Task} task */
function namedParent(task) {
  const parent = known.get(task.parent_thread_id ?? "");
  // Anyone can write another's thread into their metadata.
  return parent?.owner === task.owner ? parent : undefined;
}

/**
 * Odd metadata can make a loop of parents. Each thread in one then stands alone.
 * @param {Task} task
 */
export function parentOf(task) {
  let top = namedParent(task);
  for (let depth = 0; top && depth < MAX_DEPTH; depth++) top = namedParent(top);
  return top ? undefined : namedParent(task);
}

/**
 * A question that a supervisor passes up counts once, where it was first asked.
 * @param {Task} task
 */
export function waitsForPerson({ run, parent_thread_id: parent }) {
  if (!run?.question) return false;
  const source = known.get(run.question.value?.asked_by_task);
  if (source?.run?.question && !source.run.for_supervisor) return false;
  return !(run.for_supervisor && parent);
}

/**
 * Keeps a result until the tasks change.
 * @template T
 * @param {() => T} workOut
 */
function perVersion(workOut) {
  /** @type {{version: number, value: T} | undefined} */
  let kept;
  return () => {
    if (kept?.version !== version) kept = { version, value: workOut() };
    return kept.value;
  };
}

/** The longest wait first. */
export const waitingForPerson = perVersion(() => [...known.values()].filter(waitsForPerson).sort((a, b) => (a.ended ?? 0) - (b.ended ?? 0)));

/** @type {(task: Task) => Tree} */
const alone = (task) => ({ children: 0, live: [], tokens: task.usage.total_tokens });

const trees = perVersion(() => {
  /** @type {Map<Task, Tree>} */
  const all = new Map();
  for (const task of known.values()) {
    const parent = parentOf(task);
    for (let above = parent; above; above = parentOf(above)) {
      const tree = all.get(above) ?? alone(above);
      all.set(above, tree);
      tree.tokens += task.usage.total_tokens;
      if (above === parent) tree.children++;
      if (isLive(task)) tree.live.push(task);
    }
  }
  return all;
});

/** @param {Task} task */
export const treeOf = (task) => trees().get(task) ?? alone(task);
