// Hears which threads have changed.
//
// A browser has six connections to a server for all its tabs, so only the tab that holds a lock keeps
// the stream open. Any other reads what it has missed, hangs up, and comes back a moment later.

import * as api from "./api.js";

/** The server sends a heartbeat every five seconds. */
export const SILENCE = 12_000;
const BRIEF_READ = 150;

/**
 * @typedef {object} Listener
 * @property {() => void} heard The server is there.
 * @property {(id: string) => void} threadChanged
 * @property {() => void} anyChanged
 */

/** @type {string?} */
let cursor = null;

export function startAfresh() {
  cursor = null;
}

/**
 * Returns when it has hung up, and throws when the stream breaks or falls silent.
 * @param {Listener} listener
 * @param {AbortSignal} signal
 */
export async function follow(listener, signal) {
  // A page on plain HTTP has no locks, unless it is on loopback.
  if (!navigator.locks) return read(listener, signal, { stays: false });
  await navigator.locks.request("asyncagent-changes", { ifAvailable: true }, (lock) => read(listener, signal, { stays: lock !== null }));
}

/**
 * @param {Listener} listener
 * @param {AbortSignal} signal
 * @param {{stays: boolean}} options
 */
async function read(listener, signal, { stays }) {
  const silent = new AbortController();
  const hungUp = new AbortController();
  let heardAt = Date.now();
  // One long timer would leave out the time that the machine was asleep.
  const watchdog = setInterval(() => Date.now() - heardAt > SILENCE && silent.abort(), 1000);
  let leaving;
  try {
    for await (const { id, event, data } of api.changes(cursor, AbortSignal.any([signal, silent.signal, hungUp.signal]))) {
      heardAt = Date.now();
      if (!stays) leaving ??= setTimeout(() => hungUp.abort(), BRIEF_READ);
      if (cursor === null || event === "reset") listener.anyChanged();
      else if (data) listener.threadChanged(JSON.parse(data).thread_id);
      // The stream's opening has an id too, which would skip a reset that comes after hanging up.
      if (cursor === null || data) cursor = id ?? cursor;
      listener.heard();
    }
  } catch (error) {
    if (!hungUp.signal.aborted) throw error;
  } finally {
    clearInterval(watchdog);
    clearTimeout(leaving);
    hungUp.abort();
  }
}
