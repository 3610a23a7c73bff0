// Polls the server for its health, its metrics and its models.

import { checkHealth, fetchMetrics } from "./api.js";
import { askForKey, stopAskingForKey } from "./key.js";
import { showConnection, showMetrics } from "./live.js";
import { ageOfModels, chosenModel, expireModels, loadModels } from "./models.js";
import { ModelMetrics, configurationMark, metricsByModel } from "./prometheus.js";

const INTERVAL_MS = 1000;
// The server logs each request for its models, so they are read only when they may have changed.
// Without metrics, only time tells that.
const MODELS_WITHOUT_METRICS_MS = 30_000;
const WHY_NO_METRICS = { 403: "This key may not read metrics", 404: "The metrics are hidden" };

let configuration = null;

/** What the server says is wrong with it, such as that it is shutting down. */
async function readAilment() {
  try {
    await checkHealth();
  } catch (error) {
    if (!error.status) throw error;
    if (error.status === 503) return error.message.replace(" (HTTP 503)", "");
  }
  return null; // A proxy may hide the route.
}

async function readMetrics() {
  try {
    return await fetchMetrics();
  } catch (error) {
    // The chat still works where a key or a proxy hides the metrics.
    if (error.status !== 401 && ageOfModels() > MODELS_WITHOUT_METRICS_MS) await loadModels();
    throw error;
  }
}

async function refresh(ailment) {
  const text = await readMetrics();
  const metrics = metricsByModel(text);
  const served = [...metrics.keys()].filter((name) => metrics.get(name).isServed);
  const latest = JSON.stringify([served, configurationMark(text)]);
  if (latest !== configuration || ageOfModels() === Infinity) await loadModels();
  configuration = latest;
  stopAskingForKey();

  const model = chosenModel();
  if (!model) return showConnection("lost", ailment ?? "No model is served");
  const engine = metrics.get(model.parent ?? model.alias_of ?? model.id);
  if (!engine?.isServed) return showConnection("lost", ailment ?? "This model has no metrics");
  showMetrics(model, engine, model.parent ? (metrics.get(model.id) ?? new ModelMetrics()) : engine);
  showConnection(ailment ? "ailing" : "live", ailment ?? "Live");
}

export async function watchServer() {
  for (;;) {
    while (document.hidden) {
      await new Promise((resolve) => (document.onvisibilitychange = resolve));
    }
    let ailment = null;
    try {
      ailment = await readAilment();
      await refresh(ailment);
    } catch (error) {
      if (error.status === 401) {
        showConnection("lost", "Needs a key");
        await askForKey();
        expireModels();
        continue;
      }
      if (error.status) stopAskingForKey();
      else expireModels(); // The server that comes back may be another.
      showConnection("lost", ailment ?? WHY_NO_METRICS[error.status] ?? error.message);
    }
    await new Promise((resolve) => setTimeout(resolve, INTERVAL_MS));
  }
}
