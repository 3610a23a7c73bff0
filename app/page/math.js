// Finds LaTeX, which the page shows exactly as it was written.

// No alternative reads past the start of its own next match, which keeps a search linear.
export const INLINE_MATH = [
  /\$\$[^$`]+\$\$/,
  // Prices and shell variables are not formulas: $5 or $10, $HOME and $PATH.
  /(?<![\w\\])\$(?:[^\s$`](?:[^$`]*[^\s$`])?| [^$`]+ )\$(?!\w)/,
  /\\\((?:(?!\\[()]).)*\\\)/,
  /\\\[(?:(?!\\[[\]]).)*\\\]/,
].map((pattern) => pattern.source).join("|");

const DISPLAY_START = /^(?:\$\$|\\\[|\\begin\{([\w*]+)\})|(?<= )(?:\$\$|\\\[)$/;

/** If this line starts a formula and does not end it, returns the mark that will. */
export function pendingMathEnd(line) {
  const start = DISPLAY_START.exec(line);
  if (!start) return null;
  const [mark, environment] = start;
  const end = environment ? `\\end{${environment}}` : mark === "$$" ? "$$" : "\\]";
  const rest = line.slice(0, start.index) + line.slice(start.index + mark.length);
  return rest.includes(end) ? null : end;
}
