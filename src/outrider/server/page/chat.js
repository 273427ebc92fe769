// The page: which chat it shows, and the composer. The address names the chat, so each tab has its own.

import { Conversation } from "./conversation.js";
import { byId, download, fitHeight, following, onEnter, scrollToEnd } from "./dom.js";
import { takeImages } from "./images.js";
import { chooseModel } from "./settings.js";
import { showChats } from "./sidebar.js";
import { deleteChat, explain, listChats, loadChat, onChangeElsewhere } from "./store.js";

const [scroller, prompt, notice] = ["scroller", "prompt", "notice"].map(byId);
const unsafe = new Set(); // the conversations that the store does not have whole
const events = { changed, branched: (conversation) => show(conversation, "pushState") };
let current;

const addressed = () => location.hash.slice(1);
const unsafeById = (id) => [...unsafe].find((conversation) => conversation.id === id);

function changed(conversation) {
  if (conversation.isSafe) unsafe.delete(conversation);
  else unsafe.add(conversation);
  if (conversation === current && addressed() === current.address) setAddress("replaceState");
  refresh();
}

function setAddress(how) {
  current.address = current.isEmpty ? "" : current.id;
  if (current.address !== addressed()) history[how](null, "", current.address ? `#${current.id}` : location.pathname);
}

function show(conversation, how) {
  current = conversation;
  byId("turns").replaceChildren(current.element);
  scrollToEnd();
  setAddress(how);
  refresh();
}

async function refresh() {
  byId("send").hidden = current.isRunning;
  byId("stop").hidden = !current.isRunning;
  notice.hidden = !current.failure && !current.hasSplit;
  notice.firstElementChild.textContent = current.failure
    ? `This chat is not saved: ${explain(current.failure)}.`
    : "Another tab changed this chat meanwhile, so this tab's turns are saved as a chat of their own.";
  const stored = await listChats().catch(() => []); // saving says what is wrong
  showChats([...unsafe, ...stored.filter(({ id }) => !unsafeById(id))], current.id, remove);
}

// A chat from the store, ready to be shown. It is a new one if the store has none.
async function load(id) {
  const stored = id && (await loadChat(id).catch(() => null));
  return new Conversation(events, stored || {}).drawn();
}

async function openAddressed() {
  const id = addressed();
  const opened = unsafeById(id) ?? (await load(id));
  if (id !== addressed()) return;
  show(opened, "replaceState");
  if (current.model) chooseModel(current.model);
}

async function remove(id) {
  const conversation = id === current.id ? current : unsafeById(id);
  unsafe.delete(conversation);
  if (conversation === current) show(new Conversation(events), "replaceState");
  await conversation?.discard();
  await deleteChat(id).catch((error) => conversation?.revision === 0 || alert(`It is not deleted: ${error.message}`));
  for (const other of unsafe) if (other.failure) other.save();
  refresh();
}

onChangeElsewhere(async (id) => {
  for (const other of unsafe) if (other.failure && !other.isRunning) other.save(); // there may be room now
  if (id !== current.id || !current.isSafe) return refresh();
  const stored = await load(id);
  // What is being written here is kept. If both tabs go on, the second to save begins a chat of its own.
  const isIdle = id === current.id && current.isSafe && !current.element.querySelector(".editing");
  if (!isIdle || (!stored.isEmpty && stored.revision <= current.revision)) return refresh();
  const { scrollTop } = scroller;
  following(scroller, () => {
    show(stored, "replaceState");
    scroller.scrollTop = scrollTop;
  });
});

byId("composer").onsubmit = (event) => {
  event.preventDefault();
  if (current.isRunning) return;
  const [question, images] = [prompt.value, takeImages()];
  if (!question.trim() && !images.length) return;
  prompt.value = "";
  fitHeight(prompt);
  current.ask(question, images);
};
onEnter(prompt, () => byId("composer").requestSubmit());
byId("stop").onclick = () => current.stop();
byId("clear").onclick = () => {
  takeImages();
  show(new Conversation(events), "pushState");
  prompt.focus();
};
for (const button of document.querySelectorAll(".download")) {
  button.onclick = () => download("chat.jsonl", `${JSON.stringify({ messages: current.messages })}\n`);
}
window.onhashchange = openAddressed;
window.onbeforeunload = (event) => {
  for (const conversation of unsafe) if (conversation.isRunning) conversation.save();
  if ([...unsafe].some((conversation) => conversation.failure)) event.preventDefault();
};
current = new Conversation(events);
if (addressed()) openAddressed();
else show(current, "replaceState");
