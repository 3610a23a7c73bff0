// The sampling controls. One that is left empty sends nothing, so the model's default holds.

import { byId, number, setText } from "./dom.js";

const [form, toggle] = [byId("settings"), byId("show-settings")];
const controls = [...form.elements];
const DECIMAL = /^[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?$/i;

const filled = () => controls.filter((control) => control.value.trim());
const labelOf = (control) => control.labels[0].firstChild.textContent.trim();
const isWhole = (control) => control.inputMode === "numeric";

function show(isShown) {
  form.hidden = !isShown;
  toggle.ariaExpanded = String(isShown);
}

function valueOf(control) {
  if (!control.inputMode) return control.value;
  // Many keypads have a decimal comma. In a whole number, a comma would be ambiguous.
  const text = isWhole(control) ? control.value.trim() : control.value.trim().replace(",", ".");
  return DECIMAL.test(text) ? Number(text) : NaN;
}

function problemOf(control) {
  if (!control.inputMode) return null;
  const value = valueOf(control);
  const [min, max] = [Number(control.dataset.min), Number(control.dataset.max ?? Infinity)];
  const isOfItsKind = !isWhole(control) || Number.isSafeInteger(value);
  if (isOfItsKind && value >= min && value <= max) return null;
  const written = isWhole(control) ? number : String;
  const range = max < Infinity ? `from ${written(min)} to ${written(max)}` : `of at least ${min}`;
  return `${labelOf(control)} must be a ${isWhole(control) ? "whole number" : "number"} ${range}.`;
}

function showProblem(invalid) {
  for (const control of controls) control.ariaInvalid = String(control === invalid);
  setText(byId("settings-problem"), invalid ? problemOf(invalid) : "");
}

/** Says what will be sent, also while the controls are closed. */
function summarize() {
  const describe = (control) =>
    control.name === "system" ? labelOf(control) : `${labelOf(control)} ${control.value.trim()}`;
  setText(toggle, filled().length ? `Settings (${filled().length})` : "Settings");
  setText(byId("settings-summary"), filled().map(describe).join(" · "));
  showProblem(null);
}

/** The controls' values by name; or null, after pointing at one that is invalid. */
export function readSettings() {
  const invalid = filled().find(problemOf);
  showProblem(invalid);
  if (invalid) {
    show(true);
    invalid.focus();
    return null;
  }
  return Object.fromEntries(filled().map((control) => [control.name, valueOf(control)]));
}

export function writeSettings(settings) {
  for (const control of controls) control.value = settings[control.name] ?? "";
  summarize();
}

toggle.addEventListener("click", () => {
  show(form.hidden);
  if (!form.hidden) controls[0].focus();
});
form.addEventListener("input", summarize);
