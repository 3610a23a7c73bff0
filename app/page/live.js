// Draws the server's half of the page from one model's metrics.

import { byId, element, number, setText } from "./dom.js";

const MAX_CELLS = 256;
const MAX_IN_LINE = 64;
const HISTORY_LENGTH = 60;
const MAX_GAP_SECONDS = 20;
const PATHS = ["replay", "bypass", "eager"];

let previous = null;
let intervals = []; // What the counters gained between two polls, oldest first.

/** `state` is "live", "ailing" if the metrics are still current, or "lost". */
export function showConnection(state, text) {
  byId("live").dataset.state = byId("connection").dataset.state = state;
  setText(byId("connection"), text);
}

/** An adapter has latencies of its own, but runs on its base model's engine. */
export function showMetrics(model, engine, latencies) {
  setText(byId("context"), `${number(model.max_model_len)}-token context`);
  const counters = {
    tokens: engine.sum("generation_tokens_total"),
    firstTokens: latencies.sum("time_to_first_token_seconds_count"),
    waited: latencies.sum("time_to_first_token_seconds_sum"),
    seconds: performance.now() / 1000,
  };
  recordInterval(model.id, counters);
  showReplicas(engine);
  showSlots(engine);
  showLine(engine);
  showCache(engine);
  showOutput();
  showFirstToken(counters);
  showSteps(engine);
}

function recordInterval(id, counters) {
  if (previous?.id !== id || counters.seconds - previous.seconds > MAX_GAP_SECONDS) {
    intervals = [];
  } else {
    // A counter starts again when its model is reloaded.
    const gain = (name) => [name, Math.max(counters[name] - previous[name], 0)];
    intervals.push(Object.fromEntries(Object.keys(counters).map(gain)));
    intervals = intervals.slice(-HISTORY_LENGTH);
  }
  previous = { id, ...counters };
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
  setText(
    byId("replicas"),
    `Replicas serving: ${serving}${serving < wanted ? ` of ${wanted}` : ""}`,
  );
}

function showSlots(metrics) {
  const [busy, total] = [metrics.sum("slots", { state: "busy" }), metrics.sum("slots")];
  const perCell = Math.ceil(total / MAX_CELLS) || 1;
  const cells = marks(byId("slot-cells"), Math.ceil(total / perCell));
  cells.forEach((cell, index) => cell.classList.toggle("hot", index * perCell < busy));
  byId("slot-cells").classList.toggle("dense", cells.length > 64);
  const note = !total
    ? "No slots at the moment."
    : perCell > 1
      ? `A cell is ${perCell} slots.`
      : "";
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

/** Draws a bar for each value, the latest at the right, and returns the highest. */
function showBars(chart, values) {
  const peak = Math.max(0, ...values);
  marks(chart, HISTORY_LENGTH).forEach((bar, index) => {
    const value = values.at(index - HISTORY_LENGTH) ?? 0;
    bar.classList.toggle("hot", value > 0);
    bar.style.height = `${value && (100 * value) / peak}%`;
  });
  return peak;
}

function showOutput() {
  const rates = intervals.map(({ tokens, seconds }) => tokens / seconds);
  const note = `Peak ${number(showBars(byId("output-bars"), rates))}, last minute`;
  showReading("output", rates.length ? number(rates.at(-1)) : "–", "tokens a second", note);
}

function showFirstToken(sinceStart) {
  const meanWait = ({ waited, firstTokens }) => firstTokens && waited / firstTokens;
  showBars(byId("first-token-bars"), intervals.map(meanWait));
  const total = (name) => intervals.reduce((sum, interval) => sum + interval[name], 0);
  const recent = { waited: total("waited"), firstTokens: total("firstTokens") };
  const [counted, period] = recent.firstTokens
    ? [recent, "last minute"]
    : [sinceStart, "since start"];
  if (!counted.firstTokens) return showReading("first-token", "–", "", "No request yet");
  const mean = meanWait(counted);
  const [value, unit] = mean < 1 ? [number(1000 * mean), "ms"] : [number(mean, 1), "s"];
  const replies = `${number(counted.firstTokens)} repl${counted.firstTokens === 1 ? "y" : "ies"}`;
  showReading("first-token", value, unit, `Mean of ${replies}, ${period}`);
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
