// What has been read of the open thread: its messages, runs, notes, result and changes.

/** @import {ListedRun, Message, Result} from "./types.js" */
/** @import {Task} from "./tasks.js" */

import * as api from "./api.js";
import { place } from "./place.js";
import { changed } from "./signal.js";
import { isWorking, wasCutShort } from "./tasks.js";

/** How many messages are read at first, and then on request. */
const PAGE = 50;
const LARGEST_PAGE = 1000;

/**
 * One thing in a transcript. An entry's `key` stays the same for as long as what it shows does.
 * @typedef {{key: unknown} & ({message: Message} | {note: string} | {ending: ListedRun})} Entry
 */

/**
 * Whether it stands for a question that got no answer. With no call to mark, the server has only words for that.
 * @param {Message} message
 */
export const tellsOfDroppedQuestion = ({ response_metadata: metadata }) => metadata?.unanswered === "dropped";

export class Thread {
  /** The position of the first of `messages`. */
  first = 0;
  /** @type {Message[]} */
  messages = [];
  /** The reply that is being written. */
  draft = "";
  /** @type {{run: string, text: string}[]} */
  queued = [];
  /** @type {ListedRun[]} Newest first. */
  runs = [];
  /** @type {Map<string, string[]>} By run. */
  notes = new Map();
  /** @type {(Result & {run: string})?} */
  result = null;
  /** @type {string?} What its workspace has that hasn't been applied, or null if it has no workspace. */
  diff = null;
  /** Why it couldn't be read. */
  problem = "";
  /** The summary's run and count of messages, when it was last read. */
  #readAt = "";
  /** The summary's run and its status, when its result and changes were last read. */
  #outcomeAt = "";
  #reading = Promise.resolve();
  #readingDiff = Promise.resolve();

  /** @param {string} id */
  constructor(id) {
    this.id = id;
  }

  get end() {
    return this.first + this.messages.length;
  }

  /**
   * Each read builds on what the last has left, so they take turns.
   * @param {() => Promise<void>} read
   */
  #inTurn(read) {
    const done = this.#reading.then(read).finally(changed);
    this.#reading = done.catch(() => {});
    return done;
  }

  /** @param {Task} task */
  catchUp(task) {
    return this.#inTurn(async () => {
      const state = JSON.stringify([task.run, task.message_count]);
      try {
        if (state !== this.#readAt || isWorking(task)) await this.#readTranscript(task);
        this.#readAt = state;
        await this.#readOutcome(task);
        this.problem = "";
      } catch (error) {
        // A damaged thread is its own trouble, and not the connection's.
        if (!(error instanceof api.Refused && [404, 409].includes(error.status))) throw error;
        this.problem = error.message;
      }
    });
  }

  /** @param {Task} task */
  async #readTranscript(task) {
    const count = task.message_count;
    const startsOver = !this.#readAt || count < this.first;
    const first = startsOver ? Math.max(0, count - PAGE) : this.first;
    // A run's messages can be taken back when it ends, so they are read once more then.
    const [latest] = this.runs;
    const hasEnded = latest && (latest.run_id !== task.run?.run_id || latest.status !== task.run.status);
    const trusted = Math.min(this.end, count, hasEnded ? (latest.messages?.start ?? first) : Infinity);
    const from = startsOver ? first : Math.max(first, trusted);

    const messages = this.messages.slice(0, from - first);
    let page;
    do {
      page = await api.messages(this.id, first + messages.length, LARGEST_PAGE);
      for (const message of page.messages) {
        const held = this.messages[messages.length];
        messages.push(JSON.stringify(held) === JSON.stringify(message) ? held : message);
      }
    } while (page.messages.length === LARGEST_PAGE);
    const { queued, queued_runs: queuedRuns, draft } = page;

    await this.#readRuns(first, messages.length);
    this.first = first;
    this.messages = messages;
    this.draft = draft ?? "";
    this.queued = queued.map((text, position) => ({ text, run: queuedRuns[position] }));
  }

  /**
   * Reads the runs, with their notes, that belong among the last `count` messages.
   * @param {number} first
   * @param {number} count
   */
  async #readRuns(first, count) {
    // The margin is for runs that wrote nothing.
    const listed = await api.runs(this.id, Math.min(count + 100, LARGEST_PAGE));
    const runs = listed.filter((run) => run.messages);
    for (const run of runs) {
      const notes = this.notes.get(run.run_id) ?? [];
      const isInReach = run === runs[0] || (run.messages?.end ?? 0) >= first;
      while (isInReach && notes.length < run.notes) {
        const more = await api.notes(this.id, run.run_id, notes.length);
        if (!more.length) break;
        notes.push(...more);
        this.notes.set(run.run_id, notes);
      }
    }
    this.runs = runs;
  }

  /** @param {Task} task */
  async #readOutcome(task) {
    const { run } = task;
    const outcome = `${run?.run_id} ${run?.status}`;
    if (!run || outcome === this.#outcomeAt) return;
    this.result = isWorking(task) ? null : { ...(await api.result(this.id, run.run_id)), run: run.run_id };
    this.#outcomeAt = outcome;
    // Git can be slow, so nothing waits for this. If it fails, the next round tries again.
    this.readDiff().catch(() => (this.#outcomeAt = ""));
  }

  /** These take turns too, so that an older diff can't replace a newer. */
  readDiff() {
    const read = () => this.#fetchDiff();
    this.#readingDiff = this.#readingDiff.then(read, read);
    return this.#readingDiff;
  }

  async #fetchDiff() {
    try {
      this.diff = await (await api.workspace(this.id, "diff")).text();
    } catch (error) {
      // That is how the server says that a task has no workspace.
      if (!(error instanceof api.Refused && [404, 409, 422].includes(error.status))) throw error;
      this.diff = null;
    }
    changed();
  }

  readEarlier() {
    return this.#inTurn(async () => {
      const first = Math.max(0, this.first - PAGE);
      const { messages } = await api.messages(this.id, first, this.first - first);
      await this.#readRuns(first, this.end - first);
      this.messages = [...messages, ...this.messages];
      this.first = first;
    });
  }

  /** The messages, with each run's notes and its failure or cancel after the last that it wrote. */
  entries() {
    /** @type {Map<number, Entry[]>} */
    const after = new Map();
    for (const run of this.runs) {
      const end = Math.min(run.status === "running" ? Infinity : (run.messages?.end ?? 0), this.end);
      /** @type {Entry[]} */
      const own = (this.notes.get(run.run_id) ?? []).map((note, position) => ({ key: `${run.run_id} ${position}`, note }));
      if (wasCutShort(run) && !run.goes_on) own.push({ key: run.run_id, ending: run });
      after.set(end, [...own, ...(after.get(end) ?? [])]);
    }
    const rest = this.messages.flatMap((message, index) => [{ key: message, message }, ...(after.get(this.first + index + 1) ?? [])]);
    return [...(after.get(this.first) ?? []), ...rest];
  }

  /** Whether its latest run began by dropping a question. */
  get droppedQuestion() {
    const [latest] = this.runs;
    if (!latest?.messages || latest.status === "cancelled") return false;
    return this.messages.slice(Math.max(0, latest.messages.start - this.first)).some(tellsOfDroppedQuestion);
  }
}

let open = new Thread("");

/** The thread that the address names. */
export function openThread() {
  if (open.id !== place.task) open = new Thread(place.task);
  return open;
}

export function forgetThread() {
  open = new Thread("");
}
