// Decides which asterisks and tildes are emphasis. The rules are stricter than CommonMark's, which
// shows 2*3*4 as 234. A mark in doubt stays text, and an underscore is never a mark.

import { element, fill } from "./dom.js";

// A mark opens at the start of a word, and closes at the end of one.
const BEFORE_WORD = /[\s([{"'\p{Pi}\p{Ps}—–*~]/u;
const STARTS_WORD = /^[\p{L}\p{N}\p{Pi}\p{Sc}\p{So}"'`([¿¡*~]/u;
const AFTER_WORD = /^(?:$|[\s)\]}"'\p{Pf}\p{Pe}—–…*~]|[.,:;!?]+(?![.,:;!?\p{L}\p{N}/]))/u;
// These scripts put no space between words. Only double marks count, as 长*宽*高 is a product.
const UNSPACED = /^[\p{scx=Han}\p{scx=Hira}\p{scx=Kana}\p{scx=Hang}\p{scx=Thai}\uff01-\uff65]/u;
const MAX_OPEN_MARKS = 16;
const LOOKAHEAD = 8;

/** Turns pairs of marks in one line into elements, as the line's nodes are collected. */
export class Emphasis {
  #text;
  #nodes;
  #openers = [];
  #scanned = 0;
  #depth = 0; // Of brackets, at the end of what is scanned.
  #lastSpace = -1;

  constructor(text, nodes) {
    this.#text = text;
    this.#nodes = nodes;
  }

  /** Closes what a run of marks can close. The rest is text, until a later run closes it. */
  add(run, start) {
    this.#scanTo(start);
    const end = start + run.length;
    const [before, after] = [this.#text[start - 1] ?? " ", this.#text.slice(end, end + LOOKAHEAD)];
    const isQuoted = /["']/.test(before) && after[0] === before;
    const isMark = !isQuoted && (run[0] === "~" ? run.length === 2 : run.length <= 3);
    const rest = isMark ? this.#close(run, before, after) : run;
    if (isMark && rest === run && opens(run, before, after)) {
      const mayBeGlob = /^[./]/.test(after);
      this.#openers.push({
        index: this.#nodes.length,
        start,
        before,
        mayBeGlob,
        depth: this.#depth,
      });
      if (this.#openers.length > MAX_OPEN_MARKS) this.#openers.shift();
    }
    this.#nodes.push(rest);
  }

  /** Emphasis cannot leave the brackets or quotes that it began in, as in f(*args) or "*tmp". */
  #scanTo(end) {
    for (; this.#scanned < end; this.#scanned++) {
      const character = this.#text[this.#scanned];
      if (character === " ") {
        this.#lastSpace = this.#scanned;
        // **.env** is bold, but **/a and b** are two globs.
        this.#openers = this.#openers.filter(({ mayBeGlob }) => !mayBeGlob);
      } else if ("([{".includes(character)) {
        this.#depth += 1;
      } else if (")]}".includes(character) && this.#depth > 0) {
        this.#depth -= 1;
        this.#openers = this.#openers.filter(({ depth }) => depth <= this.#depth);
      } else if (`"'`.includes(character) && !/\p{L}/u.test(this.#text.charAt(this.#scanned + 1))) {
        this.#openers = this.#openers.filter(({ before }) => before !== character);
      }
    }
  }

  /** Returns the marks that are left. */
  #close(run, before, after) {
    const nodes = this.#nodes;
    while (run) {
      const place = this.#openers.findLastIndex(({ index }) => arePair(nodes[index], run));
      const opener = this.#openers[place];
      if (!opener) break;
      if (!this.#closes(opener, run, before, after)) {
        // Both marks belong to a glob such as *test*.py, so neither may pair with a later one.
        if (this.#lastSpace < opener.start && /^\.\w/.test(after)) this.#openers.splice(place, 1);
        break;
      }
      const width = Math.min(2, run.length, nodes[opener.index].length);
      const tag = run[0] === "~" ? "del" : width === 2 ? "strong" : "em";
      nodes.push(fill(element(tag), nodes.splice(opener.index + 1)));
      nodes[opener.index] = nodes[opener.index].slice(width);
      run = run.slice(width);
      this.#openers.length = nodes[opener.index] ? place + 1 : place;
    }
    return run;
  }

  #closes(opener, run, before, after) {
    const isOneWord = this.#lastSpace < opener.start;
    // These end a glob or a superscript: src/**, x^*.
    if (/[\s/\\^]/.test(before) || opener.depth !== this.#depth) return false;
    if (!isOneWord && this.#text.startsWith("*.", this.#lastSpace + 1)) return false; // *.tar.*
    if (AFTER_WORD.test(after)) return true;
    if (run.length === 1 || opener.mayBeGlob) return false;
    // Bold may also end inside a word, as in **H**ypertext, **a**/**b** and **Note:**text.
    if (UNSPACED.test(after) || before === ":") return true;
    return /^(?:[[`]|[-/][\p{L}*])/u.test(after) || (isOneWord && /^[(\p{L}]/u.test(after));
  }
}

function opens(run, before, after) {
  if (run.length === 1) return BEFORE_WORD.test(before) && STARTS_WORD.test(after);
  if (BEFORE_WORD.test(before) || UNSPACED.test(before)) return /^[^\s,;)\]}]/.test(after);
  // A surrogate or a variation selector is the end of an emoji.
  return /[-/:`\p{So}\udc00-\udfff\ufe0f]/u.test(before) && /^\p{L}/u.test(after);
}

/** Three marks are one and two together. Otherwise one never pairs with two. */
const arePair = (opening, closing) =>
  opening[0] === closing[0] &&
  (opening.length === closing.length || opening.length === 3 || closing.length === 3);
