// Switches between the history, the chat and the server, where the screen cannot show all three.

const switches = document.querySelectorAll("nav button");

export function showView(name) {
  document.body.dataset.view = name;
  for (const each of switches) each.ariaPressed = String(each.value === name);
}

for (const each of switches) each.addEventListener("click", () => showView(each.value));
