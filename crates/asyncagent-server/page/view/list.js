// The trees and their timeline. Only the rows in view are in the document.

/** @import {Row} from "../state/rows.js" */
/** @import {Task} from "../state/tasks.js" */

import { go, place } from "../state/place.js";
import { arrangement, toggleFold } from "../state/rows.js";
import { Saved } from "../state/saved.js";
import { changed } from "../state/signal.js";
import { connection, isStale, keepUpWith, now } from "../state/sync.js";
import { elapsed, treeOf } from "../state/tasks.js";
import { element, find, setChildren, setText } from "./dom.js";
import { counted, duration, moment, plain, statusWords, tokens } from "./format.js";

const list = find("#list");
const holder = find("#rows");

/** @type {Saved<string>} */
const saved = new Saved("list");
/** @type {Row[]} */
let rows = [];
let drawnPlace = { ...place, task: "" };
/** The thread that the keyboard is on. */
let cursor = saved.get("cursor") ?? "";
/** Whether to scroll to the cursor as soon as its row is there. */
let seeksCursor = true;

const rowHeight = () => parseFloat(getComputedStyle(list).getPropertyValue("--row"));

/** @param {string} id */
const indexOf = (id) => rows.findIndex((row) => row.task.thread_id === id);

/** @param {number} index */
function scrollTo(index) {
  const height = rowHeight();
  list.scrollTop = Math.min(Math.max(list.scrollTop, (index + 1) * height - list.clientHeight), index * height);
}

/** The first and the last row that are wholly in view. */
function wholeRows() {
  const height = rowHeight();
  // A scroll position may be a fraction of a pixel off.
  const first = Math.ceil((list.scrollTop - 1) / height);
  const last = Math.floor((list.scrollTop + list.clientHeight + 1) / height) - 1;
  return { first, last: Math.min(Math.max(first, last), rows.length - 1) };
}

/** @param {string} id */
function setCursor(id) {
  if (id !== cursor) saved.set("cursor", id);
  cursor = id;
}

/** Takes the new rows, and keeps in place those that a person has scrolled to or is on. */
function rearrange() {
  const arranged = arrangement().rows;
  if (arranged === rows) return;
  const height = rowHeight();
  const { first, last } = wholeRows();
  const cursorWas = indexOf(cursor);
  const anchor = list.scrollTop > 0 ? rows[first]?.task.thread_id : undefined;
  const scrolled = list.scrollTop;
  rows = arranged;
  holder.style.height = `${rows.length * height}px`;
  const moved = anchor ? indexOf(anchor) : -1;
  if (moved >= 0 && moved !== first) list.scrollTop = scrolled + (moved - first) * height;
  const isOnCursor = document.activeElement === list && cursorWas >= first && cursorWas <= last;
  if (isOnCursor && indexOf(cursor) >= 0 && indexOf(cursor) !== cursorWas) scrollTo(indexOf(cursor));
}

function followPlace() {
  if (place.search !== drawnPlace.search || place.filter !== drawnPlace.filter) {
    list.scrollTop = 0;
    seeksCursor = false;
  }
  if (place.task !== drawnPlace.task) {
    setCursor(place.task || cursor);
    seeksCursor = true;
    if (!place.task) list.focus();
  }
  drawnPlace = place;
}

/** The cursor is never off screen while the keys would act on it. */
function placeCursor() {
  const index = indexOf(cursor);
  if (seeksCursor && index >= 0 && list.clientHeight > 0) {
    scrollTo(index);
    // Rows may yet come above it.
    seeksCursor = connection().state === "connecting";
  }
  if (document.activeElement !== list || !rows.length) return;
  const { first, last } = wholeRows();
  setCursor(rows[Math.min(Math.max(first, index), last)].task.thread_id);
}

function newRow() {
  const row = element(
    "div",
    "row",
    element("span", "name", element("span", "twisty"), element("span", "purpose"), element("small", "")),
    element("span", "status"),
    element("span", "number time"),
    element("span", "number tokens"),
    element("span", "track", element("i", "before"), element("i", "span")),
  );
  row.role = "treeitem";
  return row;
}

/** @param {Task} task */
function remark({ run, ended }) {
  if (!run?.question) return run?.activity ?? run?.error ?? "";
  const asks = run.approval ? `approve ${run.approval.calls.map((call) => call.name).join(", ")}?` : (run.question_text ?? "");
  return `${run.for_supervisor ? "asks its supervisor, " : ""}for ${duration(now() - (ended ?? now()))}: ${asks.slice(0, 200)}`;
}

/**
 * @param {HTMLElement} row
 * @param {Row} shown
 * @param {(at: number) => string} share Where a time is on the timeline.
 */
