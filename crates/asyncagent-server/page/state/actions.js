// What a person can do to a task.

/** @import {Question} from "./questions.js" */
/** @import {Task} from "./tasks.js" */
/** @import {Thread} from "./thread.js" */

import * as api from "./api.js";
import { go } from "./place.js";
import { openQuestion, settle } from "./questions.js";
import { Saved } from "./saved.js";
import { changed } from "./signal.js";
import { refresh } from "./sync.js";
import { isLive, isWorking, tasks, treeOf, wasCutShort } from "./tasks.js";

/** Stands for the id of a task that has yet to be started. */
export const NEW_TASK = "(new)";

/** @type {Saved<string>} What has been typed and not sent, by task. */
const drafts = new Saved("drafts");
/** @type {Saved<{meaning: string, key: string}>} The request of each kind, by task, that the server hasn't confirmed. */
const unconfirmed = new Saved("unconfirmed");
/** @type {Map<string, Promise<unknown>>} By kind and task. */
const underWay = new Map();
/** @type {Map<string, {text: string, failed: boolean}>} What came of the last action, by task. */
const reports = new Map();

/** @param {string} id */
export const draftOf = (id) => drafts.get(id) ?? "";

/** @type {(id: string, text: string) => void} */
export function setDraft(id, text) {
  drafts.set(id, text || undefined);
  // The same words, typed anew, are a new instruction.
  if (!text) unconfirmed.set(`send ${id}`, undefined);
  changed();
}

/** @type {(kind: string, id: string) => boolean} */
export const isUnderWay = (kind, id) => underWay.has(`${kind} ${id}`);

/** @param {string} id */
export const reportOf = (id) => reports.get(id);

/**
 * Runs one action of a kind at a time. No kind holds up another, so a cancel always gets through.
 * @param {string} kind
 * @param {string} id
 * @param {() => Promise<string | void>} action It may give words for the person.
 */
export async function perform(kind, id, action) {
  if (isUnderWay(kind, id)) return;
  reports.delete(id);
  const done = action().then(
    (text) => text && reports.set(id, { text, failed: false }),
    (error) => reports.set(id, { text: api.explain(error), failed: true }),
  );
  underWay.set(`${kind} ${id}`, done);
  changed();
  await done;
  underWay.delete(`${kind} ${id}`);
  refresh(id === NEW_TASK ? "" : id);
  changed();
}

/**
 * Makes one run for what the person means, however often they try. The key goes by the meaning and not
 * by the request, since the buttons change with the task once a first try has reached the server.
 * @param {string} kind
 * @param {string} id
 * @param {unknown} meant
 * @param {object} body
 */
async function createOnce(kind, id, meant, body) {
  const slot = `${kind} ${id}`;
  const meaning = JSON.stringify(meant);
  const earlier = unconfirmed.get(slot);
  const key = earlier?.meaning === meaning ? earlier.key : crypto.getRandomValues(new Uint32Array(4)).join("-");
  unconfirmed.set(slot, { meaning, key });
  const followUp = { assistant_id: tasks.get(id)?.run?.graph_id, keep_settings: true, ...body };
  try {
    const run = await (id === NEW_TASK ? api.createRun(null, body, key) : api.createRun(id, followUp, key));
    unconfirmed.set(slot, undefined);
    return run;
  } catch (error) {
    if (error instanceof api.Unreachable) throw new Error("No reply came from the server. Try again: it won't be done twice.", { cause: error });
    throw error;
  }
}

/** @param {string} content */
function inputOf(content) {
  if (!content.trim()) throw new Error("Write something first.");
  return { messages: [{ role: "user", content }] };
}

/** @param {string} graph */
export const startTask = (graph) =>
  perform("send", NEW_TASK, async () => {
    const text = draftOf(NEW_TASK);
    const description = Array.from(text.slice(0, 400)).slice(0, 200).join("");
    const body = { assistant_id: graph, input: inputOf(text), thread_metadata: { description } };
    const run = await createOnce("send", NEW_TASK, [graph, text], body);
    setDraft(NEW_TASK, "");
    go({ task: run.thread_id, search: "", filter: "" });
  });

/**
 * Sends the task's draft, which drops the question that is shown, and no other.
 * @param {string} id
 * @param {"steer" | "enqueue" | "interrupt"} strategy
 */
export const send = (id, strategy) =>
  perform("send", id, async () => {
    const text = draftOf(id);
    const dropped = openQuestion(tasks.get(id));
    await createOnce("send", id, text, { input: inputOf(text), multitask_strategy: strategy, keep_question: !dropped });
    if (draftOf(id) === text) setDraft(id, "");
    settle(dropped);
  });

/**
 * The question's id goes along, so that a later question can't take this answer.
 * @param {Question} question
 * @param {unknown} value
 */
export const answer = (question, value) =>
  perform("answer", question.task, async () => {
    await createOnce("answer", question.task, [question.key, value], { command: { resume: { [question.id]: value } } });
    settle(question);
  });

/** @param {Task} task */
export const canRetry = ({ run }) => run !== null && wasCutShort(run);

/** @param {Task} task */
export const retry = ({ thread_id: id, run }) => perform("retry", id, async () => void (await createOnce("retry", id, run?.run_id, { retry: true })));

/** @type {(id: string, run: string) => Promise<void>} */
export const unqueue = (id, run) => perform(`unqueue ${run}`, id, async () => void (await api.cancelRun(id, run)));

/**
 * What there is to stop. Only a top-level supervisor can end its turn and leave its tasks.
 * @param {Task} task
 */
export function waysToStop(task) {
  const below = treeOf(task).live.length;
  const hasTasks = below > 0 || task.standby;
  const isInTurn = isWorking(task) || task.run?.status === "waiting";
  return { all: isLive(task) || hasTasks, turnAlone: hasTasks && isInTurn && !task.parent_thread_id, hasTasks, below };
}

/** @type {(id: string, options: {tree: boolean}) => Promise<void>} */
export const cancel = (id, options) =>
  perform(options.tree ? "cancel" : "end turn", id, async () => {
    const dropped = openQuestion(tasks.get(id));
    const earlier = ["send", "answer", "retry"].flatMap((kind) => underWay.get(`${kind} ${id}`) ?? []);
    await api.cancel(id, options);
    settle(dropped);
    if (!earlier.length) return;
    // A request that was overtaken would start the task again.
    await Promise.all(earlier);
    await api.cancel(id, options);
  });

/**
 * Acts only on the changes that the person has been shown.
 * @param {Thread} thread
 * @param {"apply" | "discard"} action
 */
export const review = (thread, action) =>
  perform("review", thread.id, async () => {
    const seen = thread.diff;
    await thread.readDiff();
    if (thread.diff !== seen) throw new Error("The changes are no longer those that you saw, so nothing was done. Look at them again.");
    const outcome = await (await api.workspace(thread.id, action)).text();
    await thread.readDiff();
    return outcome;
  });
