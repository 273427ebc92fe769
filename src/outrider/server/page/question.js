// One of the user's turns.

import { copies, fitHeight, fromTemplate, onEnter } from "./dom.js";
import { pictures } from "./images.js";

// `resend` takes the edited text.
export function renderQuestion(text, images, resend) {
  const element = fromTemplate("question");
  const find = (selector) => element.querySelector(selector);
  const [form, editor] = [find("form"), find("textarea")];
  Object.assign(find(".question"), { textContent: text, hidden: !text.trim() });
  if (images.length) element.prepend(pictures(images));
  copies(find(".copy"), () => text);

  const setEditing = (isEditing) => {
    element.classList.toggle("editing", isEditing);
    editor.value = text;
    fitHeight(editor);
    (isEditing ? editor : find(".edit")).focus();
  };
  find(".edit").onclick = () => setEditing(true);
  find(".cancel").onclick = () => setEditing(false);
  form.onkeydown = (event) => void (event.key === "Escape" && setEditing(false));
  onEnter(editor, () => form.requestSubmit());
  form.onsubmit = (event) => {
    event.preventDefault();
    if (!editor.value.trim() && !images.length) return;
    element.classList.remove("editing");
    resend(editor.value);
  };
  return element;
}
