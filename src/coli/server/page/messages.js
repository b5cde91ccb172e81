// How a message looks.

import { button, copyButton, make, submitOnEnter } from "./dom.js";
import { showMarkdown } from "./markdown.js";
import { count, duration, figure } from "./units.js";

const ENDINGS = { length: "Cut off at the limit", stopped: "Stopped" };

export function questionView(message, onEdited) {
  const edit = button("Edit", () => {
    const field = make("textarea", { value: message.content, rows: 4, required: true, ariaLabel: "Edited message" });
    const cancel = () => {
      view.replaceChildren(...shown);
      edit.focus();
    };
    const form = make("form", {}, field, button("Cancel", cancel), make("button", { className: "primary" }, "Ask again"));
    form.onsubmit = (event) => {
      event.preventDefault();
      onEdited(field.value);
    };
    form.onkeydown = (event) => event.key === "Escape" && (event.stopPropagation(), cancel());
    submitOnEnter(field);
    view.replaceChildren(form);
    field.focus();
  });
  const shown = [make("div", { className: "said", dir: "auto" }, message.content), make("footer", {}, edit)];
  const view = make("article", { className: "user", ariaLabel: "You" }, ...shown);
  return view;
}

/** Its `update` takes the prompt's progress while the answer runs, and null once it has ended. */
export function answerView(message, onRetry) {
  const [bar, label, title, thought, figures] = ["progress", "span", "summary", "div", "span"].map((tag) => make(tag));
  const waiting = make("label", { className: "waiting" }, label, bar);
  const reasoning = make("details", {}, title, thought);
  const said = make("div", { className: "said", dir: "auto" });
  const failure = make("p", { className: "failure" });
  const footer = make("footer", {}, figures, copyButton(() => message.content), button("Retry", onRetry));
  const view = make("article", { className: "assistant", ariaLabel: "Model" }, waiting, reasoning, said, failure, footer);

  view.update = (progress) => {
    view.ariaBusy = footer.hidden = Boolean(progress);
    waiting.hidden = !progress || Boolean(message.content || message.reasoning);
    if (!waiting.hidden) label.textContent = describe(progress, bar);
    reasoning.hidden = !message.reasoning;
    title.textContent = progress && !message.content ? "Thinking…" : "Reasoning";
    thought.append((message.reasoning ?? "").slice(thought.textContent.length));
    showMarkdown(said, message.content);
    Object.assign(failure, { textContent: message.error ?? "", hidden: !message.error });
    const speed = message.speed && `${figure(message.speed)} tok/s`;
    const parts = [ENDINGS[message.ending], message.tokens && `${count(message.tokens)} tokens`, speed];
    figures.textContent = parts.filter(Boolean).join(" · ");
  };
  view.update(null);
  return view;
}

function describe({ total, cached, processed, seconds_left }, bar) {
  if (!total) return "Waiting for a slot";
  bar.value = (processed - cached) / (total - cached);
  const left = seconds_left === null ? "" : `, about ${duration(seconds_left)} left`;
  return `Reading the prompt: ${count(processed)} of ${count(total)} tokens${left}`;
}
