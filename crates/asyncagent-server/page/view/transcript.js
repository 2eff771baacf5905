// The open thread's messages, with its notes, its failures and what is queued.

/** @import {ListedRun, Message} from "../state/types.js" */
/** @import {Entry, Thread} from "../state/thread.js" */

import { perform, unqueue } from "../state/actions.js";
import { addressOf } from "../state/place.js";
import { tasks } from "../state/tasks.js";
import { openThread, tellsOfDroppedQuestion } from "../state/thread.js";
import { attachment, code, data, preview, text } from "./content.js";
import { button, element, find, setChildren } from "./dom.js";
import { plain } from "./format.js";
import { markdown, setMarkdown } from "./markdown.js";

/** A reply is cut only where it would slow the page. */
const LONGEST_REPLY = 1_000_000;
const ENDINGS = new Map([["error", "The run failed"], ["timeout", "The run timed out"], ["cancelled", "The run was cancelled"]]);

let drawnDraft = "";

/** @type {(className: string, heading: string, ...body: Node[]) => HTMLElement} */
const item = (className, heading, ...body) => element("li", className, element("h3", "", plain(heading)), ...body);

/** @param {{thread_id: string, subagent: string, status: string}} about */
function taskLink({ thread_id: task, subagent, status }) {
  const words = plain([subagent, status, tasks.get(task)?.purpose].filter(Boolean).join(" · "));
  if (!tasks.has(task)) return text(words);
  const link = element("a", "text", words);
  // The search may have changed since the link was made.
  const aim = () => (link.href = addressOf({ task }));
  link.addEventListener("click", aim);
  aim();
  return link;
}

/** @param {Message} message */
function body({ type, content, response_metadata: metadata }) {
  const isForModel = type === "tool" || metadata?.async_subagent_notice;
  /** @param {string} words */
  const show = (words) => (type === "ai" ? preview(words, markdown, LONGEST_REPLY) : preview(words, isForModel ? code : text));
  /** @type {(string | object)[]} */
  const parts = [];
  for (const block of [content].flat()) {
    const words = typeof block === "string" ? block : block?.text;
    // A provider may split a reply anywhere, even inside a table.
    if (typeof words === "string" && typeof parts.at(-1) === "string") parts[parts.length - 1] += words;
    else parts.push(typeof words === "string" ? words : block);
  }
  const shown = parts.filter(Boolean).map((part) => (typeof part === "string" ? show(part) : attachment(part)));
  return metadata?.task_input ? [...shown, data(metadata.task_input)] : shown;
}

/** @param {Message} message */
function speaker({ type, name, response_metadata: metadata }) {
  if (metadata?.async_subagent_notice) return "Notice";
  if (type === "tool") return `Result of ${name ?? "a tool"}`;
  if (type === "human") return "Instruction";
  return type === "ai" ? "Agent" : type;
}

/** @param {Message} message */
function messageItem(message) {
  const { name, status, tool_calls: calls = [], response_metadata: metadata } = message;
  if (tellsOfDroppedQuestion(message)) {
    return item("warning", "A question was dropped", text(`It got no answer, so ${name ?? "what it asked about"} never ran.`));
  }
  const heading = speaker(message);
  if (status === "error") return item("failed", heading, ...body(message));
  const about = [metadata?.async_subagent ?? metadata?.async_subagents ?? []].flat();
  if (about.length) {
    // This text was written for a model. A person gets the tasks that it is about.
    const read = element("details", "", element("summary", "", "What the model read"), ...body(message));
    return item("", heading, ...about.slice(0, 100).map(taskLink), read);
  }
  const made = calls.map((call) => element("div", "call", element("b", "", plain(call.name)), data(call.args)));
  return item(heading === "Instruction" ? "human" : "", heading, ...body(message), ...made);
}

/** @param {ListedRun} run */
const endingItem = ({ status, error }) => item(error ? "ending failed" : "ending", ENDINGS.get(status) ?? status, ...(error ? [code(error)] : []));

/** @param {Entry} entry */
function entryItem(entry) {
  if ("message" in entry) return messageItem(entry.message);
  return "note" in entry ? item("note", "Note to its supervisor", markdown(entry.note)) : endingItem(entry.ending);
}

/** @param {Thread} thread */
export function draw(thread) {
  find("#earlier").hidden = thread.first === 0;
  setChildren(find("#transcript"), thread.entries(), ({ key }) => key, entryItem);
  if (thread.draft !== drawnDraft) setMarkdown(find("#draft"), thread.draft);
  drawnDraft = thread.draft;
  setChildren(find("#queued"), thread.queued, ({ run }) => run, (queued) =>
    item("human", "Queued", text(queued.text), button("Remove", () => unqueue(thread.id, queued.run), "small")),
  );
}

export function listen() {
  find("#earlier").addEventListener("click", () => {
    const thread = openThread();
    perform("read", thread.id, () => thread.readEarlier());
  });
}
