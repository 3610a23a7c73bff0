// One message and its reply, as the reader sees them.

import { copyButton } from "./clipboard.js";
import { asCurl } from "./curl.js";
import { element, number, quietButton, setText } from "./dom.js";
import { openEditor } from "./editor.js";
import { imageElement } from "./images.js";
import { Markdown } from "./markdown.js";

const REMARKS = {
  stopped: "Stopped",
  interrupted: "Interrupted",
  length: "Reached the token limit",
};
const CHUNKS_PER_FIGURES = 8;

export class TurnView {
  #turn;
  #answer = element("div", { className: "answer markdown" });
  #markdown = new Markdown(this.#answer);
  #reasoning = null;
  #progress = element("p", { className: "progress" });
  #figures = element("p", { className: "figures" });
  #footer = element("footer", {}, this.#figures);

  /** `onResend` gets the message to send in this turn's place. */
  constructor(turn, { getRequest, onResend }) {
    this.#turn = turn;
    const { message, model } = turn;
    const edit = quietButton("Edit", () =>
      openEditor(this.node, message, { onSend: onResend, onCancel: () => edit.focus() }),
    );
    const retry = quietButton("Retry", () => onResend(message));
    this.#footer.append(
      edit,
      retry,
      copyButton("Copy as curl", () => asCurl(getRequest())),
    );
    const images = message.images.map((image) => element("li", {}, imageElement(image)));
    this.node = element(
      "article",
      { ariaBusy: "true" },
      element("ul", { className: "images" }, ...images),
      element("p", { className: "question" }, message.text),
      element("p", { className: "author" }, model ?? ""),
      this.#answer,
      this.#progress,
      this.#footer,
    );
    this.#write(turn);
  }

  showWaiting() {
    setText(this.#progress, "Waiting for a free slot…");
  }

  /** The server sends its first chunk, which is empty, when the request has a slot. */
  add({ choices }) {
    setText(this.#progress, this.#turn.chunks ? "" : "Reading the prompt…");
    this.#write(choices[0]?.delta ?? {});
    if (this.#turn.chunks % CHUNKS_PER_FIGURES === 1) this.#showFigures();
  }

  /** A screen reader is alerted only to an error that has just happened. */
  end({ isNew }) {
    const { content, ending, error, advice } = this.#turn;
    this.#markdown.end();
    this.#reasoning?.end();
    this.#progress.remove();
    this.#showFigures(REMARKS[ending]);
    const role = isNew ? "alert" : null;
    if (error) this.#footer.before(element("p", { className: "error", role }, error));
    if (advice) this.#footer.before(element("p", { className: "advice" }, advice));
    if (content) this.#footer.lastChild.before(copyButton("Copy reply", () => content));
    this.node.ariaBusy = "false";
  }

  #write({ reasoning, content }) {
    if (reasoning) (this.#reasoning ??= this.#foldReasoning()).write(reasoning);
    if (content) this.#markdown.write(content);
  }

  #foldReasoning() {
    const body = element("div", { className: "markdown" });
    this.#answer.before(element("details", {}, element("summary", {}, "Reasoning"), body));
    return new Markdown(body);
  }

  #showFigures(remark) {
    const figures = [...(this.#turn.chunks ? speedOf(this.#turn) : []), remark].filter(Boolean);
    this.#figures.replaceChildren(...figures.map((figure) => element("span", {}, figure)));
  }
}

function speedOf({ usage, chunks, firstMs, lastMs }) {
  // The count comes with the stream's end. Until then, a chunk is about a token.
  const [tokens, about] = usage ? [usage.completion_tokens, ""] : [chunks, "≈"];
  const writingMs = lastMs - firstMs;
  // A reply that came all at once has no pace of its own, so its wait counts too.
  const perMillisecond = writingMs > 50 ? (tokens - 1) / writingMs : tokens / lastMs;
  return [
    `${about}${number(1000 * perMillisecond, 1)} tokens/s`,
    `${about}${number(tokens)} ${tokens === 1 ? "token" : "tokens"}`,
    `first in ${number(firstMs / 1000, 2)} s`,
  ];
}
