// The settings and the choice of a model, which last between visits. The API key lasts only as long as its tab.

import { servedModels } from "./api.js";
import { byId } from "./dom.js";
import { allowImages } from "./images.js";

const ITEM = "outrider-settings-1";
const [form, picker] = ["settings", "model"].map(byId);
const { system, temperature, max_tokens, seed, reasoning, key } = form.elements;
const kept = [system, temperature, max_tokens, seed, reasoning];
let models = [];
let wanted = ""; // the model that was last chosen, which the server may not have

// A browser may forbid storage, which the chat's own notice then says.
function attempt(work) {
  try {
    work();
  } catch {}
}

function remember() {
  attempt(() => (sessionStorage[ITEM] = key.value));
  const values = Object.fromEntries(kept.map((input) => [input.name, input.value]));
  attempt(() => (localStorage[ITEM] = JSON.stringify({ ...values, model: wanted })));
}

export const apiKey = () => key.value;
export const chosenModel = () => picker.value;
export const systemMessages = () => (system.value.trim() ? [{ role: "system", content: system.value }] : []);

export function requestFields() {
  const numbers = [temperature, max_tokens, seed].filter((input) => input.value);
  return {
    ...(picker.value && { model: picker.value }),
    ...Object.fromEntries(numbers.map((input) => [input.name, input.valueAsNumber])),
    ...(reasoning.value && { chat_template_kwargs: { enable_thinking: reasoning.value === "on" } }),
  };
}

export function chooseModel(name) {
  wanted = name;
  if (models.some((model) => model.id === name)) picker.value = name;
  const model = models.find((model) => model.id === picker.value);
  if (model) allowImages(model.input_modalities.includes("image"));
}

async function listModels() {
  let problem = "No model here can chat";
  try {
    models = (await servedModels(key.value)).filter((model) => model.capabilities?.includes("completion") ?? true);
  } catch (error) {
    problem = error.message;
  }
  const options = models.length ? models.map(({ id }) => new Option(id, id)) : [new Option(problem, "")];
  const texts = (list) => JSON.stringify([...list].map((option) => option.text));
  if (texts(options) !== texts(picker.options)) picker.replaceChildren(...options); // or an open list would close
  picker.disabled = models.length < 2;
  document.body.classList.toggle("several-models", models.length > 1);
  chooseModel(wanted);
}

attempt(() => {
  key.value = sessionStorage[ITEM] ?? "";
  const values = JSON.parse(localStorage[ITEM]);
  for (const input of kept) input.value = values[input.name] ?? "";
  wanted = values.model;
});
form.onsubmit = (event) => event.preventDefault();
form.oninput = remember;
picker.onchange = () => {
  chooseModel(picker.value);
  remember();
};
key.onchange = window.onfocus = listModels; // a model may have been pulled meanwhile
export const modelsListed = listModels();
