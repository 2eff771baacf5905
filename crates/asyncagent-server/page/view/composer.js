// The box for new instructions. An answer has its own, with its question.

/** @import {Task} from "../state/tasks.js" */
/** @import {Thread} from "../state/thread.js" */

import { draftOf, isUnderWay, send, setDraft } from "../state/actions.js";
import { place } from "../state/place.js";
import { openQuestion, questionOnShow } from "../state/questions.js";
import { isWorking } from "../state/tasks.js";
import { find, onSubmitKey, setText, setValue } from "./dom.js";

const composer = find("#composer");
/** @type {HTMLTextAreaElement} */
const box = find("#message");
/** @type {HTMLButtonElement} */
const drop = find("#drop");

const MODES = {
  working: { placeholder: "New instructions", hint: "Steer is read after this step, and Queue after the run. Interrupt loses the step." },
  resting: { placeholder: "A follow-up", hint: "" },
  asking: { placeholder: "New instructions", hint: "This text isn't part of your answer. Sending it drops the question." },
};

/** Whether the person was writing when the question came. The box then stays, so that nothing moves under them. */
let wasInUse = false;

/**
 * @param {Thread} thread
 * @param {Task | undefined} task
 */
export function draw(thread, task) {
  const draft = draftOf(thread.id);
  const asks = openQuestion(task) !== null;
  const mode = asks ? "asking" : task && isWorking(task) ? "working" : "resting";
  wasInUse = asks && (wasInUse || draft !== "" || document.activeElement === box);
  composer.hidden = !task?.run || (asks && !wasInUse);
  composer.ariaBusy = String(isUnderWay("send", thread.id));
  setValue(box, draft);
  box.placeholder = MODES[mode].placeholder;
  setText(find("#hint"), MODES[mode].hint);
  for (const each of composer.querySelectorAll("button")) each.hidden = each.dataset.mode !== mode;
  const onShow = questionOnShow(task);
  drop.disabled = !onShow?.isNoticed || onShow.isGone;
}

export function listen() {
  box.addEventListener("input", () => setDraft(place.task, box.value));
  for (const each of composer.querySelectorAll("button")) {
    const strategy = /** @type {Parameters<typeof send>[1]} */ (each.dataset.strategy);
    each.addEventListener("click", ({ detail: clicks }) => {
      if (clicks > 1) return;
      // The button may go with the task's next status, and the keyboard's place with it.
      if (document.activeElement === each) find("#scroll").focus();
      send(place.task, strategy);
    });
  }
  // No key drops a question, since one may come just as it is pressed.
  onSubmitKey(box, () => find(".primary:not([hidden])", composer)?.click());
}
