// The pane of the open thread.

/** @import {Task} from "../state/tasks.js" */
/** @import {Thread} from "../state/thread.js" */

import { canRetry, cancel, reportOf, retry, waysToStop } from "../state/actions.js";
import { go, place } from "../state/place.js";
import { isStale, now } from "../state/sync.js";
import { elapsed, tasks, treeOf } from "../state/tasks.js";
import { openThread } from "../state/thread.js";
import * as composer from "./composer.js";
import { find, setText } from "./dom.js";
import { counted, duration, plain, statusWords, tokens } from "./format.js";
import * as question from "./question.js";
import * as result from "./result.js";
import * as transcript from "./transcript.js";

/** Within this many pixels of the end, a reader is following along. */
const NEAR_END = 40;

const pane = find("#detail");
const scroll = find("#scroll");

/** @type {{thread?: Thread, first: number}} */
let drawn = { first: 0 };

const hiddenHeight = () => scroll.scrollHeight - scroll.clientHeight;

/** @param {Task | undefined} task */
function drawFacts(task) {
  const time = task ? elapsed(task, now()) : null;
  const tree = task && treeOf(task);
  const facts = {
    agent: task?.agent,
    owner: task?.owner,
    time: time !== null && duration(time),
    tokens: task && tokens(task.usage.total_tokens),
    tree: tree?.children && tokens(tree.tokens),
    id: task?.thread_id,
  };
  for (const [name, value] of Object.entries(facts)) {
    find(`#fact-${name}`).hidden = !value;
    setText(find(`#fact-${name} dd`), plain(value || ""));
  }
  setText(find("#title"), plain(task?.purpose ?? ""));
  setText(find("#activity"), plain(task?.run?.activity ?? ""));
  setText(find("#status"), statusWords(task?.status ?? "", isStale()));
  find("#status").dataset.status = task?.status ?? "";
}

/** @param {Task} task */
function drawButtons(task) {
  const { all, turnAlone, hasTasks, below } = waysToStop(task);
  find("#cancel").hidden = !all;
  setText(find("#cancel"), hasTasks ? `Stop it and its ${below ? counted(below, "task") : "tasks"}` : "Cancel task");
  find("#end-turn").hidden = !turnAlone;
  find("#retry").hidden = !canRetry(task);
}

/** @param {Thread} thread */
function drawNotices(thread) {
  const report = reportOf(thread.id);
  setText(find("#problem"), plain(report?.failed ? report.text : thread.problem));
  setText(find("#outcome"), plain(report?.failed === false ? report.text : ""));
  const warnings = [
    thread.droppedQuestion && "The task asked a question, and a follow-up dropped it. What it asked about never ran.",
    thread.queued.length > 0 && "If the task asks a question while something is queued, the question is dropped unanswered.",
  ];
  setText(find("#warning"), warnings.filter(Boolean).join(" "));
}

export function draw() {
  const thread = openThread();
  const task = tasks.get(thread.id);
  const fromEnd = scroll.scrollHeight - scroll.scrollTop;
  const hiddenBefore = hiddenHeight();
  const isSame = drawn.thread === thread && !pane.hidden;
  const hasEarlier = isSame && thread.first < drawn.first;
  const follows = !isSame || fromEnd - scroll.clientHeight < NEAR_END;
  const opens = task !== undefined && !isSame;

  pane.hidden = !task;
  drawFacts(task);
  if (task) drawButtons(task);
  drawNotices(thread);
  transcript.draw(thread);
  result.draw(thread, task);
  question.draw(task);
  composer.draw(thread, task);

  if (hasEarlier) scroll.scrollTop = scroll.scrollHeight - fromEnd;
  else if (follows && (opens || hiddenHeight() !== hiddenBefore)) scroll.scrollTop = scroll.scrollHeight;
  if (opens) pane.focus();
  drawn = { thread, first: thread.first };
}

export function listen() {
  /** @type {(selector: string, action: (task: Task) => unknown) => void} */
  const onPress = (selector, action) =>
    find(selector).addEventListener("click", ({ detail: clicks }) => {
      const task = tasks.get(place.task);
      // Cancel and Retry take each other's place, so a double click would do both.
      if (!task || clicks > 1) return;
      pane.focus();
      action(task);
    });
  onPress("#cancel", (task) => cancel(task.thread_id, { tree: true }));
  onPress("#end-turn", (task) => cancel(task.thread_id, { tree: false }));
  onPress("#retry", retry);
  find("#close").addEventListener("click", () => go({ task: "" }));
  for (const part of [transcript, result, question, composer]) part.listen();
}
