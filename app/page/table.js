// The rows of a Markdown table.

import { element } from "./dom.js";
import { renderInline } from "./inline.js";
import { INLINE_MATH } from "./math.js";

const COLUMN_RULE = /^(:?)-+(:?)$/;
// A bar inside code or a formula, as in $|x|$, does not end its cell.
const BAR = new RegExp(`(?<code>\`[^\`]*\`)|(?<math>${INLINE_MATH})|\\\\?\\|`, "g");
// The dollar signs in "| $ | $ |" and "|$5|6$|" belong to two cells.
const SPANS_CELLS = /^\$(?: \||[\d.,]+ ?\|)/;

function cellsOf(line) {
  const cells = [""];
  const bars = new RegExp(BAR);
  let position = 0;
  for (let match; (match = bars.exec(line)); ) {
    const { code, math } = match.groups;
    if (math && SPANS_CELLS.test(math)) {
      bars.lastIndex = match.index + 1;
      continue;
    }
    cells[cells.length - 1] += line.slice(position, match.index);
    if (match[0] === "|") cells.push("");
    else cells[cells.length - 1] += math ?? (code ?? match[0]).replaceAll("\\|", "|");
    position = bars.lastIndex;
  }
  cells[cells.length - 1] += line.slice(position);
  if (!cells[0]) cells.shift();
  if (!cells.at(-1)) cells.pop();
  return cells.map((cell) => cell.trim());
}

/** Whether the line is the one under a table's head, such as |---|--:|. */
export const isTableRule = (line) =>
  line.includes("|") && line.includes("-") && cellsOf(line).every((cell) => COLUMN_RULE.test(cell));

export const alignmentsOf = (rule) =>
  cellsOf(rule).map((cell) => {
    const [, left, right] = COLUMN_RULE.exec(cell);
    return right ? (left ? "center" : "right") : "left";
  });

export function tableRow(tag, line, alignments) {
  const row = element("tr");
  for (const [column, cell] of cellsOf(line).entries()) {
    row.append(element(tag, { className: alignments[column] ?? "left" }, renderInline(cell)));
  }
  return row;
}
