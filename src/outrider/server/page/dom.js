// What every part of the page does to the document.

const COPIED_MS = 1500;

export const byId = (id) => document.getElementById(id);
export const create = (tag, properties) => Object.assign(document.createElement(tag), properties);
export const fromTemplate = (id) => byId(id).content.firstElementChild.cloneNode(true);

export function scrollToEnd() {
  byId("scroller").scrollTop = byId("scroller").scrollHeight;
}

// Changes an element of the chat, and follows the chat's end unless the reader has scrolled away from it.
export function following(element, change) {
  const scroller = byId("scroller");
  const isAtEnd = element.isConnected && scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 48;
  change();
  if (isAtEnd) scrollToEnd();
}

export function fitHeight(textarea) {
  textarea.style.height = "auto";
  textarea.style.height = `${textarea.scrollHeight}px`;
}

// Calls `send` for Enter. Shift-Enter starts a new line.
export function onEnter(textarea, send) {
  textarea.oninput = () => fitHeight(textarea);
  textarea.onkeydown = (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    send();
  };
}

// navigator.clipboard is absent where the page comes over plain HTTP from another machine.
export function copies(button, getText) {
  button.onclick = () => {
    document.oncopy = (event) => {
      event.clipboardData.setData("text/plain", getText());
      event.preventDefault();
    };
    button.textContent = document.execCommand("copy") ? "Copied" : "Not copied";
    document.oncopy = null;
    setTimeout(() => (button.textContent = "Copy"), COPIED_MS);
  };
  return button;
}

export function download(name, text) {
  const href = URL.createObjectURL(new Blob([text], { type: "application/json" }));
  create("a", { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}
