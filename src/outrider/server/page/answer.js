// One of the assistant's turns, as it grows.

import { copies, fromTemplate } from "./dom.js";
import { MarkdownView } from "./markdown.js";

const count = (number) => Math.round(number).toLocaleString("en");

function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

export class Answer {
  text = "";
  reasoning = "";
  model = "";
  element = fromTemplate("answer");
  #error = "";
  #decoder = new TextDecoder();
  #raw = ""; // all that the tokens spell, tags included
  #drafted = ""; // a 0 or 1 for each unit of #raw
  #numTokens = 0;
  #lastLength = 0; // of the last token
  #endLength = 0; // of the end token, once there is one
  #shown = {};
  #views = {};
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
    answer.render();
    return answer;
  }

  // What is stored. An answer in progress is too, in case the page is closed before its end.
  get record() {
    const status = this.#isBusy ? `Unfinished after ${count(this.#numTokens)} tokens` : this.#status;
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
    this.element.ariaBusy = "false";
    [this.#shown, this.#views] = [{}, {}]; // only now is it sure which tokens spell the text
    if (error?.name === "AbortError") this.#status = `Stopped after ${count(this.#numTokens)} tokens`;
    else if (error) this.#error = error.message;
    Object.assign(this.find(".error"), { hidden: !this.#error, textContent: this.#error });
  }

  render() {
    this.find("details").hidden = !this.reasoning;
    this.find(".copy").hidden = !this.text;
    setText(this.find("summary"), !this.text && this.#isBusy ? "Reasoning…" : "Reasoning");
    setText(this.find(".model"), this.model);
    setText(this.find(".stats"), this.#status);
    this.#show(".reasoning", this.reasoning, () => this.#raw.indexOf(this.reasoning));
    // A short text may also be found in the reasoning before it, or in the end token after it.
    this.#show(".text", this.text, () => this.#body.lastIndexOf(this.text));
  }

  get #isBusy() {
    return this.element.ariaBusy === "true";
  }

  get #body() {
    return this.#raw.slice(0, this.#raw.length - this.#endLength);
  }

  #show(selector, source, findStart) {
    if (source === this.#shown[selector]) return;
    this.#shown[selector] = source;
    const start = findStart();
    this.#views[selector] ??= new MarkdownView(this.find(selector));
    this.#views[selector].show(source, (at) => start >= 0 && this.#drafted[start + at] === "1");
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
