// Reads hotslot's metrics from Prometheus's text format.

const SAMPLE = /^hotslot_(\w+)\{(.*)\} (\S+)$/s;
const LABEL = /(\w+)="((?:[^"\\]|\\.)*)"/g;

const unescaped = (text) => text.replace(/\\(.)/g, (_, next) => (next === "n" ? "\n" : next));

export class ModelMetrics {
  samples = [];

  /** Histograms outlive their model; its gauges do not. */
  get isServed() {
    return this.has("slots") || this.has("replicas");
  }

  has(name) {
    return this.samples.some((sample) => sample.name === name);
  }

  sum(name, labels = {}) {
    const wanted = Object.entries(labels);
    return this.samples
      .filter((each) => each.name === name && wanted.every(([k, v]) => each.labels[k] === v))
      .reduce((total, { value }) => total + value, 0);
  }
}

/** A map from each model's name to its metrics. */
export function metricsByModel(text) {
  const models = new Map();
  for (const line of text.split("\n")) {
    const [, name, labelText, value] = SAMPLE.exec(line) ?? [];
    if (!name) continue;
    const pairs = [...labelText.matchAll(LABEL)].map(([, k, v]) => [k, unescaped(v)]);
    const labels = Object.fromEntries(pairs);
    if (!models.has(labels.model_name)) models.set(labels.model_name, new ModelMetrics());
    models.get(labels.model_name).samples.push({ name, labels, value: Number(value) });
  }
  return models;
}

/** The lines that change when the server restarts or reloads its configuration. */
export const configurationMark = (text) =>
  text.match(/^(?:process_start_time_seconds|hotslot_config_reloads_total).*/gm)?.join() ?? "";
