// The page is in two halves. `state` talks to the server, has the rules and touches no element. `view`
// draws all of the state whenever it changes, and turns what a person does into calls on it.

import { go, place } from "./state/place.js";
import { changed, onChange } from "./state/signal.js";
import * as sync from "./state/sync.js";
import * as detail from "./view/detail.js";
import * as dialogs from "./view/dialogs.js";
import * as divider from "./view/divider.js";
import { find } from "./view/dom.js";
import * as list from "./view/list.js";
import * as overview from "./view/overview.js";

/** @param {KeyboardEvent} event */
function onKey(event) {
  const { key, target } = event;
  const search = find("#search");
  const isTyping = /** @type {HTMLElement} */ (target).matches("input, textarea, select");
  if (dialogs.isOpen() || event.ctrlKey || event.metaKey || event.altKey || event.isComposing) return;
  if (key === "Escape" && target !== search) go({ task: "" });
  else if (key === "ArrowDown" && (target === search || target === document.body)) find("#list").focus();
  else if (key === "/" && !isTyping) search.focus();
  else if (key === "n" && !isTyping) dialogs.offerStart();
  else return;
  event.preventDefault();
}

let opened = "";

onChange(() => {
  if (place.task !== opened) sync.refresh(place.task);
  opened = place.task;
  // The pane comes before the list, which on a phone has no size while the pane is open.
  for (const part of [dialogs, overview, detail, list]) part.draw();
});
for (const part of [dialogs, overview, detail, list, divider]) part.listen();
addEventListener("keydown", onKey);
// Times go on, and a request that hangs is noticed.
setInterval(changed, 1000);
sync.start();
changed();
