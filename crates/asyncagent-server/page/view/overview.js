// What surrounds the list: the state of the connection, the search, the filters and the tab's title.

import { NEEDS_YOU, go, place } from "../state/place.js";
import { arrangement } from "../state/rows.js";
import { connection, isMissing, isStale, now, refresh } from "../state/sync.js";
import { KEPT, STATUSES, tasks, waitingForPerson } from "../state/tasks.js";
import { button, element, find, setText, setValue } from "./dom.js";
import { moment, plain } from "./format.js";

const CONNECTIONS = {
  connecting: { words: "Connecting", status: "pending" },
  live: { words: "Live", status: "success" },
  locked: { words: "Locked", status: "waiting" },
  behind: { words: "Behind", status: "waiting" },
  offline: { words: "Offline", status: "error" },
  refused: { words: "Refused", status: "error" },
};

/** @type {HTMLInputElement} */
const search = find("#search");

const filters = ["", NEEDS_YOU, ...STATUSES].map((filter) => {
  const isForPerson = filter === NEEDS_YOU;
  const label = isForPerson ? "Needs you" : filter.replace(/^./, (first) => first.toUpperCase()) || "All";
  // That view is of everything that waits, so no search is carried into it.
  const control = button(label, () => go(isForPerson ? { filter, search: "" } : { filter }));
  control.append(" ", element("b", ""));
  control.dataset.status = isForPerson ? "waiting" : filter;
  return { filter, control };
});

function drawConnection() {
  const { state, reason } = connection();
  setText(find("#connection"), CONNECTIONS[state].words);
  find("#connection").dataset.status = CONNECTIONS[state].status;
  const age = isStale() ? ` What you see is from ${moment(now(), now())}.` : "";
  setText(find("#outage"), reason ? `${plain(reason).replace(/\.?$/, ".")}${age} Retrying.` : "");
  document.body.classList.toggle("stale", isStale());
  const waiting = waitingForPerson().length;
  const mark = reason ? CONNECTIONS[state].words : waiting;
  document.title = `${mark ? `(${mark}) ` : ""}asyncagent`;
}

function whyEmpty() {
  const { state } = connection();
  if (state === "connecting") return "Loading…";
  if (state !== "live") return "";
  if (place.filter === NEEDS_YOU && !place.search) return "Nothing waits for you.";
  return tasks.size ? "No task matches." : "No tasks yet. They show up here as they start.";
}

export function draw() {
  drawConnection();
  setValue(search, place.search);
  const { rows, counts } = arrangement();
  for (const { filter, control } of filters) {
    const count = filter === NEEDS_YOU ? waitingForPerson().length : (counts.get(filter) ?? 0);
    control.ariaPressed = String(filter === place.filter);
    control.hidden = count === 0 && filter !== place.filter && STATUSES.includes(filter);
    setText(find("b", control), count.toLocaleString());
  }
  setText(find("#empty"), rows.length ? "" : whyEmpty());
  setText(find("#missing"), isMissing() ? "That task was deleted, or isn't on this server." : "");
  const more = `These are the live threads and those that changed last, ${KEPT.toLocaleString()} in all. Search finds others by their whole id.`;
  setText(find("#more"), tasks.size < KEPT ? "" : more);
}

export function listen() {
  find("#filters").append(...filters.map(({ control }) => control));
  search.addEventListener("input", () => {
    go({ search: search.value });
    refresh("");
  });
}
