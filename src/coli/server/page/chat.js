// The conversation on the screen: asking, stopping, retrying, editing, and going to another.

import { events } from "./api.js";
import { button, byId, make, notify, submitOnEnter } from "./dom.js";
import { answerView, questionView } from "./messages.js";
import { requestFor } from "./settings.js";
import { allChats, deleteChat, newChat, readChat, saveChat } from "./store.js";

const [draft, scroller, list] = ["draft", "scroller", "messages"].map(byId);
let chat = readChat(location.hash.slice(1)) ?? newChat();
let running = null; // the answer that is being written: how to stop it, and a promise of its end

function show() {
  byId("welcome").hidden = chat.messages.length > 0;
  list.replaceChildren(
    ...chat.messages.map((message, index) =>
      message.role === "user"
        ? questionView(message, (content) => ask(index, { role: "user", content }))
        : answerView(message, () => ask(index)),
    ),
  );
  scroller.scrollTop = scroller.scrollHeight;
}

function save() {
  saveChat(chat);
  history.replaceState(null, "", `#${chat.id}`);
}

async function stop() {
  running?.stopper.abort();
  await running?.ended;
}

/** Answer anew after so many messages. If later questions would be lost, that happens in a copy. */
async function ask(kept, ...question) {
  await stop();
  notify("");
  const answer = { role: "assistant", content: "", ending: "stopped" };
  const messages = [...chat.messages.slice(0, kept), ...question, answer];
  chat = chat.messages.length > messages.length ? newChat(messages) : { ...chat, messages };
  save();
  show();
  const stopper = new AbortController();
  running = { stopper, ended: write(answer, list.lastChild, stopper.signal) };
  showControls();
}

async function write(answer, view, signal) {
  let [progress, frame, saved] = [{}, 0, 0];
  const redraw = () => {
    const follows = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 60;
    view.update(progress);
    if (follows) scroller.scrollTop = scroller.scrollHeight;
    frame = 0;
  };
  redraw();
  try {
    for await (const chunk of events("v1/chat/completions", signal, requestFor(chat.messages))) {
      progress = chunk.prompt_progress ?? progress;
      absorb(answer, chunk);
      frame ||= requestAnimationFrame(redraw);
      if (Date.now() - saved > 2000) {
        saved = Date.now();
        save();
      }
    }
  } catch (error) {
    const lost = "The connection was lost. Check that coli is running, and retry.";
    if (!signal.aborted) answer.error = error instanceof TypeError ? lost : error.message;
  }
  running = progress = null;
  redraw();
  save();
  showControls();
}

function absorb(answer, { choices: [choice], usage, timings }) {
  answer.content += choice?.delta.content ?? "";
  if (choice?.delta.reasoning_content) answer.reasoning = (answer.reasoning ?? "") + choice.delta.reasoning_content;
  if (choice?.finish_reason) answer.ending = choice.finish_reason;
  if (usage) Object.assign(answer, { tokens: usage.completion_tokens, speed: timings.predicted_per_second });
}

function showControls() {
  const loses = [byId("send"), byId("stop"), document.body].includes(document.activeElement);
  byId("send").hidden = Boolean(running);
  byId("stop").hidden = !running;
  if (loses && matchMedia("(hover: hover)").matches) draft.focus();
}

async function open(other) {
  if (running && !confirm("Leaving this chat stops its answer. Leave it?")) return;
  await stop();
  chat = (other.id === chat.id && readChat(chat.id)) || other;
  history.replaceState(null, "", `#${chat.id}`);
  byId("chats").close();
  show();
  draft.focus();
}

function listChats() {
  const entries = allChats().map((each) => {
    const title = each.messages[0].content.slice(0, 100);
    const entry = button(title, () => open(each));
    entry.ariaCurrent = each.id === chat.id ? "true" : null;
    const remove = button("Delete", async () => {
      if (!confirm(`Delete "${title}"?`)) return;
      if (each.id === chat.id) {
        await stop();
        chat = newChat();
        show();
      }
      deleteChat(each.id);
      listChats();
    });
    return make("li", {}, entry, remove);
  });
  byId("chat-list").replaceChildren(...entries);
}

function fitDraft() {
  draft.style.height = "auto";
  draft.style.height = `${draft.scrollHeight}px`;
}

byId("composer").onsubmit = (event) => {
  event.preventDefault();
  if (running || !draft.value.trim()) return;
  ask(chat.messages.length, { role: "user", content: draft.value });
  draft.value = "";
  fitDraft();
};
draft.oninput = fitDraft;
submitOnEnter(draft);
byId("stop").onclick = stop;
byId("new-chat").onclick = () => open(newChat());
byId("open-chats").onclick = () => {
  listChats();
  byId("chats").showModal();
};
addEventListener("keydown", (event) => event.key === "Escape" && !document.querySelector("dialog[open]") && stop());
addEventListener("pagehide", () => running && save());
show();
