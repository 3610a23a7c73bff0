// One line of Markdown as nodes: code, formulas, emphasis and links, in one pass.

import { element, fill } from "./dom.js";
import { Emphasis } from "./emphasis.js";
import { INLINE_MATH } from "./math.js";

// No alternative reads past the start of its own next match, which keeps the pass linear.
const TOKEN = [
  // A backslash is dropped only from \*words\*. Elsewhere it may be part of a path or of LaTeX.
  /(?<!\S)(?<escaped>(?<stars>(?:\\\*){1,3})\p{L}[^\\*]*\k<stars>)(?![\w\\]|\.\w)/u,
  new RegExp(`(?<math>${INLINE_MATH})`),
  /(?<ticks>`+)/,
  /(?<image>!?)\[(?<label>[^[\]]*)\]\((?<target>(?:[^\s()]|\([^\s()]*\))*)(?<title> "[^"]*")?\)/,
  // Chinese and Japanese put no space between an address and the punctuation after it.
  /(?<address>https?:\/\/[^\s<>`"、。，；：！？（）]*(?:[\w/=#]|(?<=\([\w%,.-]{1,99})\)))/,
  /(?<run>\*+|~+)/,
].map((pattern) => pattern.source).join("|");
const SAFE_TARGET = /^(https?:\/\/|mailto:)/i;

export function renderInline(text, allowsLinks = true) {
  const nodes = [];
  const [emphasis, closers] = [new Emphasis(text, nodes), codeClosers(text)];
  const tokens = new RegExp(TOKEN, "gu");
  let position = 0;
  for (let match; (match = tokens.exec(text)); position = tokens.lastIndex) {
    const { escaped, math, ticks, image, label, target, title, address, run } = match.groups;
    nodes.push(text.slice(position, match.index));
    if (ticks && closers.has(match.index)) {
      const end = closers.get(match.index);
      nodes.push(element("code", {}, text.slice(tokens.lastIndex, end)));
      tokens.lastIndex = end + ticks.length;
    } else if (math) {
      nodes.push(element("span", { className: "math" }, math));
    } else if (run) {
      emphasis.add(run, match.index);
    } else if (allowsLinks && SAFE_TARGET.test(address ?? target ?? "")) {
      const words = image ? `Image: ${label}` : label || target;
      nodes.push(link(address ?? target, address ?? renderInline(words, false)), title);
    } else {
      nodes.push(escaped?.replaceAll("\\", "") ?? match[0]);
    }
  }
  nodes.push(text.slice(position));
  return fill(new DocumentFragment(), nodes);
}

const link = (href, content) =>
  element("a", { href, title: href, target: "_blank", rel: "noopener noreferrer" }, content);

/** From the start of each run of backticks to the start of the next that is as long. */
function codeClosers(text) {
  const [closers, latest] = [new Map(), new Map()];
  for (const { 0: ticks, index } of text.matchAll(/`+/g)) {
    if (latest.has(ticks)) closers.set(latest.get(ticks), index);
    latest.set(ticks, index);
  }
  return closers;
}
