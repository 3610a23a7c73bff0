// One message and its reply, as the reader sees them.

import { copyButton } from "./clipboard.js";
import { asCurl } from "./curl.js";
import { element, number } from "./dom.js";
import { Markdown } from "./markdown.js";

export class Turn {
  content = "";
  #answer = element("div", { className: "answer markdown" });
  #markdown = new Markdown(this.#answer);
  #reasoning = null;
  #figures = element("p", { className: "figures" });
  #footer = element("footer", {}, this.#figures);
  #sentAt = performance.now();
  #firstAt = 0;
  #lastAt = 0;
  #chunks = 0;
  #usage = null;
  #isCutShort = false;

  constructor(message, request) {
    this.message = message;
    this.#footer.append(copyButton("Copy as curl", () => asCurl(request)));
    const question = element("p", { className: "question" }, message);
    this.node = element("article", { ariaBusy: "true" }, question, this.#answer, this.#footer);
  }

  add({ choices, usage }) {
    const { delta, finish_reason: reason } = choices[0] ?? {};
    if (delta?.reasoning) (this.#reasoning ??= this.#foldReasoning()).write(delta.reasoning);
    if (delta?.content) {
      this.content += delta.content;
      this.#markdown.write(delta.content);
    }
    if (delta?.reasoning || delta?.content) {
      this.#lastAt = performance.now();
      this.#firstAt ||= this.#lastAt;
      this.#chunks += 1;
    }
    this.#usage ??= usage;
    this.#isCutShort ||= reason === "length";
    if (this.#chunks % 8 === 1) this.#showFigures();
  }

  end({ isStopped, error }) {
    this.#markdown.end();
    this.#reasoning?.end();
    this.#showFigures(isStopped ? "Stopped" : this.#isCutShort && "Reached the token limit");
    if (error) this.#footer.before(element("p", { className: "error", role: "alert" }, error.message));
    if (this.content) this.#figures.after(copyButton("Copy reply", () => this.content));
    this.node.ariaBusy = "false";
  }

  #foldReasoning() {
    const body = element("div", { className: "markdown" });
    this.#answer.before(element("details", {}, element("summary", {}, "Reasoning"), body));
    return new Markdown(body);
  }

  #showFigures(remark) {
    const figures = [...(this.#chunks ? this.#speed() : []), remark].filter(Boolean);
    this.#figures.replaceChildren(...figures.map((figure) => element("span", {}, figure)));
  }

  #speed() {
    // The count comes with the stream's end. Until then, a chunk is about a token.
    const [tokens, about] = this.#usage ? [this.#usage.completion_tokens, ""] : [this.#chunks, "≈"];
    const [waiting, writing] = [this.#firstAt - this.#sentAt, this.#lastAt - this.#firstAt];
    // A reply that came all at once has no pace of its own, so its wait counts too.
    const perMillisecond = writing > 50 ? (tokens - 1) / writing : tokens / (waiting + writing);
    return [
      `${about}${number(1000 * perMillisecond, 1)} tokens/s`,
      `${about}${number(tokens)} ${tokens === 1 ? "token" : "tokens"}`,
      `first in ${number(waiting / 1000, 2)} s`,
    ];
  }
}
