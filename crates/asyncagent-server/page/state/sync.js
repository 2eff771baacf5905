// Keeps the state in step with the server, and knows whether it is.

/** @import {Task} from "./tasks.js" */

import * as api from "./api.js";
import { serverNow } from "./clock.js";
import * as feed from "./feed.js";
import { place } from "./place.js";
import { changed } from "./signal.js";
import { KEPT, forget, forgetAll, forgetOldest, isLive, isWorking, remember, tasks, treeOf } from "./tasks.js";
import { forgetThread, openThread } from "./thread.js";

/** A first screenful comes sooner than all of them. */
const FIRST_LOAD = 200;
/** The most tasks under the open one whose tokens are kept up with. */
const WATCHED_BELOW = 300;

/** @type {Set<string>} The threads that have changed since they were read. */
const outdated = new Set();
let areAllOutdated = false;
/** @type {Task[]} */
let inView = [];
/** Ends the pause between two rounds. */
let hurry = () => {};
/** Is aborted when the key stops working, so that no late reply brings data back. */
let session = new AbortController();

/** @type {{feed: unknown, round: unknown}} Why each last failed, if it did. */
const failures = { feed: null, round: null };
let hasLoaded = false;
/** @type {number?} When the round that is under way began. */
let roundBegan = null;
/** The server's time when the state was last known to be right. */
let rightAt = 0;
/** The id that the address named, if the server doesn't have it. */
let missing = "";

export const isMissing = () => missing !== "" && missing === place.task;

/** @returns {{state: "locked" | "connecting" | "live" | "offline" | "refused" | "behind", reason?: string}} */
export function connection() {
  if (session.signal.aborted) return { state: "locked" };
  const failure = failures.round ?? failures.feed;
  if (failure) return { state: failure instanceof api.Refused && failure.status < 500 ? "refused" : "offline", reason: api.explain(failure) };
  if (!hasLoaded) return { state: "connecting" };
  const isSlow = roundBegan !== null && Date.now() - roundBegan > feed.SILENCE;
  return isSlow ? { state: "behind", reason: "The server is slow to answer." } : { state: "live" };
}

export const isStale = () => hasLoaded && connection().state !== "live";

/** The time that the state is of. It stands still while the state is stale. */
export const now = () => (isStale() ? rightAt : serverNow());

/** @param {string} id */
export function refresh(id) {
  if (outdated.size >= KEPT) areAllOutdated = true;
  else if (id) outdated.add(id);
  hurry();
}

/**
 * Only a change of status is announced, so progress is asked for where it can be seen.
 * @param {Task[]} shown
 */
export function keepUpWith(shown) {
  inView = shown;
}

/** @param {string} key */
export function unlock(key) {
  api.setKey(key);
  start();
  changed();
}

function lock() {
  session.abort();
  forgetAll();
  forgetThread();
  hasLoaded = false;
}

/**
 * @param {"feed" | "round"} part
 * @param {AbortSignal} signal
 * @param {unknown} error
 */
function fail(part, signal, error) {
  if (signal.aborted) return;
  if (error instanceof api.Refused && error.status === 401) lock();
  else failures[part] = error;
  changed();
}

/** @param {number} milliseconds */
const pause = (milliseconds) => new Promise((resume) => setTimeout(resume, milliseconds));

/** The live threads, however long ago they changed, and the supervisors above them. */
async function searchLive() {
  const live = [];
  for (const status of ["busy", "interrupted"]) {
    for (let offset = 0, isFull = true; isFull; offset += KEPT) {
      const page = await api.search({ status, offset, limit: KEPT });
      live.push(...page.filter(isLive));
      isFull = page.length === KEPT;
    }
  }
  const ids = [...new Set(live.flatMap((task) => task.parent_thread_id ?? []))].slice(0, KEPT);
  return ids.length ? [...live, ...(await api.search({ ids, limit: KEPT }))] : live;
}

/** @param {AbortSignal} signal */
async function readAll(signal) {
  for (const limit of tasks.size ? [KEPT] : [FIRST_LOAD, KEPT]) {
    const latest = await api.search({ limit });
    const older = latest.length === KEPT ? await searchLive() : [];
    signal.throwIfAborted();
    const open = tasks.get(place.task);
    forgetAll();
    [...(open ? [open] : []), ...latest.reverse(), ...older].forEach(remember);
    changed();
    if (latest.length < limit) return;
  }
}

function watched() {
  if (document.hidden) return [];
  const open = tasks.get(place.task);
  return [...inView, ...(open ? [open, ...treeOf(open).live.slice(0, WATCHED_BELOW)] : [])];
}

/**
 * @param {string[]} due
 * @param {AbortSignal} signal
 */
async function readSome(due, signal) {
  const opened = place.task;
  const named = [opened, place.search.trim()].filter(Boolean);
  const ids = [...new Set([...named, ...watched().map((task) => task.thread_id), ...due])];
  for (let from = 0; from < ids.length; from += KEPT) {
    const some = ids.slice(from, from + KEPT);
    const summaries = await api.search({ ids: some, limit: some.length });
    signal.throwIfAborted();
    some.forEach(forget);
    summaries.reverse().forEach(remember);
  }
  forgetOldest(named);
  missing = tasks.has(opened) ? "" : opened;
  changed();
}

/** @param {AbortSignal} signal */
async function round(signal) {
  const due = [...outdated];
  const readsAll = areAllOutdated;
  // These are cleared before the read, so that a change that comes meanwhile is read again.
  outdated.clear();
  areAllOutdated = false;
  try {
    if (readsAll) await readAll(signal);
    await readSome(readsAll ? [] : due, signal);
    const open = tasks.get(place.task);
    if (open && !document.hidden) await openThread().catchUp(open);
    signal.throwIfAborted();
  } catch (error) {
    due.forEach((id) => outdated.add(id));
    areAllOutdated ||= readsAll;
    throw error;
  }
  hasLoaded ||= readsAll;
  failures.round = null;
  if (!failures.feed) rightAt = serverNow();
}

/** @param {AbortSignal} signal */
async function readInRounds(signal) {
  while (!signal.aborted) {
    const hurried = new Promise((resume) => (hurry = () => resume(null)));
    const began = performance.now();
    roundBegan = Date.now();
    await round(signal).catch((error) => fail("round", signal, error));
    roundBegan = null;
    changed();
    // However busy the server is, the page leaves it alone most of the time.
    await pause(Math.max(50, Math.min(3000, (performance.now() - began) * 2)));
    await Promise.race([hurried, pause(watched().some(isWorking) ? 500 : 2000)]);
  }
}

/** @param {AbortSignal} signal */
async function followFeed(signal) {
  const listener = {
    threadChanged: refresh,
    anyChanged() {
      areAllOutdated = true;
      hurry();
    },
    heard() {
      if (!failures.feed) return;
      // What was missed has yet to be read, so it is the next round that ends the outage.
      failures.round ??= failures.feed;
      failures.feed = null;
      hurry();
    },
  };
  while (!signal.aborted) {
    await feed.follow(listener, signal).catch((error) => fail("feed", signal, error));
    await pause(1000);
  }
}

export function start() {
  session = new AbortController();
  failures.feed = failures.round = null;
  feed.startAfresh();
  followFeed(session.signal);
  readInRounds(session.signal);
}

addEventListener("visibilitychange", () => hurry());
