// One line of Markdown as nodes: code, emphasis and links, in one pass.

import { element } from "./dom.js";

// No alternative reads past the start of its own next match, which keeps the pass linear.
const TOKEN = [
  /\\(?<escaped>[!-/:-@[-`{-~])/,
  /(?<ticks>`+)/,
  /(?<image>!?)\[(?<label>[^[\]]*)\]\((?<target>(?:[^\s()]|\([^\s()]*\))*)(?: "[^"]*")?\)/,
  /(?<address>https?:\/\/[^\s<>`]*(?:[\w/=#]|(?<=\([\w%,.-]{1,99})\)))/,
  /(?<run>\*+|_+|~+)/,
].map((pattern) => pattern.source).join("|");
const SAFE_TARGET = /^(https?:\/\/|mailto:)/i;
const WORD = /[\p{L}\p{N}]/u;
const MAX_OPEN_MARKS = 16;

export function renderInline(text, allowsLinks = true) {
  const [nodes, openers, closers] = [[], [], codeClosers(text)];
  const tokens = new RegExp(TOKEN, "g");
  let position = 0;
  for (let match; (match = tokens.exec(text)); position = tokens.lastIndex) {
    const { escaped, ticks, image, label, target, address, run } = match.groups;
    nodes.push(text.slice(position, match.index));
    if (ticks && closers.has(match.index)) {
      const end = closers.get(match.index);
      nodes.push(element("code", {}, text.slice(tokens.lastIndex, end)));
      tokens.lastIndex = end + ticks.length;
    } else if (run) {
      emphasize(nodes, openers, run, text[match.index - 1] ?? " ", text[tokens.lastIndex] ?? " ");
    } else if (allowsLinks && SAFE_TARGET.test(address ?? target ?? "")) {
      const words = image ? `Image: ${label}` : label || target;
      nodes.push(link(address ?? target, address ?? renderInline(words, false)));
    } else {
      nodes.push(escaped ?? match[0]);
    }
  }
  nodes.push(text.slice(position));
  return fill(new DocumentFragment(), nodes);
}

const link = (href, content) =>
  element("a", { href, title: href, target: "_blank", rel: "noopener noreferrer" }, content);

function fill(parent, nodes) {
  for (const node of nodes) if (node) parent.append(node);
  return parent;
}

/** From the start of each run of backticks to the start of the next that is as long. */
function codeClosers(text) {
  const [closers, latest] = [new Map(), new Map()];
  for (const { 0: ticks, index } of text.matchAll(/`+/g)) {
    if (latest.has(ticks)) closers.set(latest.get(ticks), index);
    latest.set(ticks, index);
  }
  return closers;
}

/** Closes what a run of marks can close. The rest is text, until a later run closes it. */
function emphasize(nodes, openers, run, before, after) {
  const mark = run[0];
  const isMarkup = mark === "~" ? run.length === 2 : run.length <= 3;
  const flanks = (inner, outer) => isMarkup && /\S/.test(inner) && !(mark === "_" && WORD.test(outer));
  while (run && flanks(before, after)) {
    const depth = openers.findLastIndex((index) => nodes[index][0] === mark);
    if (depth < 0) break;
    const index = openers[depth];
    const width = Math.min(2, run.length, nodes[index].length);
    const tag = mark === "~" ? "del" : width === 2 ? "strong" : "em";
    nodes.push(fill(element(tag), nodes.splice(index + 1)));
    [nodes[index], run] = [nodes[index].slice(width), run.slice(width)];
    openers.length = nodes[index] ? depth + 1 : depth;
  }
  if (run && flanks(after, before)) openers.push(nodes.length);
  if (openers.length > MAX_OPEN_MARKS) openers.shift();
  nodes.push(run);
}
