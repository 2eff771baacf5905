// What a task has made: its result's data and files, and the changes in its workspace.

/** @import {Result, ResultFile} from "../state/types.js" */
/** @import {Task} from "../state/tasks.js" */
/** @import {Thread} from "../state/thread.js" */

import { isUnderWay, perform, review } from "../state/actions.js";
import * as api from "../state/api.js";
import { isLive } from "../state/tasks.js";
import { openThread } from "../state/thread.js";
import { code, data, diff, image, preview, text } from "./content.js";
import { button, download, element, find, setChild } from "./dom.js";
import { plain, size } from "./format.js";
import { markdown } from "./markdown.js";

/** A larger file can only be downloaded. */
const LARGEST_SHOWN = 5e6;
const PREVIEW = 100_000;

/**
 * @param {Blob} bytes
 * @param {string} name
 */
async function contents(bytes, name) {
  const extension = name.toLowerCase().split(".").at(-1) ?? "";
  if (["png", "jpg", "jpeg", "gif", "webp"].includes(extension)) {
    const reader = new FileReader();
    reader.readAsDataURL(new Blob([bytes], { type: `image/${extension.replace("jpg", "jpeg")}` }));
    await new Promise((resume) => reader.addEventListener("loadend", resume));
    return image(String(reader.result), name);
  }
  const words = await bytes.text();
  if (words.includes("\0")) return text("This file isn't text.");
  if (extension === "md") return preview(words, markdown, PREVIEW);
  return preview(words, ["diff", "patch"].includes(extension) ? diff : code, PREVIEW);
}

/** @type {(id: string, run: string, file: ResultFile) => HTMLElement} */
function fileItem(id, run, file) {
  const shown = element("div", "contents");
  /** @param {(bytes: Blob) => unknown} use */
  const read = (use) => perform(`read ${file.name}`, id, async () => void (await use(await api.file(id, run, file.name))));
  const toggle = button("Show", async () => {
    if (shown.firstChild) shown.replaceChildren();
    else await read(async (bytes) => shown.replaceChildren(await contents(bytes, file.name)));
    toggle.textContent = shown.firstChild ? "Hide" : "Show";
  }, "small");
  toggle.hidden = file.size > LARGEST_SHOWN;
  const save = button("Download", () => read((bytes) => download(bytes, file.name.split("/").at(-1) ?? "")), "small");
  return element("li", "", element("span", "text", plain(file.name)), element("small", "", size(file.size)), toggle, save, shown);
}

/** @type {(id: string, result: Result & {run: string}) => HTMLElement} */
function resultSection(id, result) {
  const section = element("div", "stack");
  if (result.data !== undefined) section.append(element("h3", "", "Data"), data(result.data));
  const files = (result.files ?? []).map((file) => fileItem(id, result.run, file));
  if (files.length) section.append(element("h3", "", "Files"), element("ul", "files", ...files));
  section.hidden = !section.firstChild;
  return section;
}

/**
 * @param {Thread} thread
 * @param {Task | undefined} task
 */
export function draw(thread, task) {
  setChild(find("#result"), thread.result, (result) => result, (result) => resultSection(thread.id, result));
  find("#changes").hidden = thread.diff === null;
  find("#changes").ariaBusy = String(isUnderWay("review", thread.id));
  setChild(find("#diff"), thread.diff, (patch) => patch, (patch) => (patch ? preview(patch, diff, PREVIEW) : text("Nothing is left to apply.")));
  const isAtRest = task !== undefined && !isLive(task);
  find("#apply").hidden = !isAtRest || !thread.diff;
  find("#discard").hidden = !isAtRest;
  find("#reread").hidden = isAtRest;
}

export function listen() {
  find("#apply").addEventListener("click", () => review(openThread(), "apply"));
  find("#discard").addEventListener("click", () => {
    if (confirm("Delete this task's worktree, with all that hasn't been applied?")) review(openThread(), "discard");
  });
  find("#reread").addEventListener("click", () => {
    const thread = openThread();
    perform("read", thread.id, () => thread.readDiff());
  });
}
