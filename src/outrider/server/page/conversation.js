// One chat: its turns, the answer in progress, and its copy in the store. It goes on while another is shown.

import { Answer } from "./answer.js";
import { streamChat } from "./api.js";
import { byId, create, scrollToEnd } from "./dom.js";
import { renderQuestion } from "./question.js";
import { apiKey, chosenModel, modelsListed, requestFields, systemMessages } from "./settings.js";
import { Conflict, saveChat } from "./store.js";

// The browser may share its cores with the model, so a long answer is drawn less often.
const [LEAST_PAUSE_MS, MOST_PAUSE_MS, PAUSE_PER_DRAWING] = [60, 2000, 5];
const SAVE_MS = 2000; // of an answer in progress
const TITLE_LENGTH = 80;

const newId = () => crypto.getRandomValues(new BigUint64Array(1))[0].toString(36);

async function keepDrawing(answer) {
  while (answer.isBusy) {
    const began = performance.now();
    await answer.render();
    const pause = Math.max(LEAST_PAUSE_MS, Math.min(PAUSE_PER_DRAWING * (performance.now() - began), MOST_PAUSE_MS));
    await new Promise((resolve) => setTimeout(resolve, pause));
  }
}

export class Conversation {
  id = newId();
  revision = 0; // of its copy in the store
  updated = 0;
  address = ""; // the id that the page's address last gave it
  element = create("div", { className: "turns" });
  failure = null; // why the last save failed
  hasSplit = false; // whether it took a new id, as another tab had changed the chat
  #exchanges = []; // each has a question, its images, their element and an Answer
  #running = null; // the AbortController of the answer in progress
  #saving = Promise.resolve();
  #numSaves = 0; // in progress
  #isDeleted = false;
  #events;

  // `events` has `changed(conversation)`, and `branched(conversation)` for a new one that an edit has made.
  constructor(events, { exchanges = [], id = this.id, revision = 0, updated = 0 } = {}) {
    Object.assign(this, { id, revision, updated });
    this.#events = events;
    for (const { question, images, answer } of exchanges) {
      this.#addQuestion(question, images);
      this.#setAnswer(Answer.restore(answer));
    }
  }

  get isEmpty() {
    return !this.#exchanges.length;
  }

  get isRunning() {
    return Boolean(this.#running);
  }

  // Whether the store has all of it.
  get isSafe() {
    return !this.#running && !this.#numSaves && !this.failure;
  }

  get title() {
    return [...this.#exchanges[0].question.trim().slice(0, 2 * TITLE_LENGTH)].slice(0, TITLE_LENGTH).join("") || "Image";
  }

  get model() {
    return this.#exchanges.at(-1)?.answer.model;
  }

  // As the API takes them. A turn with no answer failed, and may have been why, so only the last is sent again.
  get messages() {
    const turns = this.#exchanges.flatMap(({ question, images, answer }, index, all) => {
      const parts = images.map((url) => ({ type: "image_url", image_url: { url } }));
      const asked = { role: "user", content: parts.length ? [...parts, { type: "text", text: question }] : question };
      if (!answer.text && !answer.reasoning) return index === all.length - 1 ? [asked] : [];
      return [asked, { role: "assistant", content: answer.text, reasoning_content: answer.reasoning }];
    });
    return [...systemMessages(), ...turns];
  }

  // Resolves once its answers are drawn.
  async drawn() {
    await Promise.all(this.#exchanges.map(({ answer }) => answer.render()));
    return this;
  }

  ask(question, images) {
    this.#addQuestion(question, images);
    this.#answerLast();
  }

  stop() {
    this.#running?.abort();
  }

  // Ends it, and waits until it has stopped writing to the store.
  async discard() {
    this.#isDeleted = true;
    this.stop();
    await this.#saving;
  }

  save() {
    this.#numSaves++;
    this.#saving = this.#saving.then(async () => {
      this.failure = await this.#write().then(() => null, (error) => error ?? new Error());
      this.#numSaves--;
      if (!this.#isDeleted) this.#events.changed(this);
    });
  }

  async #write() {
    if (this.#isDeleted) return;
    this.updated = Date.now();
    try {
      const { id, title, updated } = this;
      await saveChat({ id, title, updated, revision: this.revision + 1 }, this.#records());
      this.revision++;
    } catch (error) {
      if (!(error instanceof Conflict)) throw error;
      Object.assign(this, { id: newId(), revision: 0, hasSplit: true });
      await this.#write();
    }
  }

  #records() {
    return this.#exchanges.map(({ question, images, answer }) => ({ question, images, answer: answer.record }));
  }

  #addQuestion(question, images) {
    const index = this.#exchanges.length;
    const element = renderQuestion(question, images, (text) => this.#resend(index, text));
    this.#exchanges.push({ question, images, element });
    this.element.append(element);
  }

  #setAnswer(answer) {
    const exchange = this.#exchanges.at(-1);
    exchange.answer?.element.remove();
    exchange.answer = answer;
    answer.find(".regenerate").onclick = () => this.#answerLast();
    this.element.append(answer.element);
  }

  // The last question is replaced. An earlier one begins a new chat, so that the turns after it are not lost.
  #resend(index, text) {
    const { images, element, answer } = this.#exchanges[index];
    if (index < this.#exchanges.length - 1) {
      const branch = new Conversation(this.#events, { exchanges: this.#records().slice(0, index) });
      branch.ask(text, images);
      return this.#events.branched(branch);
    }
    this.#exchanges.pop();
    element.remove();
    answer.element.remove();
    this.ask(text, images);
  }

  async #answerLast() {
    this.stop();
    const running = (this.#running = new AbortController());
    const isTinted = [...this.element.querySelectorAll("[role=switch]")].at(-1)?.checked ?? false;
    const answer = new Answer(isTinted);
    this.#setAnswer(answer);
    this.save();
    this.#events.changed(this);
    if (this.element.isConnected) scrollToEnd();
    byId("prompt").focus();

    keepDrawing(answer);
    let hasNews = false;
    const saveNews = () => {
      if (!hasNews || this.#numSaves) return;
      hasNews = false;
      this.save();
    };
    const timer = setInterval(saveNews, SAVE_MS);
    try {
      await modelsListed;
      answer.model = chosenModel();
      const request = { ...requestFields(), messages: this.messages };
      for await (const choice of streamChat(request, apiKey(), running.signal)) {
        answer.add(choice);
        hasNews ||= Boolean(choice.tokens);
      }
      answer.end();
    } catch (error) {
      answer.end(error);
    }
    clearInterval(timer);
    if (this.#running === running) this.#running = null;
    this.save();
    if (!this.#isDeleted) this.#events.changed(this);
  }
}
