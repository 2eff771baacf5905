// A subagent's text, data, diffs and attachments. None of them can run anything, or load anything.

import { asText, fieldsOf } from "../state/json.js";
import { button, element } from "./dom.js";
import { plain } from "./format.js";

/** How much of a long text is shown unasked. */
const PREVIEW = 4000;
/** A diff with more lines has the rest in one colour. */
const COLOURED_LINES = 5000;

/** @type {(words: string, className?: string) => HTMLElement} */
export const text = (words, className = "") => Object.assign(element("p", `text ${className}`, plain(words)), { dir: "auto" });

/** @param {string} words */
export const code = (words) => element("pre", "code", plain(words));

/**
 * The start of a long text, with a button for the whole.
 * @param {string} words
 * @param {(words: string) => HTMLElement} show
 */
export function preview(words, show, length = PREVIEW) {
  if (words.length <= length) return show(words);
  const more = button(`Show all ${words.length.toLocaleString()} characters`, () => holder.replaceChildren(show(words)), "small");
  const holder = element("div", "stack", show(words.slice(0, length)), more);
  return holder;
}

/** @param {string} patch */
export function diff(patch) {
  const lines = plain(patch).split(/(?<=\n)/);
  /** @param {string} line */
  const kindOf = (line) => {
    if (/^(diff |@@|\+\+\+ [b/]|--- [a/])/.test(line)) return "place";
    return { "+": "added", "-": "removed" }[line[0]] ?? "";
  };
  const coloured = lines.slice(0, COLOURED_LINES).map((line) => element("span", kindOf(line), line));
  return element("pre", "code diff", ...coloured, lines.slice(COLOURED_LINES).join(""));
}

/**
 * An object field by field, with each string as it reads and not as JSON escapes it.
 * @param {unknown} value
 * @param {{whole?: boolean}} [options] What a person approves is never cut.
 */
export function data(value, { whole = false } = {}) {
  /** @type {(part: unknown, show?: (words: string) => HTMLElement) => HTMLElement} */
  const shown = (part, show = code) => preview(part === "" ? '""' : asText(part), show, whole ? Infinity : PREVIEW);
  /** @type {(part: unknown, depth: number, name?: string) => HTMLElement} */
  const nested = (part, depth, name) => {
    const isListOfObjects = Array.isArray(part) && part.length <= 100 && part.some((item) => fieldsOf(item).length);
    const fields = isListOfObjects ? part.map((item, place) => /** @type {const} */ ([`${place + 1}.`, item])) : fieldsOf(part);
    if (!fields.length || fields.length > 100 || depth > 3) return shown(part, name === "diff" ? diff : code);
    return element("dl", "fields", ...fields.flatMap(([key, field]) => [element("dt", "", plain(key)), element("dd", "", nested(field, depth + 1, key))]));
  };
  return nested(value, 0);
}

/**
 * A link only to what can't run in this page. Any other address leaves just its words.
 * @param {string} address
 * @param {...(Node | string)} children
 */
export function link(address, ...children) {
  if (!/^(https?:\/\/|mailto:)/i.test(address)) return element("span", "", ...children);
  return Object.assign(element("a", "", ...children), { href: address, title: plain(address), target: "_blank", rel: "noreferrer" });
}

/**
 * Fetching an image would tell its host that it was read, so only one that is inline is shown.
 * @param {string} address
 * @param {string} description
 */
export function image(address, description) {
  const alt = plain(description) || "An image";
  if (/^data:image\/(png|jpeg|gif|webp);base64,/i.test(address)) return Object.assign(element("img", ""), { src: address, alt });
  return link(address, `[${alt}]`);
}

/**
 * A block of a message that isn't text, in any provider's shape.
 * @param {any} block
 */
export function attachment(block) {
  /** @param {unknown[]} candidates */
  const first = (...candidates) => /** @type {string | undefined} */ (candidates.find((each) => typeof each === "string"));
  const { type, source, resource } = block ?? {};
  const thought = first(block?.thinking, block?.reasoning);
  if (thought) return element("details", "", element("summary", "", "Reasoning"), preview(thought, text));
  const mediaType = first(block?.mime_type, block?.mimeType, source?.media_type, resource?.mimeType) ?? (String(type).startsWith("image") ? "image/png" : "");
  const base64 = first(block?.base64, block?.data, source?.data, resource?.blob);
  const address = first(block?.url, block?.image_url?.url, block?.image_url, source?.url) ?? (base64 ? `data:${mediaType};base64,${base64}` : "");
  return element("p", "", mediaType.startsWith("image/") ? image(address, "") : link(address, plain(`[${mediaType || type}]`)));
}
