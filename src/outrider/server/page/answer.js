// One of the assistant's turns, as it grows.

import { copies, following, fromTemplate } from "./dom.js";
import { MarkdownView } from "./markdown.js";

const count = (number) => Math.round(number).toLocaleString("en");

function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

export class Answer {
  text = "";
  reasoning = "";
  model = "";
  isBusy = true;
  element = fromTemplate("answer");
  #error = "";
  #decoder = new TextDecoder();
  #raw = ""; // all that the tokens spell, tags included
  #drafted = ""; // a 0 or 1 for each unit of #raw
  #numTokens = 0;
  #lastLength = 0; // of the last token
  #endLength = 0; // of the end token, once there is one
  #views = [".reasoning", ".text"].map((selector) => new MarkdownView(this.find(selector)));
  #rendering = Promise.resolve();
  #status = "";

  constructor(isTinted) {
    const toggle = this.find("[role=switch]");
    toggle.onchange = () => this.element.classList.toggle("tinted", toggle.checked);
    toggle.checked = isTinted;
    toggle.onchange();
    copies(this.find(".copy"), () => this.text);
  }

  static restore({ model, text, reasoning, status, error, raw, drafted }) {
    const answer = Object.assign(new Answer(false), { model, text, reasoning });
    [answer.#status, answer.#error, answer.#raw, answer.#drafted] = [status, error, raw, drafted];
    answer.end();
    return answer;
  }

  // What is stored. An answer in progress is too, in case the page is closed before its end.
  get record() {
    const status = this.isBusy ? `Unfinished after ${count(this.#numTokens)} tokens` : this.#status;
    const { model, text, reasoning } = this;
    return { model, text, reasoning, status, error: this.#error, raw: this.#body, drafted: this.#drafted };
  }

  find(selector) {
    return this.element.querySelector(selector);
  }

  add({ delta, tokens = [], stats, finish_reason }) {
    this.text += delta.content ?? "";
    this.reasoning += delta.reasoning_content ?? "";
    for (const token of tokens) {
      const piece = this.#decoder.decode(Uint8Array.from(token.bytes), { stream: true });
      this.#raw += piece;
      this.#drafted += (token.drafted ? "1" : "0").repeat(piece.length);
      this.#lastLength = piece.length;
      this.#numTokens++;
    }
    if (finish_reason === "stop") this.#endLength = this.#lastLength;
    this.#status = stats ? this.#summary(stats, finish_reason) : this.#numTokens ? `${count(this.#numTokens)} tokens` : "";
  }

  end(error) {
    this.isBusy = false;
    if (error?.name === "AbortError") this.#status = `Stopped after ${count(this.#numTokens)} tokens`;
    else if (error) this.#error = error.message;
    // Only now is it sure which tokens spell the text.
    this.#rendering = this.#rendering.then(() => this.#views.forEach((view) => view.forget()));
    this.#rendering = this.render().then(() => (this.element.ariaBusy = "false"));
  }

  // Resolves once the page shows what has come.
  render() {
    return (this.#rendering = this.#rendering.then(async () => {
      const { reasoning, text } = this;
      const drafted = (start) => (at) => start >= 0 && this.#drafted[start + at] === "1";
      await this.#views[0].show(reasoning, drafted(this.#raw.indexOf(reasoning)));
      // A short text may also be found in the reasoning before it, or in the end token after it.
      await this.#views[1].show(text, drafted(this.#body.lastIndexOf(text)));
      following(this.element, () => this.#showStatus());
    }));
  }

  get #body() {
    return this.#raw.slice(0, this.#raw.length - this.#endLength);
  }

  #showStatus() {
    this.find("details").hidden = !this.reasoning;
    this.find(".copy").hidden = !this.text;
    this.find(".error").hidden = !this.#error;
    setText(this.find(".error"), this.#error);
    setText(this.find("summary"), !this.text && this.isBusy ? "Reasoning…" : "Reasoning");
    setText(this.find(".model"), this.model);
    setText(this.find(".stats"), this.#status);
  }

  #summary(stats, reason) {
    return [
      this.#numTokens > 1 && stats.decode_seconds && `${count((this.#numTokens - 1) / stats.decode_seconds)} tokens/s`,
      `${count(stats.accepted_tokens)} of ${count(this.#numTokens)} drafted`,
      `${count(stats.cached_tokens)} of ${count(stats.prompt_tokens)} prompt tokens cached`,
      reason === "length" && "cut off by the limit",
    ]
      .filter(Boolean)
      .join(" · ");
  }
}
