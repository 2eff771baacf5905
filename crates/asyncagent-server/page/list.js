// The trees and their timeline. Only the rows in view are in the document.

import { duration, element, find, moment, plain, setText, tokens, wording } from "./show.js";
import { KEPT, STATUSES, arrange, elapsed, tasks } from "./tasks.js";

/** @typedef {import("./tasks.js").Row} Row */

const list = find("#list");
const holder = find("#rows");
/** @type {HTMLInputElement} */
const search = find("#search");

/** @type {Set<string>} */
const closed = new Set();
/** @type {Row[]} */
let rows = [];
/** @type {Map<string, HTMLElement>} */
let drawn = new Map();
/** @type {string?} */
let status = null;
/** The thread that the keyboard is on, and the one whose details are open. */
let [current, selected] = ["", ""];

const rowHeight = () => parseFloat(getComputedStyle(list).getPropertyValue("--row"));
const placeOf = (/** @type {string} */ id) => rows.findIndex((row) => row.task.thread_id === id);

const filters = [null, ...STATUSES].map((wanted) => {
  const label = wanted ? wanted[0].toUpperCase() + wanted.slice(1) : "All";
  const button = element("button", "", label, element("b", ""));
  if (wanted) button.dataset.status = wanted;
  button.addEventListener("click", () => {
    status = wanted;
    filter();
  });
  find("#filters").append(button);
  return { wanted, button };
});

export function showAll() {
  [status, search.value] = [null, ""];
  filter();
}

function filter() {
  list.scrollTop = 0;
  update();
}

/** Arranges the tasks again, keeping in place the rows that a person has scrolled to. */
export function update() {
  const top = Math.floor(list.scrollTop / rowHeight());
  const anchor = list.scrollTop > 0 ? rows[top]?.task.thread_id : undefined;
  const arranged = arrange({ text: search.value, status }, closed);
  rows = arranged.rows;
  holder.style.height = `${rows.length * rowHeight()}px`;
  const moved = anchor ? placeOf(anchor) : -1;
  if (moved >= 0 && moved !== top) list.scrollTop += (moved - top) * rowHeight();

  const total = [...arranged.counts.values()].reduce((sum, count) => sum + count, 0);
  for (const { wanted, button } of filters) {
    const count = wanted ? (arranged.counts.get(wanted) ?? 0) : total;
    button.ariaPressed = String(wanted === status);
    button.hidden = count === 0 && wanted !== status && wanted !== null;
    setText(find("b", button), count.toLocaleString());
  }
  const waiting = [...tasks.values()].filter((task) => task.run?.question && !task.run.question.value?.asked_by_task);
  document.title = `${waiting.length ? `(${waiting.length}) ` : ""}asyncagent`;
  find("#empty").hidden = rows.length > 0;
  setText(find("#empty"), tasks.size ? "No task matches." : "No tasks yet. They show up here as they start.");
  find("#more").hidden = tasks.size < KEPT;
  setText(find("#more"), `These are the ${KEPT.toLocaleString()} threads that changed last. Search finds older ones by their whole id.`);
  draw();
}

function newRow() {
  const texts = [element("span", "purpose"), element("small", "")];
  const row = element(
    "div",
    "row",
    element("span", "name", element("span", "twisty"), ...texts),
    element("span", "status"),
    element("span", "number time"),
    element("span", "number tokens"),
    element("span", "track", element("i", "before"), element("i", "bar")),
  );
  row.role = "treeitem";
  return holder.appendChild(row);
}

