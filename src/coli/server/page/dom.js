// Making elements. Strings become text, never markup.

export const byId = (id) => document.getElementById(id);

export function make(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

export const button = (label, onclick) => make("button", { type: "button", onclick }, label);

export function copyButton(text) {
  const element = button("Copy", async () => {
    await navigator.clipboard.writeText(text());
    element.textContent = "Copied";
    setTimeout(() => (element.textContent = "Copy"), 1500);
  });
  element.hidden = !navigator.clipboard; // browsers give it only to localhost and HTTPS
  return element;
}

export function notify(text) {
  Object.assign(byId("notice"), { textContent: text, hidden: !text });
}

export function submitOnEnter(field) {
  field.addEventListener("keydown", (event) => {
    const hasKeyboard = matchMedia("(hover: hover)").matches || !matchMedia("(pointer: coarse)").matches;
    if (event.key === "Enter" && !event.shiftKey && !event.isComposing && hasKeyboard) {
      event.preventDefault();
      field.form.requestSubmit();
    }
  });
}