function fillRow(row, { task, depth, children, open }, share) {
  const id = task.thread_id;
  Object.assign(row.dataset, { id, status: task.status });
  row.id = `row-${encodeURIComponent(id)}`;
  row.style.setProperty("--depth", String(depth));
  row.ariaLevel = String(depth + 1);
  row.ariaExpanded = children ? String(open) : null;
  row.ariaSelected = String(id === place.task);
  row.classList.toggle("current", id === cursor);

  const time = elapsed(task, now());
  const tree = treeOf(task);
  const count = `${children && children < tree.children ? `${children} of ` : ""}${counted(tree.children, "task")}`;
  setText(find(".purpose", row), plain(task.purpose));
  setText(find("small", row), plain([task.owner, task.agent, tree.children && count, remark(task)].filter(Boolean).join(" · ")));
  setText(find(".status", row), statusWords(task.status, isStale()));
  setText(find(".time", row), time === null ? "–" : duration(time));
  setText(find(".tokens", row), tokens(tree.tokens));
  /** @type {(bar: HTMLElement, start: number?, end: number?) => void} */
  const stretch = (bar, start, end) => {
    bar.hidden = start === null || end === null;
    bar.style.setProperty("--from", share(start ?? 0));
    bar.style.setProperty("--to", share(end ?? 0));
  };
  stretch(find(".before", row), task.created, task.started);
  stretch(find(".span", row), task.started, task.ended ?? now());
}

/**
 * Draws a time scale that fits these tasks, and gives where a time is on it.
 * @param {Task[]} shown
 */
function drawAxis(shown) {
  const ran = shown.filter((task) => task.started !== null);
  const from = Math.min(...ran.map((task) => task.started ?? now()));
  const to = Math.max(...ran.map((task) => task.ended ?? now()));
  const [left, right] = find("#axis").children;
  setText(left, ran.length ? moment(from, now()) : "");
  setText(right, ran.length ? `+ ${duration(to - from)}` : "");
  return (/** @type {number} */ at) => `${Math.max(0, Math.min(1, (at - from) / (to - from || 1))) * 100}%`;
}

export function draw() {
  rearrange();
  followPlace();
  placeCursor();
  const height = rowHeight();
  const first = Math.floor(list.scrollTop / height);
  const inView = rows.slice(first, first + Math.ceil(list.clientHeight / height) + 1);
  const shown = inView.map((row) => row.task);
  const share = drawAxis(shown);
  setChildren(holder, shown, (task) => task.thread_id, newRow);
  inView.forEach((each, offset) => {
    const row = /** @type {HTMLElement} */ (holder.children[offset]);
    row.style.top = `${(first + offset) * height}px`;
    fillRow(row, each, share);
  });
  list.setAttribute("aria-activedescendant", holder.querySelector(".current")?.id ?? "");
  keepUpWith(shown);
}

/** @param {number} index */
function moveTo(index) {
  setCursor(rows[Math.max(0, Math.min(index, rows.length - 1))]?.task.thread_id ?? "");
  seeksCursor = true;
  changed();
}

/** @param {KeyboardEvent} event */
function onKey(event) {
  const index = indexOf(cursor);
  const page = Math.floor(list.clientHeight / rowHeight());
  const { children = 0, depth = 0, open = false } = rows[index] ?? {};
  const parent = () => rows.findLastIndex((row, above) => above < index && row.depth < depth);
  /** @type {Record<string, () => unknown>} */
  const actions = {
    ArrowDown: () => moveTo(index + 1),
    ArrowUp: () => moveTo(index - 1),
    PageDown: () => moveTo(index + page),
    PageUp: () => moveTo(index - page),
    Home: () => moveTo(0),
    End: () => moveTo(rows.length),
    ArrowRight: () => children && (open ? moveTo(index + 1) : toggleFold(cursor)),
    ArrowLeft: () => (children && open ? toggleFold(cursor) : depth && moveTo(parent())),
    Enter: () => index >= 0 && go({ task: cursor }),
  };
  if (!Object.hasOwn(actions, event.key) || event.altKey || event.metaKey) return;
  event.preventDefault();
  actions[event.key]();
}

export function listen() {
  list.addEventListener("scroll", draw);
  list.addEventListener("focus", changed);
  list.addEventListener("keydown", onKey);
  new ResizeObserver(changed).observe(list);
  list.addEventListener("click", ({ target }) => {
    const row = /** @type {HTMLElement} */ (target).closest(".row");
    if (!(row instanceof HTMLElement) || !row.dataset.id) return;
    if (row.ariaExpanded && target === find(".twisty", row)) toggleFold(row.dataset.id);
    else go({ task: row.dataset.id });
  });
}
