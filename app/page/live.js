// Draws the server's half of the page from one model's metrics.

import { byId, element, number, setText } from "./dom.js";

const MAX_CELLS = 256;
const MAX_IN_LINE = 64;
const HISTORY_LENGTH = 60;
const MAX_GAP_SECONDS = 20;
const PATHS = ["replay", "bypass", "eager"];

let previous = null;
let rates = [];

export function showConnection(state, text) {
  byId("live").dataset.state = state;
  setText(byId("connection"), text);
}

export function showMetrics(model, metrics) {
  setText(byId("context"), `${number(model.max_model_len)}-token context`);
  showReplicas(metrics);
  showSlots(metrics);
  showLine(metrics);
  showCache(metrics);
  showOutput(model.id, metrics);
  showSteps(metrics);
}

function showReading(id, value, unit, note) {
  setText(byId(id).firstElementChild, value);
  setText(byId(id).lastElementChild, unit);
  setText(byId(`${id}-note`), note);
}

/** Gives a chart this many marks, keeping those that it has so that they can fade. */
function marks(chart, count) {
  while (chart.children.length > count) chart.lastChild.remove();
  while (chart.children.length < count) chart.append(element("i"));
  return [...chart.children];
}

function showShares(bar, shares) {
  const entries = Object.entries(shares);
  marks(bar, entries.length).forEach((mark, index) => {
    const [className, share] = entries[index];
    Object.assign(mark, { className, hidden: !share }).style.width = `${100 * share}%`;
  });
}

const percent = (share) => `${number(100 * share, share > 0 && share < 0.1 ? 1 : 0)}%`;

function showReplicas(metrics) {
  const [serving, wanted] = ["replicas", "min_replicas"].map((name) => metrics.sum(name));
  byId("replicas").hidden = !metrics.has("replicas");
  setText(byId("replicas"), `Replicas serving: ${serving}${serving < wanted ? ` of ${wanted}` : ""}`);
}

function showSlots(metrics) {
  const [busy, total] = [metrics.sum("slots", { state: "busy" }), metrics.sum("slots")];
  const perCell = Math.ceil(total / MAX_CELLS) || 1;
  const cells = marks(byId("slot-cells"), Math.ceil(total / perCell));
  cells.forEach((cell, index) => cell.classList.toggle("hot", index * perCell < busy));
  byId("slot-cells").classList.toggle("dense", cells.length > 64);
  const note = !total ? "No slots at the moment." : perCell > 1 ? `A cell is ${perCell} slots.` : "";
  showReading("slots", number(busy), `of ${number(total)} busy`, note);
}

function showLine(metrics) {
  const waiting = metrics.sum("num_requests_waiting");
  marks(byId("line"), Math.min(waiting, MAX_IN_LINE));
  const running = number(metrics.sum("num_requests_running"));
  showReading("waiting", number(waiting), "waiting", `${running} in the batch`);
}

function showCache(metrics) {
  const used = metrics.sum("kv_cache_usage_perc");
  const queries = metrics.sum("prefix_cache_queries_total");
  const found = queries && metrics.sum("prefix_cache_hits_total") / queries;
  showShares(byId("cache-bar"), { hot: used });
  showReading("cache", percent(used), "in use", `${percent(found)} prefix cache hits`);
}

function showOutput(id, metrics) {
  const now = { id, at: performance.now() / 1000, tokens: metrics.sum("generation_tokens_total") };
  const seconds = now.at - previous?.at;
  if (previous?.id !== id || seconds > MAX_GAP_SECONDS) rates = [];
  // A counter starts again when its model is reloaded.
  else rates.push(Math.max(now.tokens - previous.tokens, 0) / seconds);
  [previous, rates] = [now, rates.slice(-HISTORY_LENGTH)];
  const peak = Math.max(0, ...rates);
  marks(byId("history"), HISTORY_LENGTH).forEach((bar, index) => {
    const rate = rates.at(index - HISTORY_LENGTH) ?? 0;
    bar.classList.toggle("hot", rate > 0);
    bar.style.height = `${rate && (100 * rate) / peak}%`;
  });
  const note = `All clients, over the last minute. Peak ${number(peak)}.`;
  showReading("output", rates.length ? number(rates.at(-1)) : "–", "tokens a second", note);
}

function showSteps(metrics) {
  for (const row of byId("steps").tBodies[0].rows) {
    const { phase } = row.dataset;
    const total = metrics.sum("steps_total", { phase });
    const shares = {};
    PATHS.forEach((path, index) => {
      const count = metrics.sum("steps_total", { phase, path });
      setText(row.cells[index + 2], number(count));
      shares[path] = count && count / total;
    });
    showShares(row.querySelector(".shares"), shares);
  }
}
