// The question that a person is looking at, and what their reply to it means.
//
// A question stays on show until they have answered it or been told that it is gone. So the next one
// never slips under a button that they are about to press.

/** @import {ProposedCall} from "./types.js" */
/** @import {Task} from "./tasks.js" */

import { asText, fieldsOf, parse } from "./json.js";
import { Saved } from "./saved.js";
import { changed } from "./signal.js";

/**
 * @typedef {object} Question
 * @property {string} key Also tells it from the same question in a later run.
 * @property {string} id
 * @property {string} task
 * @property {string} text
 * @property {ProposedCall[]} calls Those that it asks to approve, if any.
 * @property {boolean} forSupervisor
 *
 * @typedef {object} Reply What the person has put in so far.
 * @property {string} key That of its question.
 * @property {string} words
 * @property {number[]} refused The places of the calls that they have unticked.
 * @property {Record<number, Record<string, string>>} edits The text of each argument that they have changed, by call.
 */

/** A click that comes sooner after a question was aimed at whatever was there before. */
const TIME_TO_NOTICE = 600;

/** @type {Saved<Reply>} By task. */
const replies = new Saved("replies");
/** @type {Question?} */
let shown = null;
/** @type {Question?} The last that was on show for long enough to be noticed. */
let noticed = null;
/** @type {Question?} One that was answered or dropped from here, until its task's summary knows that. */
let settled = null;

/**
 * @param {Task | undefined} task
 * @returns {Question?}
 */
export function openQuestion(task) {
  if (!task?.run?.question) return null;
  const { run_id: run, question, question_text: text, approval, for_supervisor: forSupervisor } = task.run;
  const key = `${run} ${question.id}`;
  if (key === settled?.key) return null;
  return { key, id: question.id, task: task.thread_id, text: text ?? "", calls: approval?.calls ?? [], forSupervisor };
}

/** @param {Task | undefined} task The open one. */
export function questionOnShow(task) {
  const open = openQuestion(task);
  if (!task?.run?.question) settled = null;
  if (shown?.task !== task?.thread_id) show(open);
  if (!shown) return null;
  const isGone = shown.key !== open?.key;
  return { question: shown, isNoticed: noticed === shown, isGone, hasNext: isGone && open !== null };
}

/** @param {Question?} question */
function show(question) {
  shown = question;
  if (!question) return;
  setTimeout(() => {
    if (shown === question) noticed = question;
    changed();
  }, TIME_TO_NOTICE);
}

/**
 * Makes way for the next question.
 * @param {Question?} question
 */
export function settle(question) {
  if (!question) return;
  settled = question;
  if (shown?.key === question.key) shown = null;
  replies.set(question.task, undefined);
  changed();
}

/**
 * @param {Question} question
 * @returns {Reply}
 */
export function replyTo({ task, key }) {
  const reply = replies.get(task);
  return reply?.key === key ? reply : { key, words: "", refused: [], edits: {} };
}

/**
 * @param {Question} question
 * @param {Partial<Reply>} change
 */
export function amendReply(question, change) {
  replies.set(question.task, { ...replyTo(question), ...change });
  changed();
}

/** @type {(call: ProposedCall, decision: string) => boolean} */
export const allows = (call, decision) => call.allowed_decisions.includes(decision);

/** @type {(reply: Reply) => object} */
const rejection = ({ words }) => ({ type: "reject", ...(words.trim() ? { message: words.trim() } : {}) });

/** @param {Question} question */
export const refusal = (question) => question.calls.map(() => rejection(replyTo(question)));

/** @param {Question} question */
export const response = (question) => question.calls.map(() => ({ type: "respond", message: replyTo(question).words }));

/**
 * The decisions that Approve stands for. It throws if they wouldn't be all that the person put in.
 * @param {Question} question
 */
export function approval(question) {
  const reply = replyTo(question);
  if (reply.refused.length === question.calls.length) throw new Error("No call is ticked.");
  if (reply.words.trim() && !reply.refused.length) {
    throw new Error("An approval can't carry words. Refuse with them so that the agent tries again, or clear them.");
  }
  return question.calls.map((call, place) => (reply.refused.includes(place) ? rejection(reply) : allowing(call, reply.edits[place] ?? {})));
}

/**
 * @param {ProposedCall} call
 * @param {Record<string, string>} edits
 */
function allowing(call, edits) {
  const fields = fieldsOf(call.args);
  /** @type {(field: [string, unknown]) => boolean} */
  const isEdited = ([name, value]) => Object.hasOwn(edits, name) && edits[name] !== asText(value);
  if (!fields.some(isEdited)) {
    if (!allows(call, "approve")) throw new Error(`${call.name} can't be approved as it is.`);
    return { type: "approve" };
  }
  const args = fields.map(([name, value]) => {
    if (!isEdited([name, value])) return [name, value];
    try {
      return [name, typeof value === "string" ? edits[name] : parse(edits[name])];
    } catch {
      throw new Error(`The value of ${name} isn't valid JSON.`);
    }
  });
  return { type: "edit", edited_action: { name: call.name, args: Object.fromEntries(args) } };
}