/** Draws the rows in view, on a time scale that fits them. Returns their tasks. */
export function draw() {
  const [height, now] = [rowHeight(), Date.now()];
  const first = Math.floor(list.scrollTop / height);
  const inView = rows.slice(first, first + Math.ceil(list.clientHeight / height) + 1);
  const ran = inView.map((row) => row.task).filter((task) => task.started !== null);
  const from = Math.min(...ran.map((task) => task.started ?? now));
  const to = Math.max(...ran.map((task) => task.ended ?? now));
  const [left, right] = find("#axis").children;
  setText(left, ran.length ? moment(from) : "");
  setText(right, ran.length ? `+ ${duration(to - from)}` : "");
  const share = (/** @type {number} */ at) => `${Math.max(0, Math.min(1, (at - from) / (to - from || 1))) * 100}%`;

  const before = drawn;
  drawn = new Map();
  inView.forEach(({ task, depth, children, tasks: launched, open }, place) => {
    const id = task.thread_id;
    const row = before.get(id) ?? newRow();
    before.delete(id);
    drawn.set(id, row);
    Object.assign(row.dataset, { id, status: task.status });
    row.id = `row-${encodeURIComponent(id)}`;
    row.style.top = `${(first + place) * height}px`;
    row.style.setProperty("--depth", String(depth));
    row.ariaLevel = String(depth + 1);
    row.ariaExpanded = children ? String(open) : null;
    row.ariaSelected = String(id === selected);
    row.classList.toggle("current", id === current);

    const time = elapsed(task, now);
    const count = `${children < launched ? `${children} of ` : ""}${launched} ${launched === 1 ? "task" : "tasks"}`;
    const asks = task.run?.question && `for ${duration(now - (task.ended ?? now))}: ${wording(task.run.question).slice(0, 200)}`;
    const remark = asks ?? plain(task.run?.activity ?? task.run?.error ?? "");
    setText(find(".purpose", row), task.purpose);
    setText(find("small", row), [task.agent, launched && count, remark].filter(Boolean).join(" · "));
    setText(find(".status", row), task.status);
    setText(find(".time", row), time === null ? "–" : duration(time));
    setText(find(".tokens", row), tokens(task.usage.total_tokens));
    for (const [part, start, end] of /** @type {const} */ ([
      [".before", task.created, task.started],
      [".bar", task.started, task.ended ?? now],
    ])) {
      const bar = find(part, row);
      bar.hidden = start === null || end === null;
      bar.style.setProperty("--from", share(start ?? 0));
      bar.style.setProperty("--to", share(end ?? 0));
    }
  });
  before.forEach((row) => row.remove());
  // A screen reader follows the document's order.
  [...drawn.values()].forEach((row, place) => {
    if (holder.children[place] !== row) holder.insertBefore(row, holder.children[place]);
  });
  list.setAttribute("aria-activedescendant", drawn.get(current)?.id ?? "");
  return inView.map((row) => row.task);
}

/** @param {string} id The thread whose details are open, or nothing. */
export function select(id) {
  selected = id;
  current = id || current;
  draw();
}

/** @param {number} place */
function moveTo(place) {
  const [height, to] = [rowHeight(), Math.max(0, Math.min(place, rows.length - 1))];
  current = rows[to]?.task.thread_id ?? "";
  list.scrollTop = Math.min(Math.max(list.scrollTop, (to + 1) * height - list.clientHeight), to * height);
  draw();
}

/** @param {string} id */
function toggle(id) {
  if (!closed.delete(id)) closed.add(id);
  update();
}

/** @param {(id: string) => void} open */
export function listen(open) {
  search.addEventListener("input", filter);
  list.addEventListener("scroll", draw);
  new ResizeObserver(update).observe(list);
  list.addEventListener("focus", () => {
    if (placeOf(current) < 0 && list.matches(":focus-visible")) moveTo(Math.ceil(list.scrollTop / rowHeight()));
  });
  list.addEventListener("click", ({ target }) => {
    const row = /** @type {HTMLElement} */ (target).closest(".row");
    if (!(row instanceof HTMLElement) || !row.dataset.id) return;
    if (row.ariaExpanded && target === find(".twisty", row)) toggle(row.dataset.id);
    else open(row.dataset.id);
  });
  list.addEventListener("keydown", (event) => {
    const place = placeOf(current);
    const page = Math.floor(list.clientHeight / rowHeight());
    const { children = 0, depth = 0, open: isOpen = false } = rows[place] ?? {};
    const parent = () => rows.findLastIndex((row, above) => above < place && row.depth < depth);
    /** @type {Record<string, () => unknown>} */
    const actions = {
      ArrowDown: () => moveTo(place + 1),
      ArrowUp: () => moveTo(place - 1),
      PageDown: () => moveTo(place + page),
      PageUp: () => moveTo(place - page),
      Home: () => moveTo(0),
      End: () => moveTo(rows.length),
      ArrowRight: () => children && (isOpen ? moveTo(place + 1) : toggle(current)),
      ArrowLeft: () => (children && isOpen ? toggle(current) : depth && moveTo(parent())),
      Enter: () => place >= 0 && open(current),
    };
    if (!Object.hasOwn(actions, event.key) || event.altKey || event.metaKey) return;
    event.preventDefault();
    actions[event.key]();
  });
}
