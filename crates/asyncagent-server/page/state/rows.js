// Which rows the list has, and in what order.

/** @import {Task} from "./tasks.js" */

import { NEEDS_YOU, place } from "./place.js";
import { Saved } from "./saved.js";
import { changed } from "./signal.js";
import { parentOf, searchable, tasks, version, waitingForPerson } from "./tasks.js";

/** @typedef {{task: Task, depth: number, children: number, open: boolean}} Row */

/** A shorter word would be found in ids by chance. */
const SHORTEST_ID_PART = 8;

/** @type {Saved<true>} */
const folded = new Saved("folded");
/** A search or a filter starts with every tree open, so that no match is hidden. @type {Set<string>} */
const foldedInMatches = new Set();

let arranged = { query: "", version: -1, rows: /** @type {Row[]} */ ([]), counts: /** @type {Map<string, number>} */ (new Map()) };

const isNarrowed = () => Boolean(place.search.trim() || place.filter);

/** @param {string} id */
const isFolded = (id) => (isNarrowed() ? foldedInMatches.has(id) : folded.get(id) === true);

/** @param {string} id */
export function toggleFold(id) {
  if (!isNarrowed()) folded.set(id, isFolded(id) ? undefined : true);
  else if (!foldedInMatches.delete(id)) foldedInMatches.add(id);
  arranged.version = -1;
  changed();
}

/** The rows, and how many of the search's matches have each status. */
export function arrangement() {
  const query = `${place.filter} ${place.search}`;
  if (query !== arranged.query) foldedInMatches.clear();
  else if (version === arranged.version) return arranged;

  const words = searchable(place.search).split(/\s+/).filter(Boolean);
  /** @param {Task} task */
  const isMatch = (task) => words.every((word) => task.words.includes(word) || namesId(word, task.thread_id));
  const matches = [...tasks.values()].filter(isMatch);
  const counts = new Map([["", matches.length]]);
  for (const { status } of matches) counts.set(status, (counts.get(status) ?? 0) + 1);
  const rows =
    place.filter === NEEDS_YOU
      ? waitingForPerson().filter(isMatch).map((task) => ({ task, depth: 0, children: 0, open: false }))
      : asTrees(matches.filter((task) => !place.filter || task.status === place.filter));
  arranged = { query, version, rows, counts };
  return arranged;
}

/** @type {(word: string, id: string) => boolean} */
const namesId = (word, id) => word === id || (word.length >= SHORTEST_ID_PART && id.toLowerCase().includes(word));

/** @type {(a: Task, b: Task) => number} */
const byLaunch = (a, b) => a.created - b.created || (a.thread_id < b.thread_id ? -1 : 1);

/**
 * The newest trees first, each with its tasks in the order of their launches. A match is shown
 * with the threads above it.
 * @param {Task[]} matches
 */
function asTrees(matches) {
  /** @type {Map<Task | undefined, Task[]>} */
  const below = new Map();
  /** @type {Set<Task>} */
  const shown = new Set();
  for (const match of matches) {
    /** @type {Task | undefined} */
    let task = match;
    while (task && !shown.has(task)) {
      shown.add(task);
      const parent = parentOf(task);
      const siblings = below.get(parent);
      if (siblings) siblings.push(task);
      else below.set(parent, [task]);
      task = parent;
    }
  }

  /** @type {Row[]} */
  const rows = [];
  const stack = (below.get(undefined) ?? []).sort(byLaunch).map((task) => ({ task, depth: 0 }));
  for (let next = stack.pop(); next; next = stack.pop()) {
    const children = below.get(next.task) ?? [];
    const open = !isFolded(next.task.thread_id);
    rows.push({ ...next, children: children.length, open });
    if (!open) continue;
    for (const task of children.sort(byLaunch).reverse()) stack.push({ task, depth: next.depth + 1 });
  }
  return rows;
}
