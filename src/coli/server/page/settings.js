// The settings dialog. Its fields are named after those of a request.

import { byId } from "./dom.js";
import { read, write } from "./store.js";

const form = byId("settings-form");
const fields = [...form.querySelectorAll("[name]")];
const kept = read("coli.settings") ?? {};
for (const field of fields) field.value = kept[field.name] ?? "";

function applyTheme() {
  document.documentElement.dataset.theme = form.elements.theme.value;
}
applyTheme();

form.addEventListener("input", () => {
  write("coli.settings", Object.fromEntries(fields.map((field) => [field.name, field.value])));
  applyTheme();
});
byId("open-settings").onclick = () => byId("settings").showModal();

export function adaptSettings(about) {
  for (const field of form.querySelectorAll("input")) field.placeholder = about.sampling[field.name] ?? "";
  form.elements.reasoning_effort.disabled = !about.reasons;
  for (const option of form.elements.reasoning_effort.options) {
    option.hidden = !["", "none", ...about.efforts].includes(option.value) && !option.selected;
  }
}

export function requestFor(messages) {
  const { system, theme, ...options } = Object.fromEntries(
    fields
      .filter((field) => field.value && !field.disabled)
      .map((field) => [field.name, field.type === "number" ? field.valueAsNumber : field.value]),
  );
  const said = messages
    .filter((message) => message.content || message.reasoning)
    .map(({ role, content, reasoning }) => ({ role, content, reasoning_content: reasoning }));
  return {
    ...options,
    messages: system ? [{ role: "system", content: system }, ...said] : said,
    stream: true,
    stream_options: { include_usage: true },
    return_progress: true,
  };
}
