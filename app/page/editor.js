// The form in which a message that was sent is edited.

import { element, quietButton } from "./dom.js";
import { Draft, isComposing } from "./draft.js";

/** Puts the form first in `parent`. It stays until it is cancelled or its turn is replaced. */
export function openEditor(parent, message, { onSend, onCancel }) {
  if (parent.querySelector(".editor")) return parent.querySelector("textarea").focus();
  const cancel = () => {
    form.remove();
    onCancel();
  };
  const send = async () => {
    await draft.ready;
    if (!draft.isEmpty) onSend(draft.message);
  };
  const field = element("textarea", { ariaLabel: "Edited text", rows: 1 });
  const buttons = [
    quietButton("Cancel", cancel),
    element("button", { className: "primary" }, "Send again"),
  ];
  const actions = element("div", { className: "actions" }, ...buttons);
  const form = element("form", { className: "editor" }, field, actions);
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    send();
  });
  form.addEventListener("keydown", (event) => {
    if (event.key !== "Escape" || isComposing(event)) return;
    event.stopPropagation(); // A running reply goes on.
    cancel();
  });
  parent.prepend(form);
  const draft = new Draft(form, send);
  draft.message = message;
  field.focus();
}
