// Building the document. Text only ever becomes text nodes.

/**
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {string} className
 * @param {...(Node | string)} children
 */
export function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children);
  return made;
}

/**
 * @param {string} label
 * @param {(event: MouseEvent) => unknown} action
 */
export function button(label, action, className = "") {
  const made = element("button", className, label);
  made.type = "button";
  made.addEventListener("click", action);
  return made;
}

/**
 * @template {HTMLElement} [T=HTMLElement]
 * @param {string} selector
 * @param {ParentNode} [within]
 */
export const find = (selector, within = document) => /** @type {T} */ (within.querySelector(selector));

/**
 * Leaves unchanged text alone, which keeps a selection in it.
 * @param {Element} target
 * @param {string} text
 */
export function setText(target, text) {
  if (target.textContent !== text) target.textContent = text;
}

/**
 * Leaves an unchanged value alone, which keeps the caret.
 * @param {HTMLInputElement | HTMLTextAreaElement} field
 * @param {string} value
 */
export function setValue(field, value) {
  if (field.value !== value) field.value = value;
}

/** @type {WeakMap<Element, Map<unknown, Element>>} */
const drawn = new WeakMap();

/**
 * Gives each item a child, and keeps that of a key that was there before. So what a person has
 * opened, selected or scrolled stays as it is.
 * @template T
 * @param {Element} parent
 * @param {T[]} items
 * @param {(item: T, place: number) => unknown} keyOf
 * @param {(item: T) => Element} build
 */
export function setChildren(parent, items, keyOf, build) {
  const before = drawn.get(parent) ?? new Map();
  /** @type {Map<unknown, Element>} */
  const children = new Map();
  items.forEach((item, place) => {
    const key = keyOf(item, place);
    children.set(key, before.get(key) ?? build(item));
  });
  drawn.set(parent, children);
  for (const [key, child] of before) if (!children.has(key)) child.remove();
  let next = parent.firstElementChild;
  for (const child of children.values()) {
    if (child === next) next = child.nextElementSibling;
    else parent.insertBefore(child, next);
  }
}

/**
 * The same for one child, or none.
 * @template T
 * @param {Element} parent
 * @param {T | null | undefined} item
 * @param {(item: T) => unknown} keyOf
 * @param {(item: T) => Element} build
 */
export const setChild = (parent, item, keyOf, build) => setChildren(parent, item === null || item === undefined ? [] : [item], keyOf, build);

/**
 * @param {HTMLElement} field
 * @param {() => void} action What Ctrl-Enter or Cmd-Enter does there.
 */
export function onSubmitKey(field, action) {
  field.addEventListener("keydown", (event) => {
    if (event.key === "Enter" && (event.ctrlKey || event.metaKey) && !event.repeat) action();
  });
}

/** @type {(bytes: Blob, name: string) => void} */
export function download(bytes, name) {
  const href = URL.createObjectURL(bytes);
  Object.assign(element("a", ""), { href, download: name }).click();
  // The browser reads it a moment after the click.
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}
