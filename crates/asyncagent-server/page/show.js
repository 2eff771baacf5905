// Values as a person reads them. Text only ever becomes text nodes.

/**
 * @param {string} tag
 * @param {string} className
 * @param {...(Node | string)} children
 */
export function element(tag, className, ...children) {
  const made = document.createElement(tag);
  made.className = className;
  made.append(...children);
  return made;
}

/**
 * @template {HTMLElement} [T=HTMLElement]
 * @param {string} selector
 * @param {ParentNode} [within]
 */
export const find = (selector, within = document) => /** @type {T} */ (within.querySelector(selector));

/**
 * Leaves unchanged text alone, which keeps a selection in it.
 * @param {Element} target
 * @param {string} text
 */
export function setText(target, text) {
  if (target.textContent !== text) target.textContent = text;
}

/**
 * Shows the marks that would reorder or hide text, so that what a person approves is what they read.
 * @param {string} text
 */
export const plain = (text) =>
  text.replace(/[^\P{Cc}\n\r\t]|[\u202a-\u202e\u2066-\u2069]/gu, (mark) => `\\u${mark.charCodeAt(0).toString(16).padStart(4, "0")}`);

/** @param {import("./api.js").Question} question */
export function wording({ value }) {
  const words = typeof value === "string" ? value : value?.question;
  return plain(typeof words === "string" ? words : JSON.stringify(value, null, 2));
}

/** @param {number} milliseconds */
export function duration(milliseconds) {
  const seconds = Math.max(0, milliseconds) / 1000;
  if (seconds < 1) return `${Math.round(seconds * 1000)} ms`;
  if (seconds < 60) return `${seconds.toFixed(seconds < 10 ? 1 : 0)} s`;
  const minutes = Math.floor(seconds / 60);
  if (minutes < 60) return `${minutes}m ${Math.floor(seconds % 60)}s`;
  const hours = Math.floor(minutes / 60);
  return hours < 48 ? `${hours}h ${minutes % 60}m` : `${Math.floor(hours / 24)} days`;
}

const compact = new Intl.NumberFormat("en", { notation: "compact", maximumFractionDigits: 1 });

/** @param {number} count */
export const tokens = (count) => (count === 0 ? "–" : compact.format(count));

const time = new Intl.DateTimeFormat(undefined, { timeStyle: "medium" });
const day = new Intl.DateTimeFormat(undefined, { month: "short", day: "numeric", hour: "numeric", minute: "2-digit" });

/** @param {number} at */
export const moment = (at) => (Date.now() - at < 12 * 3600_000 ? time : day).format(at);

/**
 * Runs a form's action once at a time, and shows why it failed.
 * @param {HTMLElement} within
 * @param {() => Promise<unknown>} action
 */
export async function attempt(within, action) {
  if (within.ariaBusy === "true") return;
  const problem = find(".problem", within);
  within.ariaBusy = "true";
  problem.textContent = "";
  try {
    await action();
  } catch (error) {
    problem.textContent = error instanceof Error ? error.message : String(error);
  }
  within.ariaBusy = null;
}

/**
 * Ctrl-Enter or Cmd-Enter in a form's text presses its main button.
 * @param {HTMLFormElement} form
 */
export function submitByKey(form) {
  find("textarea", form).addEventListener("keydown", (event) => {
    if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) form.requestSubmit(find("#send, footer .primary", form));
  });
}

/**
 * What was typed, unless that is blank.
 * @param {unknown} typed
 */
export function instruction(typed) {
  if (!String(typed).trim()) throw new Error("Write something first.");
  return String(typed);
}
