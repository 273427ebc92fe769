// The list of chats.

import { byId, fromTemplate } from "./dom.js";

const [sidebar, list] = ["sidebar", "chats"].map(byId);
let shown = "";

// Each chat has an id, a title and the time it was `updated`. `remove` takes an id.
export function showChats(chats, currentId, remove) {
  const rows = chats.toSorted((a, b) => b.updated - a.updated).map(({ id, title, failure }) => [id, title, !!failure]);
  const wanted = JSON.stringify([rows, currentId]);
  if (wanted === shown) return; // an answer in progress is saved again and again
  shown = wanted;
  list.replaceChildren(
    ...rows.map(([id, title, isUnsaved]) => {
      const row = fromTemplate("entry");
      const ariaCurrent = id === currentId ? "page" : null;
      Object.assign(row.querySelector("a"), { href: `#${id}`, textContent: title, title, ariaCurrent });
      row.querySelector("small").hidden = !isUnsaved;
      const onclick = () => confirm(`Delete the chat "${title}"?`) && remove(id);
      Object.assign(row.querySelector("button"), { ariaLabel: `Delete ${title}`, onclick });
      return row;
    }),
  );
}

// A narrow window shows the list only on demand, over the chat.
function setOpen(isOpen) {
  byId("toggle").ariaExpanded = String(sidebar.classList.toggle("open", isOpen));
}

byId("toggle").onclick = () => setOpen(!sidebar.classList.contains("open"));
document.onclick = (event) => void (event.target.closest("#toggle, #sidebar button") || setOpen(false));
