// The dialogs that start a task and that ask for the server's key.

import { NEW_TASK, draftOf, isUnderWay, perform, reportOf, setDraft, startTask } from "../state/actions.js";
import * as api from "../state/api.js";
import { connection, unlock } from "../state/sync.js";
import { element, find, onSubmitKey, setText, setValue } from "./dom.js";

/** @type {HTMLDialogElement} */
const starting = find("#start");
/** @type {HTMLDialogElement} */
const unlocking = find("#unlock");
/** @type {HTMLSelectElement} */
const agents = find("select", starting);
/** @type {HTMLTextAreaElement} */
const task = find("textarea", starting);
/** @type {HTMLInputElement} */
const key = find("input", unlocking);

export const isOpen = () => starting.open || unlocking.open;

export function offerStart() {
  starting.showModal();
  perform("list agents", NEW_TASK, async () => {
    const names = (await api.graphs()).map((graph) => graph.graph_id);
    const chosen = agents.value;
    agents.replaceChildren(...names.map((name) => Object.assign(element("option", "", name), { value: name })));
    agents.value = [chosen, "supervisor", names[0]].find((name) => names.includes(name)) ?? "";
  });
}

export function draw() {
  setValue(task, draftOf(NEW_TASK));
  setText(find(".problem", starting), reportOf(NEW_TASK)?.text ?? "");
  starting.ariaBusy = String(isUnderWay("send", NEW_TASK));

  if (connection().state !== "locked") return unlocking.close();
  if (unlocking.open) return;
  starting.close();
  setText(find(".problem", unlocking), api.hasKey() ? "The server didn't take that key." : "");
  unlocking.showModal();
}

export function listen() {
  /** @type {HTMLFormElement} */
  const form = find("form", starting);
  find("#new").addEventListener("click", offerStart);
  find("[type=button]", starting).addEventListener("click", () => starting.close());
  task.addEventListener("input", () => setDraft(NEW_TASK, task.value));
  onSubmitKey(task, () => form.requestSubmit());
  form.addEventListener("submit", async (event) => {
    event.preventDefault();
    await startTask(agents.value);
    if (!draftOf(NEW_TASK)) starting.close();
  });

  // There is nothing behind it, so Escape only brings it back.
  unlocking.addEventListener("close", draw);
  find("form", unlocking).addEventListener("submit", (event) => {
    event.preventDefault();
    try {
      unlock(key.value);
      key.value = "";
    } catch (error) {
      setText(find(".problem", unlocking), api.explain(error));
    }
  });
}
