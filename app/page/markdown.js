// Streamed Markdown as nodes. A whole line is drawn once; only the unfinished one is redrawn.

import { copyButton } from "./clipboard.js";
import { element } from "./dom.js";
import { renderInline } from "./inline.js";

const QUOTE = /^ {0,3}> ?/;
const ITEM = /^([ \t]*)(?:[-*+]|(\d{1,9})[.)]) {1,4}/;
const FENCE = /^([ \t]*)(`{3,}(?=[^`]|$)(?!.*`)|~{3,})\s*(\S*)/;
const HEADING = /^ {0,3}(#{1,6}) /;
const RULE = /^ {0,3}([-*_])(?: *\1){2,} *$/;
const COLUMN_RULE = /^(:?)-+(:?)$/;
const MAX_DEPTH = 16;
const LONG_LINE = 2000;

export class Markdown {
  #root;
  #containers = []; // The open quotes and list items, outermost first.
  #leaf = null; // The open paragraph, code block or table.
  #tail = "";
  #draft = null; // How to take back the drawing of the tail.

  constructor(root) {
    this.#root = root;
  }

  write(text) {
    const lines = text.replaceAll("\r", "").split("\n");
    lines[0] = this.#tail + lines[0];
    this.#tail = lines.pop();
    // A long line must grow by a share of itself to be redrawn, or the work would be quadratic.
    const growth = this.#tail.length - (this.#draft?.length ?? 0);
    if (!lines.length && growth < (this.#tail.length - LONG_LINE) / 50) return;
    this.#eraseDraft();
    for (const line of lines) this.#draw(line);
    const length = this.#tail.length;
    this.#draft = { nodes: [], containers: [...this.#containers], leaf: this.#leaf, length };
    if (length) this.#draw(this.#tail);
  }

  end() {
    if (this.#tail) this.write("\n");
  }

  #eraseDraft() {
    if (!this.#draft) return;
    for (const node of this.#draft.nodes) node.remove();
    [this.#containers, this.#leaf] = [this.#draft.containers, this.#draft.leaf];
    this.#draft = null;
  }

  get #parent() {
    return this.#containers.at(-1)?.node ?? this.#root;
  }

  #add(node, parent = this.#parent) {
    this.#draft?.nodes.push(node);
    return parent.appendChild(node);
  }

  #draw(line) {
    line = this.#continueContainers(line);
    if (this.#leaf?.fence) this.#drawCode(line);
    else this.#drawLeaf(this.#openContainers(line));
  }

  /** Closes the containers that the line has left, and strips the marks of the others. */
  #continueContainers(line) {
    for (const [depth, { isQuote, minIndent, indent }] of this.#containers.entries()) {
      if (isQuote ? !QUOTE.test(line) : line.trim() && indentOf(line) < minIndent) {
        [this.#containers.length, this.#leaf] = [depth, null];
        break;
      }
      line = isQuote ? line.replace(QUOTE, "") : dedent(line, indent);
    }
    return line;
  }

  #openContainers(line) {
    while (this.#containers.length < MAX_DEPTH && !RULE.test(line)) {
      const [quote, item] = [QUOTE.exec(line), ITEM.exec(line)];
      if (!quote && !item) break;
      this.#containers.push(
        quote ? { node: this.#add(element("blockquote")), isQuote: true } : this.#openItem(item),
      );
      this.#leaf = null;
      line = line.slice((quote ?? item)[0].length);
    }
    return line;
  }

  #openItem([marker, spaces, start]) {
    const tag = start ? "ol" : "ul";
    const last = this.#parent.lastElementChild;
    const list = last?.localName === tag ? last : this.#add(element(tag, start ? { start } : {}));
    const margin = indentOf(spaces);
    // Models often nest by two spaces, even under a number.
    const [minIndent, indent] = [margin + 2, margin + marker.length - spaces.length];
    return { node: this.#add(element("li"), list), minIndent, indent };
  }

  #drawLeaf(line) {
    const [open, text] = [this.#leaf, line.trim()];
    const [fence, heading] = [FENCE.exec(line), HEADING.exec(line)];
    this.#leaf = null;
    if (!text) return;
    if (fence) {
      this.#openCode(fence);
    } else if (heading) {
      const tag = `h${Math.min(heading[1].length + 2, 6)}`; // Below the page's own.
      this.#add(element(tag, {}, renderInline(line.slice(heading[0].length))));
    } else if (RULE.test(line)) {
      this.#add(element("hr"));
    } else if (open?.rows && text.includes("|")) {
      this.#add(row("td", text, open.alignments), open.rows);
      this.#leaf = open;
    } else if (open?.paragraph && !this.#draft && isTableRule(text, open.text)) {
      this.#openTable(open, text);
    } else {
      const paragraph = open?.paragraph ?? this.#add(element("p"));
      const span = element("span", {}, open?.paragraph ? "\n" : "", renderInline(text));
      this.#add(span, paragraph);
      this.#leaf = { paragraph, text };
    }
  }

  #openCode([, spaces, fence, language]) {
    const code = element("code");
    const copy = copyButton("Copy code", () => code.textContent);
    const caption = element("figcaption", {}, element("span", {}, language), copy);
    this.#add(element("figure", {}, caption, element("pre", { tabIndex: 0 }, code)));
    this.#leaf = { code, fence, indent: indentOf(spaces) };
  }

  #drawCode(line) {
    const { code, fence, indent } = this.#leaf;
    const text = line.trim();
    if (text.startsWith(fence) && !text.replaceAll(fence[0], "")) this.#leaf = null;
    else this.#add(new Text(`${dedent(line, indent)}\n`), code);
  }

  /** The paragraph's last line turns out to be a table's head. */
  #openTable({ paragraph, text }, rule) {
    paragraph.lastChild.remove();
    if (!paragraph.firstChild) paragraph.remove();
    const alignments = cellsOf(rule).map((cell) => {
      const [, left, right] = COLUMN_RULE.exec(cell);
      return right ? (left ? "center" : "right") : "left";
    });
    const [head, rows] = [element("thead", {}, row("th", text, alignments)), element("tbody")];
    this.#add(element("div", { className: "table", tabIndex: 0 }, element("table", {}, head, rows)));
    this.#leaf = { rows, alignments };
  }
}

const indentOf = (line) => /^[ \t]*/.exec(line)[0].replaceAll("\t", "    ").length;

function dedent(line, columns) {
  let index = 0;
  while (columns > 0 && /[ \t]/.test(line.charAt(index))) columns -= line[index++] === " " ? 1 : 4;
  return line.slice(index);
}

const cellsOf = (text) =>
  text.replace(/^\||(?<!\\)\|$/g, "").split(/(?<!\\)\|/).map((cell) => cell.trim());

const isTableRule = (text, head) =>
  text.includes("|") && head.includes("|") && cellsOf(text).every((cell) => COLUMN_RULE.test(cell));

function row(tag, text, alignments) {
  const node = element("tr");
  for (const [column, cell] of cellsOf(text).entries()) {
    const content = renderInline(cell.replaceAll("\\|", "|"));
    node.append(element(tag, { className: alignments[column] ?? "left" }, content));
  }
  return node;
}
