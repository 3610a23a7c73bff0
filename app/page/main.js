// Starts both halves of the page. A narrow screen shows one at a time.

import { startChat } from "./chat.js";
import { watchServer } from "./watch.js";

const switches = document.querySelectorAll("nav button");
for (const chosen of switches) {
  chosen.addEventListener("click", () => {
    document.body.dataset.view = chosen.value;
    for (const each of switches) each.ariaPressed = String(each === chosen);
  });
}

startChat();
watchServer();
