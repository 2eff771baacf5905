// JSON that keeps every digit, so that a long id is shown and sent back as it was written.

const { rawJSON, isRawJSON } = /** @type {any} */ (JSON);

/** @type {(key: string, value: unknown, context?: {source: string}) => unknown} */
const keepDigits = (_key, value, context) =>
  typeof value === "number" && Math.abs(value) > Number.MAX_SAFE_INTEGER ? rawJSON(context?.source) : value;

/**
 * Reviving is slow, so it is kept for text that could need it.
 * @param {string} text
 */
export const parse = (text) => JSON.parse(text, rawJSON && /\d{16}/.test(text) ? keepDigits : undefined);

/**
 * The fields of an object. Any other value has none.
 * @param {unknown} value
 * @returns {[string, unknown][]}
 */
export const fieldsOf = (value) =>
  typeof value === "object" && value !== null && !Array.isArray(value) && !isRawJSON?.(value) ? Object.entries(value) : [];

/**
 * A string as it is, and anything else as JSON.
 * @param {unknown} value
 */
export const asText = (value) => (typeof value === "string" ? value : (JSON.stringify(value, null, 2) ?? ""));
