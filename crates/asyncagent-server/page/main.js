// Keeps the page in step with the server, and wires its parts together.

import * as api from "./api.js";
import * as detail from "./detail.js";
import * as list from "./list.js";
import { attempt, element, find, instruction, setText, submitByKey } from "./show.js";
import { KEPT, forgetOldest, isWorking, remember, tasks } from "./tasks.js";

/** The threads that changed, and whether any other may have. @type {Set<string>} */
const changed = new Set();
let anyChanged = false;
/** Ends the pause between two rounds. */
let hurry = () => {};
let stream = new AbortController();

/** @type {HTMLDialogElement[]} */
const [start, unlock] = [find("#start"), find("#unlock")];
/** @type {HTMLInputElement} */
const search = find("#search");

const pause = (/** @type {number} */ milliseconds) => new Promise((resume) => setTimeout(resume, milliseconds));

/** @param {string?} id */
function markChanged(id) {
  if (id === null || changed.size >= KEPT) anyChanged = true;
  else changed.add(id);
  hurry();
}

/** @type {(status: string, text: string) => void} */
function setConnection(status, text) {
  find("#connection").dataset.status = status;
  setText(find("#connection"), text);
}

async function fetchChanges() {
  if (anyChanged) {
    anyChanged = false;
    changed.clear();
    // A first screenful comes sooner than all of them.
    for (const limit of tasks.size ? [KEPT] : [200, KEPT]) {
      const summaries = await api.search({ limit });
      const open = tasks.get(detail.openId());
      tasks.clear();
      [...summaries.reverse(), ...(open ? [open] : [])].forEach(remember);
      list.update();
    }
  }
  // Only a change of status is announced, so progress is asked for where it can be seen.
  const inView = list.draw().filter((task) => isWorking(task) || task.standby);
  const named = [detail.openId(), search.value.trim()].filter(Boolean);
  const ids = [...new Set([...named, ...inView.map((task) => task.thread_id), ...changed])].slice(0, KEPT);
  changed.clear();
  if (!ids.length) return;
  const summaries = await api.search({ ids, limit: ids.length });
  ids.forEach((id) => tasks.delete(id));
  summaries.reverse().forEach(remember);
  forgetOldest();
  const isMissing = ids.includes(detail.openId()) && !tasks.has(detail.openId());
  setText(find("#missing"), isMissing ? "That task was deleted, or isn't on this server." : "");
  list.update();
  await detail.catchUp();
}

async function refreshForever() {
  for (;;) {
    const began = performance.now();
    const hurried = new Promise((resume) => (hurry = () => resume(null)));
    if (!document.hidden && !unlock.open) await fetchChanges().catch(() => stream.abort());
    // However busy the server is, the page leaves it alone most of the time.
    await pause(Math.max(50, Math.min(3000, (performance.now() - began) * 2)));
    await Promise.race([hurried, pause(500)]);
  }
}

async function watchForever() {
  for (;;) {
    stream = new AbortController();
    try {
      await api.watch((id) => {
        if (find("#connection").dataset.status === "error") setText(find("#composer .problem"), "");
        setConnection("success", "Live");
        markChanged(id);
      }, stream.signal);
    } catch (error) {
      if (error instanceof api.Locked) {
        await askForKey();
        continue;
      }
    }
    setConnection("error", "Offline. Retrying");
    await pause(1000);
  }
}

function askForKey() {
  setConnection("waiting", "Locked");
  setText(find(".problem", unlock), api.hasKey() ? "The server didn't take that key." : "");
  unlock.showModal();
  return new Promise((resume) => unlock.addEventListener("close", resume, { once: true }));
}

/** The address names the open thread, so that it can be shared and Back closes it. */
function followAddress() {
  const id = new URLSearchParams(location.hash.slice(1)).get("task") ?? "";
  if (id === detail.openId()) return;
  setText(find("#missing"), "");
  detail.open(id);
  list.select(id);
  find(id ? "#detail" : "#list").focus();
  hurry();
}

/** @param {string} id */
function open(id) {
  location.hash = id ? new URLSearchParams({ task: id }).toString() : "";
  followAddress();
}

function offerStart() {
  start.showModal();
  return attempt(start, async () => {
    /** @type {HTMLSelectElement} */
    const choice = find("select", start);
    const [names, chosen] = [(await api.graphs()).map((graph) => graph.graph_id), choice.value];
    choice.replaceChildren(...names.map((name) => Object.assign(element("option", "", name), { value: name })));
    choice.value = [chosen, "supervisor", names[0]].find((name) => names.includes(name)) ?? "";
  });
}

/**
 * @param {HTMLDialogElement} dialog
 * @param {(fields: FormData) => unknown} action
 */
function onSubmit(dialog, action) {
  /** @type {HTMLFormElement} */
  const form = find("form", dialog);
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    return attempt(dialog, async () => {
      await action(new FormData(form));
      /** @type {HTMLInputElement} */ (find("input, textarea", form)).value = "";
      dialog.close();
    });
  });
}

onSubmit(unlock, (fields) => api.setKey(String(fields.get("key"))));
onSubmit(start, async (fields) => {
  const content = instruction(fields.get("text"));
  const thread_metadata = { description: Array.from(content.slice(0, 400)).slice(0, 200).join("") };
  const run = { assistant_id: fields.get("graph"), input: { messages: [{ role: "user", content }] }, thread_metadata };
  open((await api.createRun(null, run)).thread_id);
  list.showAll();
});
submitByKey(find("form", start));
find("[type=button]", start).addEventListener("click", () => start.close());
find("#new").addEventListener("click", offerStart);
find("#close").addEventListener("click", () => open(""));
addEventListener("hashchange", followAddress);
addEventListener("keydown", (event) => {
  const types = /** @type {HTMLElement} */ (event.target).matches("input, textarea, select");
  if (start.open || unlock.open || event.ctrlKey || event.metaKey || event.altKey) return;
  if (event.key === "Escape" && event.target !== search) open("");
  else if (event.key === "ArrowDown" && (event.target === search || event.target === document.body)) find("#list").focus();
  else if (event.key === "/" && !types) search.focus();
  else if (event.key === "n" && !types) offerStart();
  else return;
  event.preventDefault();
});

list.listen(open);
detail.listen(markChanged);
followAddress();
watchForever();
refreshForever();
