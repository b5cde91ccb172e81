// Follows the engine while the page can be seen, and says so when its figures stop coming.

import { askForKey, events, pause } from "./api.js";
import { byId, setText } from "./dom.js";
import { clearDials, showGauges } from "./gauges.js";
import { showMap } from "./map.js";
import { adaptSettings } from "./settings.js";
import { counted } from "./units.js";

const STATES = { loading: "Loading the model", restarting: "Restarting the engine", stopping: "Shutting down" };
// The engine reports four times a second. Without one, the server speaks every 5 s.
const [ENGINE_MILLISECONDS, SERVER_MILLISECONDS] = [4000, 12_000];
let clock = null; // of the latest figures
let watchdog = null;

function showState(text, ready = false) {
  setText(byId("state"), text);
  byId("state").classList.toggle("ready", ready);
  byId("engine").classList.toggle("stale", !ready);
  setText(byId("stale"), ready ? "" : `${text}. Nothing here is live.`);
  if (!ready) clearDials();
}

function expectNothing() {
  clearTimeout(watchdog);
  watchdog = null;
}

function expectNews(milliseconds) {
  expectNothing();
  watchdog = setTimeout(() => showState("coli is not responding"), milliseconds);
}

function show(news) {
  byId("enter-key").hidden = true;
  if (news.state !== "ready") {
    expectNews(SERVER_MILLISECONDS);
    return showState(STATES[news.state]);
  }
  // The server repeats the last figures of an engine that is frozen.
  if (news.clock === clock) return watchdog ?? expectNews(ENGINE_MILLISECONDS);
  clock = news.clock;
  expectNews(ENGINE_MILLISECONDS);
  const { model, synthetic, precision, experts, ctx, threads } = news.about;
  showState(synthetic ? `${model} (synthetic model)` : model, true);
  setText(byId("about"), `${precision} · context of ${counted(ctx, "token")} · ${counted(threads, "thread")}`);
  for (const part of document.querySelectorAll(".of-experts")) part.hidden = !experts;
  adaptSettings(news.about);
  if (news.memory) showGauges(news);
  if (news.map) showMap(news.map);
}

function showFailure(error) {
  expectNothing();
  byId("enter-key").hidden = error.status !== 401;
  showState(error.status === 401 ? "The server needs its key" : "No connection to coli");
}

/** A browser has six connections to a server, so a hidden tab gives its own back. */
export async function followEngine() {
  byId("enter-key").onclick = askForKey;
  document.addEventListener("visibilitychange", () => {
    if (document.hidden) expectNothing();
    else if (byId("state").matches(".ready")) expectNews(ENGINE_MILLISECONDS);
  });
  while (true) {
    try {
      if (!document.hidden) {
        for await (const news of events("live")) {
          if (document.hidden) break;
          show(news);
        }
      }
    } catch (error) {
      showFailure(error);
      if (error.status === 401) await new Promise((resolve) => byId("key").addEventListener("close", resolve, { once: true }));
    }
    await pause(1000);
  }
}
