// The message box: its button that sends or stops, and the ways to put an image in it.

import { byId, setText } from "./dom.js";
import { Draft, isComposing } from "./draft.js";
import { showView } from "./views.js";

const [form, picker] = [byId("composer"), byId("image-files")];

let isRunning = false;

export function showRunning(value) {
  isRunning = value;
  setText(byId("send"), isRunning ? "Stop" : "Send");
}

/** A file may be dropped anywhere. Otherwise a near miss would make the browser open it. */
function acceptDrops(draft) {
  const hasFiles = (event) => event.dataTransfer.types.includes("Files");
  const showTarget = (isShown) => document.body.classList.toggle("dragging", isShown);
  addEventListener("dragover", (event) => {
    if (showTarget(hasFiles(event))) event.preventDefault();
  });
  addEventListener("dragleave", () => showTarget(false));
  addEventListener("drop", (event) => {
    showTarget(false);
    if (!hasFiles(event)) return;
    event.preventDefault();
    showView("chat");
    draft.addFiles(event.dataTransfer.files);
  });
}

/** Returns the box's draft. */
export function startComposer({ onSend, onStop }) {
  const draft = new Draft(form, onSend);
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    if (isRunning) onStop();
    else onSend();
  });
  addEventListener("keydown", (event) => {
    if (event.key === "Escape" && !isComposing(event)) onStop();
  });
  byId("add-images").addEventListener("click", () => picker.click());
  picker.addEventListener("change", () => {
    draft.addFiles(picker.files);
    picker.value = ""; // Or the same file could not be picked again.
  });
  acceptDrops(draft);
  return draft;
}
