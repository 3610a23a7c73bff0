// Asks for an API key, and forgets it.

import { hasKey, setKey } from "./api.js";
import { byId, setText } from "./dom.js";

const [form, field, forget] = [byId("key-form"), byId("key"), byId("forget-key")];

let wasAdmitted = false;

/** Taking the focus from someone who writes would put the rest of the sentence in the key field. */
function isWriting() {
  const focused = document.activeElement;
  return focused.matches("input, textarea") && (wasAdmitted || focused.value !== "");
}

/** Resolves when the user has given a key. The form stays until the server has seen it. */
export async function askForKey() {
  form.hidden = false;
  setText(
    byId("key-problem"),
    hasKey() ? "The server refused that key." : "This server needs an API key.",
  );
  if (!isWriting()) field.focus();
  await new Promise((resolve) => form.addEventListener("submit", resolve, { once: true }));
  setKey(field.value.trim());
  form.reset();
}

export function stopAskingForKey() {
  wasAdmitted = true;
  forget.hidden = !hasKey();
  if (form.contains(document.activeElement)) byId("message").focus();
  form.hidden = true;
}

form.addEventListener("submit", (event) => event.preventDefault());
forget.addEventListener("click", () => {
  setKey("");
  forget.hidden = true;
});
