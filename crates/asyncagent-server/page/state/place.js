// Where the person is. The address holds it, so that it outlasts a reload and can be shared.

import { changed } from "./signal.js";

/** The filter for all that waits for a person. Any other is a status, or empty. */
export const NEEDS_YOU = "needs-you";

/** @typedef {{task: string, search: string, filter: string}} Place */

/** @returns {Place} */
function readAddress() {
  const fields = new URLSearchParams(location.hash.slice(1));
  return { task: fields.get("task") ?? "", search: fields.get("search") ?? "", filter: fields.get("filter") ?? "" };
}

/** @type {Readonly<Place>} */
export let place = readAddress();

/** @param {Partial<Place>} change */
export function addressOf(change) {
  const fields = Object.entries({ ...place, ...change }).filter(([, value]) => value);
  return `#${new URLSearchParams(fields)}`;
}

/**
 * Only opening or closing a task is a step that Back undoes.
 * @param {Partial<Place>} change
 */
export function go(change) {
  const isStep = change.task !== undefined && change.task !== place.task;
  place = { ...place, ...change };
  changed();
  try {
    history[isStep ? "pushState" : "replaceState"](null, "", addressOf({}));
  } catch {
    // Safari limits how often the address may change. The next change mends it.
  }
}

addEventListener("hashchange", () => {
  place = readAddress();
  changed();
});
