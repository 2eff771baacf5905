// Values that outlast a reload, and go when the tab closes.

/** @template T */
export class Saved {
  #name;
  /** @type {Map<string, T>} */
  #values;

  /** @param {string} name */
  constructor(name) {
    this.#name = `asyncagent-${name}`;
    try {
      this.#values = new Map(JSON.parse(sessionStorage.getItem(this.#name) ?? "[]"));
    } catch {
      this.#values = new Map();
    }
  }

  /** @param {string} key */
  get(key) {
    return this.#values.get(key);
  }

  /**
   * @param {string} key
   * @param {T | undefined} value Nothing deletes it.
   */
  set(key, value) {
    if (value === undefined) this.#values.delete(key);
    else this.#values.set(key, value);
    try {
      sessionStorage.setItem(this.#name, JSON.stringify([...this.#values]));
    } catch {
      // Storage is full or turned off, so the value lasts only until a reload.
    }
  }
}
