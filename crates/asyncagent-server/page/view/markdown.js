// Markdown as elements. Only marked's lexer is used, so no text is ever read as HTML.
//
// To update marked, run `npm pack marked`, and copy from the archive into `vendor`: `lib/marked.esm.js`,
// `lib/marked.d.ts` as `marked.esm.d.ts`, and `LICENSE` as `marked.LICENSE`.

/** @import {MarkedToken, Token, Tokens} from "../vendor/marked.esm.js" */

import { Marked } from "../vendor/marked.esm.js";
import { code, diff, image, link, text } from "./content.js";
import { element, setChildren } from "./dom.js";
import { plain } from "./format.js";

/** A text with more characters, not counting inline images, could hold up the page and is shown as it is. */
const LONGEST = 100_000;

/** Some short texts, such as thousands of unmatched `_` and `*`, would take the lexer minutes. */
const LEX_WITHIN = 1000;

let deadline = 0;
/** @type {string?} The last text that couldn't be lexed. A reply that grows from it isn't tried again. */
let tooHard = null;

/** As an extension, it is called before each token, and matches nothing. */
function checkDeadline() {
  if (performance.now() > deadline) throw new Error("out of time");
  return undefined;
}

const marked = new Marked({
  breaks: true,
  extensions: [
    { name: "blockDeadline", level: "block", tokenizer: checkDeadline },
    { name: "inlineDeadline", level: "inline", tokenizer: checkDeadline },
  ],
});

const ENTITIES = new Map(Object.entries({
  amp: "&", lt: "<", gt: ">", quot: '"', apos: "'", nbsp: "\u00a0", ndash: "–", mdash: "—", hellip: "…",
  copy: "©", reg: "®", trade: "™", deg: "°", times: "×", larr: "←", rarr: "→", le: "≤", ge: "≥",
}));

/**
 * The lexer leaves these for an HTML parser to read.
 * @param {string} words
 */
function decode(words) {
  return words.replace(/&(?:#(\d{1,7}|x[\da-f]{1,6})|(\w+));/gi, (entity, number, name) => {
    if (name) return ENTITIES.get(name) ?? entity;
    const point = Number(`0${number}`);
    return point <= 0x10ffff ? String.fromCodePoint(point) : entity;
  });
}

/** @type {(tokens?: Token[]) => (Node | string)[]} */
const all = (tokens = []) => tokens.map((token) => node(/** @type {MarkedToken} */ (token)));

/** @param {Tokens.Table} token */
function table({ header, rows }) {
  /** @type {(tag: "th" | "td", cells: Tokens.TableCell[]) => HTMLElement} */
  const row = (tag, cells) => element("tr", "", ...cells.map((cell) => element(tag, cell.align ?? "", ...all(cell.tokens))));
  const body = element("tbody", "", ...rows.map((cells) => row("td", cells)));
  // It can scroll sideways, so the keyboard must reach it.
  return Object.assign(element("table", "", element("thead", "", row("th", header)), body), { tabIndex: 0 });
}

/**
 * @param {MarkedToken} token
 * @returns {Node | string}
 */
function node(token) {
  switch (token.type) {
    case "space":
    case "def":
      return "";
    case "paragraph":
      return element("p", "", ...all(token.tokens));
    case "heading":
      // The page's own headings come first, so these differ only in their looks.
      return element("h4", `level-${token.depth}`, ...all(token.tokens));
    case "blockquote":
    case "strong":
    case "em":
    case "del":
      return element(token.type, "", ...all(token.tokens));
    case "br":
    case "hr":
      return element(token.type, "");
    case "list": {
      const items = token.items.map((item) => element("li", "", ...all(item.tokens)));
      return token.ordered ? Object.assign(element("ol", "", ...items), { start: Number(token.start) }) : element("ul", "", ...items);
    }
    case "checkbox":
      return token.checked ? "☑ " : "☐ ";
    case "table":
      return table(token);
    case "code":
      return token.lang === "diff" ? diff(token.text) : code(token.text);
    case "codespan":
      return element("code", "", plain(token.text));
    case "link":
      return link(decode(token.href), ...all(token.tokens));
    case "image":
      return image(decode(token.href), decode(token.text));
    case "escape":
      return plain(token.text);
    case "text":
      return token.tokens ? element("span", "", ...all(token.tokens)) : plain(decode(token.text));
    default:
      return element("span", "text", plain(token.raw));
  }
}

/**
 * Draws only the blocks that have changed, so a reply can be read and selected as it grows.
 * @param {HTMLElement} target
 * @param {string} source
 */
export function setMarkdown(target, source) {
  const showAsItIs = () => setChildren(target, [source], () => source, text);
  if (source.replace(/;base64,[A-Za-z\d+/=]+/g, "").length > LONGEST) return showAsItIs();
  if (tooHard !== null && source.startsWith(tooHard)) return showAsItIs();
  try {
    deadline = performance.now() + LEX_WITHIN;
    const blocks = marked.lexer(source).filter(({ type }) => type !== "space" && type !== "def");
    setChildren(target, blocks, ({ raw }, place) => `${place} ${raw}`, (block) => Object.assign(element("div", "", ...all([block])), { dir: "auto" }));
  } catch {
    // It is out of time, or nests too deeply for the stack.
    tooHard = source;
    showAsItIs();
  }
}

/** @param {string} source */
export function markdown(source) {
  const target = element("div", "markdown");
  setMarkdown(target, source);
  return target;
}
