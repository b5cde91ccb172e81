// Starts the chat, and follows the engine while the page can be seen.

import { events } from "./api.js";
import "./chat.js";
import { byId } from "./dom.js";
import { showGauges } from "./gauges.js";
import { showMap } from "./map.js";
import { adaptSettings } from "./settings.js";
import { count } from "./units.js";

const STATES = { loading: "Loading the model", restarting: "Restarting the engine", stopping: "Shutting down" };

function showState(text, ready = false) {
  const state = byId("state");
  if (state.textContent !== text) state.textContent = text;
  state.classList.toggle("ready", ready);
}

function show(news) {
  if (news.state !== "ready") return showState(STATES[news.state]);
  const { model, synthetic, precision, ctx, threads } = news.about;
  showState(synthetic ? `${model} (synthetic model)` : model, true);
  byId("about").textContent = `${precision} · context of ${count(ctx)} tokens · ${threads} threads`;
  adaptSettings(news.about);
  if (news.memory) showGauges(news);
  if (news.map) showMap(news.map);
}

/** A browser has six connections to a server, so a hidden tab gives its own back. */
async function follow() {
  const stopper = new AbortController();
  document.addEventListener("visibilitychange", () => stopper.abort(), { once: true });
  while (!stopper.signal.aborted && !document.hidden) {
    try {
      for await (const news of events("live", stopper.signal)) show(news);
    } catch {
      if (!stopper.signal.aborted) showState("No connection to coli");
    }
    await new Promise((resolve) => setTimeout(resolve, 1000));
  }
}

function switchView(view) {
  document.body.dataset.view = view;
  byId("switch-view").ariaPressed = view === "engine";
}

byId("switch-view").onclick = () => switchView(document.body.dataset.view === "chat" ? "engine" : "chat");
for (const id of ["new-chat", "open-chats"]) byId(id).addEventListener("click", () => switchView("chat"));
document.addEventListener("visibilitychange", follow);
follow();
