// Makes a double click, a double tap or a held key count as one press of a button. After the first
// press, another button is often under the pointer: Send has become Stop, or a row has moved up.

const DOUBLE_TAP_MS = 350;
const DOUBLE_TAP_PIXELS = 24;

let lastTap = null;

function isSecondTap(event) {
  if (event.pointerType !== "touch") return false;
  const last = lastTap;
  lastTap = event;
  if (!last || event.timeStamp - last.timeStamp > DOUBLE_TAP_MS) return false;
  return Math.hypot(event.clientX - last.clientX, event.clientY - last.clientY) < DOUBLE_TAP_PIXELS;
}

function ignoreIf(isRepeat) {
  return (event) => {
    if (!event.target.closest?.("button") || !isRepeat(event)) return;
    event.preventDefault();
    event.stopPropagation();
  };
}

export function ignoreRepeatedPresses() {
  const options = { capture: true };
  addEventListener("click", ignoreIf((event) => isSecondTap(event) || event.detail > 1), options);
  addEventListener("keydown", ignoreIf((event) => event.repeat && event.key === "Enter"), options);
}
