// The sampling controls. One that is left empty sends nothing, so the model's default holds.

import { byId } from "./dom.js";

const [form, toggle] = [byId("settings"), byId("show-settings")];

function show(isShown) {
  form.hidden = !isShown;
  toggle.ariaExpanded = String(isShown);
}

const filled = () => [...form.elements].filter((control) => control.value.trim());

/** The controls' values by name; or null, after pointing at one that is invalid. */
export function readSettings() {
  if (!form.checkValidity()) {
    show(true);
    form.reportValidity();
    return null;
  }
  const valueOf = (control) => (control.type === "number" ? control.valueAsNumber : control.value);
  return Object.fromEntries(filled().map((control) => [control.name, valueOf(control)]));
}

toggle.addEventListener("click", () => {
  show(form.hidden);
  if (!form.hidden) form.elements[0].focus();
});
form.addEventListener("input", () => {
  toggle.textContent = filled().length ? `Settings (${filled().length})` : "Settings";
});
