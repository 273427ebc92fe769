// One of the assistant's turns, as it grows.

import { renderMarkdown } from "./markdown.js";

const count = (number) => Math.round(number).toLocaleString("en");

function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

export class Answer {
  text = "";
  reasoning = "";
  element = document.querySelector("#answer").content.firstElementChild.cloneNode(true);
  #decoder = new TextDecoder();
  #raw = ""; // all that the tokens spell, tags included
  #drafted = []; // for each unit of #raw
  #numTokens = 0;
  #lastLength = 0; // of the last token
  #endLength = 0; // of the end token, once there is one
  #shown = {};
  #status = "";

  constructor(isTinted) {
    const toggle = this.find("[role=switch]");
    toggle.onchange = () => this.element.classList.toggle("tinted", toggle.checked);
    toggle.checked = isTinted;
    toggle.onchange();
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
      this.#drafted.push(...Array(piece.length).fill(token.drafted));
      this.#lastLength = piece.length;
      this.#numTokens++;
    }
    if (finish_reason === "stop") this.#endLength = this.#lastLength;
    this.#status = stats ? this.#summary(stats, finish_reason) : this.#numTokens ? `${count(this.#numTokens)} tokens` : "";
  }

  end(error) {
    this.element.ariaBusy = "false";
    this.#shown = {};
    if (error?.name === "AbortError") this.#status = `Stopped after ${count(this.#numTokens)} tokens`;
    else if (error) Object.assign(this.find(".error"), { hidden: false, textContent: error.message });
  }

  render() {
    this.find("details").hidden = !this.reasoning;
    const isReasoning = !this.text && this.element.ariaBusy === "true";
    setText(this.find("summary"), isReasoning ? "Reasoning…" : "Reasoning");
    setText(this.find(".stats"), this.#status);
    this.#show(".reasoning", this.reasoning, () => this.#raw.indexOf(this.reasoning));
    // A short text may also be found in the reasoning before it, or in the end token after it.
    const beforeEnd = () => this.#raw.slice(0, this.#raw.length - this.#endLength);
    this.#show(".text", this.text, () => beforeEnd().lastIndexOf(this.text));
  }

  #show(selector, source, findStart) {
    if (source === this.#shown[selector]) return;
    this.#shown[selector] = source;
    const start = findStart();
    const write = (parent, text, at) => {
      const isDrafted = (index) => start >= 0 && this.#drafted[start + at + index];
      for (let first = 0, end = 0; first < text.length; first = end) {
        while (end < text.length && isDrafted(end) === isDrafted(first)) end++;
        const run = text.slice(first, end);
        const tinted = () => Object.assign(document.createElement("span"), { className: "drafted", textContent: run });
        parent.append(isDrafted(first) ? tinted() : run);
      }
    };
    this.find(selector).replaceChildren(renderMarkdown(source, write));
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
