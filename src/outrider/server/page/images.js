// The images that wait to be sent. They are pasted, dropped or chosen.

import { byId, create } from "./dom.js";

const [attached, refusal, files, attach] = ["attached", "refusal", "files", "attach"].map(byId);
let isAllowed = true; // until the server says otherwise
let adding = Promise.resolve(); // keeps the images in their order

export function allowImages(allowed) {
  isAllowed = allowed;
  attach.hidden = !allowed;
}

// The data URLs of the waiting images, which then wait no more.
export function takeImages() {
  const urls = [...attached.querySelectorAll("img")].map((image) => image.src);
  attached.replaceChildren();
  refusal.hidden = true;
  return urls;
}

export function pictures(urls) {
  const row = create("div", { className: "pictures" });
  row.append(...urls.map((src, index) => create("img", { src, alt: `Image ${index + 1}` })));
  return row;
}

// It names no media type, as a browser goes by the file's name, which may be wrong. The server goes by the data.
function dataUrl(file) {
  return new Promise((resolve, reject) => {
    const reader = Object.assign(new FileReader(), { onload: () => resolve(reader.result), onerror: reject });
    reader.readAsDataURL(file.slice(0, file.size, "application/octet-stream"));
  });
}

async function add(file) {
  try {
    const image = create("img", { alt: "", src: await dataUrl(file) });
    await new Promise((onload, onerror) => Object.assign(image, { onload, onerror }));
    const button = create("button", { type: "button", title: `Remove ${file.name}`, ariaLabel: `Remove ${file.name}` });
    button.onclick = () => button.remove();
    button.append(image);
    attached.append(button);
  } catch {
    refuse(`${file.name} is not a PNG, JPEG, WebP or GIF image.`);
  }
}

function refuse(textContent) {
  Object.assign(refusal, { textContent, hidden: false });
}

function addAll(list) {
  refusal.hidden = true;
  if (!isAllowed) return refuse("This model cannot see images.");
  for (const file of list) adding = adding.then(() => add(file));
  byId("prompt").focus();
}

attach.onclick = () => files.click();
files.onchange = () => {
  addAll(files.files);
  files.value = ""; // or the same file could not be chosen again
};
document.onpaste = (event) => {
  const { files, types } = event.clipboardData;
  // A word processor or spreadsheet puts a picture of the copied text beside it.
  if (!files.length || (types.includes("text/plain") && types.includes("text/html"))) return;
  event.preventDefault();
  addAll(files);
};
document.ondragover = (event) => {
  if (!event.dataTransfer.types.includes("Files")) return;
  event.preventDefault();
  document.body.classList.add("dropping");
};
document.ondragleave = () => document.body.classList.remove("dropping");
document.ondrop = (event) => {
  document.body.classList.remove("dropping");
  if (!event.dataTransfer.files.length) return;
  event.preventDefault();
  addAll(event.dataTransfer.files);
};
