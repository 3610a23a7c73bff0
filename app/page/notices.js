// Short messages above the message box. A topic's new notice replaces its last one.

import { byId, element, quietButton } from "./dom.js";

const shown = new Map();

export function clearNotices(...topics) {
  for (const topic of topics) shown.get(topic)?.remove();
}

export function showNotice(topic, text) {
  clearNotices(topic);
  const dismiss = () => {
    clearNotices(topic);
    byId("log").focus();
  };
  const button = quietButton("✕", dismiss, { ariaLabel: "Dismiss" });
  shown.set(topic, byId("notices").appendChild(element("div", {}, element("p", {}, text), button)));
}
