// Small helpers for building the page. A string always becomes a text node, never markup.

export const byId = (id) => document.getElementById(id);

export function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

/** Appends any number of nodes, which a spread into `append` could not. */
export function fill(parent, nodes) {
  for (const node of nodes) if (node) parent.append(node);
  return parent;
}

export function quietButton(label, onclick, properties = {}) {
  return element("button", { type: "button", className: "quiet", onclick, ...properties }, label);
}

export const isTouchScreen = () => matchMedia("(pointer: coarse)").matches;

/** Leaves equal text alone, so that a selection survives and a screen reader stays quiet. */
export function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

export const number = (value, decimals = 0) =>
  value.toLocaleString("en", { minimumFractionDigits: decimals, maximumFractionDigits: decimals });
