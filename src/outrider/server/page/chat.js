import { Answer } from "./answer.js";
import { servedModel, streamChat } from "./api.js";
import { allowImages, pictures, takeImages } from "./images.js";

const REDRAW_MS = 60; // the browser may share its cores with the model

const byId = (id) => document.getElementById(id);
const [turns, scroller, prompt, settings] = ["turns", "scroller", "prompt", "settings"].map(byId);
const exchanges = []; // each has a question, its images and an Answer
let running = null; // the AbortController of the answer in progress

function request() {
  const { system, temperature, max_tokens, seed, reasoning } = settings.elements;
  const messages = system.value.trim() ? [{ role: "system", content: system.value }] : [];
  for (const exchange of exchanges) {
    const { question, images, answer } = exchange;
    const isLast = exchange === exchanges.at(-1);
    if (!isLast && !answer.text && !answer.reasoning) continue; // it failed, and may have been why
    const parts = images.map((url) => ({ type: "image_url", image_url: { url } }));
    messages.push({ role: "user", content: parts.length ? [...parts, { type: "text", text: question }] : question });
    if (!isLast) messages.push({ role: "assistant", content: answer.text, reasoning_content: answer.reasoning });
  }
  const numbers = [temperature, max_tokens, seed].filter((input) => input.value);
  return {
    messages,
    ...Object.fromEntries(numbers.map((input) => [input.name, input.valueAsNumber])),
    ...(reasoning.value && { chat_template_kwargs: { enable_thinking: reasoning.value === "on" } }),
  };
}

// Follows the end of the chat, unless the reader has scrolled away from it.
function redraw(answer) {
  const isAtEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 48;
  answer.render();
  if (isAtEnd) scroller.scrollTop = scroller.scrollHeight;
}

function setRunning(controller) {
  running = controller;
  byId("send").hidden = Boolean(controller);
  byId("stop").hidden = !controller;
}

async function answerLast() {
  const exchange = exchanges.at(-1);
  const answer = new Answer([...turns.querySelectorAll("[role=switch]")].at(-1)?.checked ?? false);
  exchange.answer?.element.remove();
  exchange.answer = answer;
  answer.find(".regenerate").onclick = answerLast;
  turns.append(answer.element);
  scroller.scrollTop = scroller.scrollHeight;
  prompt.focus();

  setRunning(new AbortController());
  const timer = setInterval(redraw, REDRAW_MS, answer);
  try {
    for await (const choice of streamChat(request(), settings.elements.key.value, running.signal)) answer.add(choice);
    answer.end();
  } catch (error) {
    answer.end(error);
  }
  clearInterval(timer);
  redraw(answer);
  setRunning(null);
}

function fitPrompt() {
  prompt.style.height = "auto";
  prompt.style.height = `${prompt.scrollHeight}px`;
}

async function showModel() {
  try {
    const model = await servedModel(settings.elements.key.value);
    byId("model").textContent = model.id;
    allowImages(model.input_modalities.includes("image"));
  } catch (error) {
    byId("model").textContent = error.message;
  }
}

byId("composer").onsubmit = (event) => {
  event.preventDefault();
  if (running) return;
  const [question, images] = [prompt.value, takeImages()];
  if (!question.trim() && !images.length) return;
  exchanges.push({ question, images });
  if (images.length) turns.append(pictures(images));
  const bubble = Object.assign(document.createElement("div"), { className: "question", textContent: question });
  if (question.trim()) turns.append(bubble);
  prompt.value = "";
  fitPrompt();
  answerLast();
};
prompt.oninput = fitPrompt;
prompt.onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  byId("composer").requestSubmit();
};
byId("stop").onclick = () => running?.abort();
byId("clear").onclick = () => {
  running?.abort();
  exchanges.length = 0;
  takeImages();
  turns.replaceChildren();
  prompt.focus();
};
settings.onsubmit = (event) => event.preventDefault();
settings.elements.key.onchange = showModel;
showModel();
