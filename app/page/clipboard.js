// Buttons that copy.

import { element } from "./dom.js";

// Unlike navigator.clipboard, this also works over plain HTTP.
function copy(text) {
  const focused = document.activeElement;
  const field = element("textarea", { value: text, readOnly: true, className: "unseen" });
  document.body.append(field);
  field.select();
  const isCopied = document.execCommand("copy");
  field.remove();
  focused?.focus({ preventScroll: true });
  return isCopied;
}

export function copyButton(label, getText) {
  const button = element("button", { type: "button", className: "quiet" }, label);
  button.addEventListener("click", () => {
    button.textContent = copy(getText()) ? "Copied" : "The browser refused";
    setTimeout(() => (button.textContent = label), 1500);
  });
  return button;
}
