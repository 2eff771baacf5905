// The server's time, since the browser's clock may be wrong.

let ahead = 0;

export const serverNow = () => Date.now() + ahead;

/**
 * A `Date` header is cut to the second, and was written between the request and now. The estimate
 * moves no further than it must to fit that, so a clock that is right is left alone.
 * @param {string?} header
 * @param {number} sentAt
 */
export function learnTime(header, sentAt) {
  const date = Date.parse(header ?? "");
  if (Number.isNaN(date)) return;
  const least = date - Date.now();
  const most = date + 1000 - sentAt;
  ahead = Math.max(least, Math.min(ahead, most));
}
