// Polls the server for its models and metrics, and asks for a key when it wants one.

import { fetchMetrics, fetchModels, hasKey, setKey } from "./api.js";
import { byId, setText } from "./dom.js";
import { showConnection, showMetrics } from "./live.js";
import { metricsByModel } from "./prometheus.js";

const INTERVAL_MS = 1000;
const [picker, keyForm, keyField] = [byId("model"), byId("key-form"), byId("key")];

let models = [];

async function loadModels() {
  const before = JSON.stringify(models);
  models = await fetchModels();
  if (JSON.stringify(models) === before) return; // Rebuilding the list would close it.
  // Only a model that cannot chat has a task.
  const chosen = (models.find(({ id }) => id === picker.value) ?? models.find(({ task }) => !task))?.id;
  picker.replaceChildren(...models.map(({ id }) => new Option(id, id, false, id === chosen)));
  picker.disabled = !models.length;
}

async function refresh() {
  // Models come first, so that the chat works where a proxy hides the metrics.
  if (!models.length) await loadModels();
  const metrics = metricsByModel(await fetchMetrics());
  if (metrics.size !== models.length || models.some(({ id }) => !metrics.has(id))) await loadModels();
  const model = models[picker.selectedIndex];
  const own = metrics.get(model?.parent ?? model?.id); // An adapter runs on its base's engine.
  if (!own) return showConnection("lost", "No model is served");
  showMetrics(model, own);
  showConnection("live", "Live");
}

const next = (target, type) =>
  new Promise((resolve) => target.addEventListener(type, resolve, { once: true }));

async function askForKey() {
  showConnection("lost", "Needs a key");
  keyForm.hidden = false;
  setText(byId("key-problem"), hasKey() ? "The server refused that key." : "This server needs an API key.");
  keyField.focus();
  await next(keyForm, "submit");
  setKey(keyField.value.trim());
  keyForm.reset();
  keyForm.hidden = true;
  byId("message").focus();
}

export async function watchServer() {
  keyForm.addEventListener("submit", (event) => event.preventDefault());
  byId("forget-key").addEventListener("click", () => {
    setKey("");
    byId("forget-key").hidden = true;
  });
  for (;;) {
    while (document.hidden) await next(document, "visibilitychange");
    byId("forget-key").hidden = !hasKey();
    try {
      await refresh();
    } catch (error) {
      if (error.status === 401) {
        await askForKey();
        continue;
      }
      showConnection("lost", error.status === 403 ? "This key may not read metrics" : error.message);
    }
    await new Promise((resolve) => setTimeout(resolve, INTERVAL_MS));
  }
}
