// Streamed Markdown as nodes. A whole line is drawn once; only the unfinished one is redrawn.

import { copyButton } from "./clipboard.js";
import { element } from "./dom.js";
import { renderInline } from "./inline.js";
import { pendingMathEnd } from "./math.js";
import { alignmentsOf, isTableRule, tableRow } from "./table.js";

// Without its space, the sign is part of >=, >5 or >>>.
const QUOTE = /^ {0,3}>(?: |$)/;
// A second asterisk makes the line a cron schedule.
const ITEM = /^([ \t]*)(?:[-+]|\*(?! \*(?: |\/\d))|(\d{1,9})[.)]) {1,4}/;
const FENCE = /^([ \t]*)(`{3,}(?=[^`]|$)(?!.*`)|~{3,}(?!~)(?!.*[~^]))(.*)/;
const HEADING = /^ {0,3}(#{1,6}) /;
const RULE = /^ {0,3}(?:([-*_])\1{2,}|([-*_]) \2 \2) *$/;
// The lines of a sum that is written in a column, such as "12" above "+ 34".
const TERM = /^\s*(?:[-+*] *)?\d[\d.,]*$/;
const CODE_INDENT = 4;
const MAX_DEPTH = 16;
const LONG_LINE = 2000;

const itemNumbers = new WeakMap(); // From a numbered list's item to its number.

export class Markdown {
  #root;
  #containers = []; // The open quotes and list items, outermost first.
  #leaf = null; // The open paragraph, formula, code block or table. Replaced, never changed.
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

  #draw(whole) {
    const line = this.#continueContainers(whole);
    if (this.#leaf?.fence) this.#drawFencedCode(line);
    else if (this.#leaf?.mathEnd && line.trim()) this.#drawMath(line, this.#leaf);
    else if (this.#isIndentedCode(line)) this.#drawIndentedCode(line);
    else this.#drawLeaf(this.#openContainers(line), whole);
  }

  /** Closes the containers that the line has left, and strips the marks of the others. */
  #continueContainers(line) {
    // Models indent a fence's code carelessly, so only its end takes it out of a list item.
    const lastQuote = this.#containers.findLastIndex(({ isQuote }) => isQuote);
    const checked = this.#leaf?.fence ? this.#containers.slice(0, lastQuote + 1) : this.#containers;
    for (const [depth, { isQuote, minIndent, indent }] of checked.entries()) {
      if (isQuote ? !QUOTE.test(line) : line.trim() && indentOf(line) < minIndent) {
        [this.#containers.length, this.#leaf] = [depth, null];
        break;
      }
      line = isQuote ? line.replace(QUOTE, "") : dedent(line, indent);
    }
    return line;
  }

  #openContainers(line) {
    if (TERM.test(line) && TERM.test(this.#leaf?.text ?? "")) return line;
    while (this.#containers.length < MAX_DEPTH && !RULE.test(line)) {
      const [quote, item] = [QUOTE.exec(line), ITEM.exec(line)];
      if (!quote && !item) break;
      this.#containers.push(
        quote ? { node: this.#add(element("blockquote")), isQuote: true } : this.#openItem(item),
      );
      this.#leaf = null;
      line = line.slice((quote ?? item)[0].length);
      // A sign after the bullet is the item's text, as in "- + adds".
      if (item) break;
    }
    return line;
  }

  #openItem([marker, spaces, start]) {
    const tag = start ? "ol" : "ul";
    const last = this.#parent.lastElementChild;
    const list = last?.localName === tag ? last : this.#add(element(tag, start ? { start } : {}));
    const previous = list.lastChild;
    const node = this.#add(element("li"), list);
    if (start) {
      itemNumbers.set(node, Number(start));
      // The browser must not renumber an item whose number is out of sequence.
      if (previous && Number(start) !== itemNumbers.get(previous) + 1) node.value = start;
    }
    // In a diff, or a list of pros and cons, the signs are the point.
    if (marker.includes("+")) node.className = "plus";
    const margin = indentOf(spaces);
    // Models often nest by two spaces, even under a number.
    return { node, minIndent: margin + 2, indent: margin + marker.length - spaces.length };
  }

  #drawLeaf(line, whole) {
    const [open, text] = [this.#leaf, line.trim()];
    const [fence, heading, mathEnd] = [FENCE.exec(line), HEADING.exec(line), pendingMathEnd(text)];
    this.#leaf = null;
    if (!text) return;
    if (fence) {
      this.#openFence(fence, whole);
    } else if (heading) {
      const tag = `h${Math.min(heading[1].length + 2, 6)}`; // Below the page's own.
      this.#add(element(tag, {}, renderInline(line.slice(heading[0].length))));
    } else if (RULE.test(line)) {
      this.#add(element("hr"));
    } else if (open?.rows && text.includes("|")) {
      this.#add(tableRow("td", text, open.alignments), open.rows);
      this.#leaf = open;
    } else if (open?.text?.includes("|") && !this.#draft && isTableRule(text)) {
      this.#openTable(open, text);
    } else {
      const paragraph = open?.paragraph ?? this.#add(element("p"));
      const isFormula = mathEnd && /^[$\\]/.test(text);
      const content = isFormula ? element("span", { className: "math" }, text) : renderInline(text);
      // A later line keeps its indentation, which has a meaning in YAML or a drawing.
      const lineBreak = open?.paragraph ? `\n${/^\s*/.exec(line)[0]}` : "";
      this.#add(element("span", {}, lineBreak, content), paragraph);
      // An indented line is itself part of some nested text, which must stay together.
      const announcesCode = !indentOf(line) && /[:{]$/.test(text);
      this.#leaf = { paragraph, text, mathEnd, announcesCode };
    }
  }

  #drawMath(line, { paragraph, mathEnd }) {
    this.#add(element("span", { className: "math" }, `\n${line}`), paragraph);
    if (line.includes(mathEnd)) this.#leaf = { paragraph };
  }

  #openCode(language) {
    const code = element("code");
    const copy = copyButton("Copy code", () => code.textContent);
    const caption = element("figcaption", {}, element("span", {}, language), copy);
    this.#add(element("figure", {}, caption, element("pre", { tabIndex: 0 }, code)));
    return code;
  }

  #openFence([, , fence, language], whole) {
    // The fence's column counts from the last quote mark, and includes list markers.
    const lead = whole.slice(0, whole.indexOf(fence)).replace(/^.*> ?/, "");
    const column = lead.replaceAll("\t", "    ").length;
    this.#leaf = { code: this.#openCode(language.trim()), fence, column, margin: column };
  }

  #drawFencedCode(line) {
    const { code, fence, column } = this.#leaf;
    const text = line.trim();
    const isFence = text.startsWith(fence) && !text.replaceAll(fence[0], "");
    if (isFence && indentOf(line) < column + CODE_INDENT) {
      this.#leaf = null;
      return;
    }
    // Code that starts left of its fence keeps the indentation between its own lines.
    const margin = text ? Math.min(this.#leaf.margin, indentOf(line)) : this.#leaf.margin;
    this.#add(new Text(`${dedent(line, margin)}\n`), code);
    this.#leaf = { ...this.#leaf, margin };
  }

  #isIndentedCode(line) {
    const open = this.#leaf;
    if (!line.trim()) return Boolean(open?.code);
    if (indentOf(line) < CODE_INDENT) return false;
    if (open?.code) return true;
    if (FENCE.test(line) || pendingMathEnd(line.trim())) return false;
    if (ITEM.test(line)) return !open && !this.#containers.length;
    // Otherwise an indented line continues its paragraph, unless that announces code.
    return !open?.paragraph || open.announcesCode;
  }

  #drawIndentedCode(line) {
    const code = this.#leaf?.code ?? this.#openCode("");
    // Blank lines are held back, since those at the end are not part of the code.
    const blanks = this.#leaf?.blanks ?? "";
    if (line.trim()) this.#add(new Text(`${blanks}${dedent(line, CODE_INDENT)}\n`), code);
    this.#leaf = { code, blanks: line.trim() ? "" : `${blanks}\n` };
  }

  /** The paragraph's last line turns out to be a table's head. */
  #openTable({ paragraph, text }, rule) {
    paragraph.lastChild.remove();
    if (!paragraph.firstChild) paragraph.remove();
    const alignments = alignmentsOf(rule);
    const [head, rows] = [element("thead", {}, tableRow("th", text, alignments)), element("tbody")];
    this.#add(
      element("div", { className: "table", tabIndex: 0 }, element("table", {}, head, rows)),
    );
    this.#leaf = { rows, alignments };
  }
}

const indentOf = (line) => /^[ \t]*/.exec(line)[0].replaceAll("\t", "    ").length;

function dedent(line, columns) {
  let index = 0;
  while (columns > 0 && /[ \t]/.test(line.charAt(index))) columns -= line[index++] === " " ? 1 : 4;
  return line.slice(index);
}
