// The handle that widens the pane, by dragging, by the arrow keys or by a double click.

import { Saved } from "../state/saved.js";
import { find } from "./dom.js";

/** The pane's share of the width, in percent. */
const SHARE = { least: 25, usual: 38, most: 75, step: 5 };

const divider = find("#divider");
/** @type {Saved<number>} */
const layout = new Saved("layout");

const share = () => layout.get("pane") ?? SHARE.usual;

/** @param {number} wanted */
function resize(wanted) {
  layout.set("pane", Math.max(SHARE.least, Math.min(wanted, SHARE.most)));
  find("#detail").style.setProperty("--share", `${share()}%`);
  divider.ariaValueNow = String(Math.round(share()));
}

export function listen() {
  resize(share());
  divider.addEventListener("pointerdown", ({ pointerId }) => divider.setPointerCapture(pointerId));
  divider.addEventListener("pointermove", ({ pointerId, clientX }) => {
    const { right, width } = find("main").getBoundingClientRect();
    if (divider.hasPointerCapture(pointerId)) resize((100 * (right - clientX)) / width);
  });
  divider.addEventListener("dblclick", () => resize(share() < SHARE.most ? SHARE.most : SHARE.usual));
  divider.addEventListener("keydown", ({ key }) => {
    if (key === "ArrowLeft") resize(share() + SHARE.step);
    if (key === "ArrowRight") resize(share() - SHARE.step);
  });
}
