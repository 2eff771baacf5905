// How the state tells whoever draws it that something has changed.

let listener = () => {};
let isDue = false;

/** @param {() => void} draw */
export function onChange(draw) {
  listener = draw;
}

/** Changes that are made together are drawn once. An animation frame wouldn't come in a background tab. */
export function changed() {
  if (isDue) return;
  isDue = true;
  queueMicrotask(() => {
    isDue = false;
    listener();
  });
}
