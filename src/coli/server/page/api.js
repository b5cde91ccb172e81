// Streams from the server, with its key.

import { byId } from "./dom.js";

let asking = null;

function askForKey() {
  const dialog = byId("key");
  asking ??= new Promise((resolve) => {
    dialog.showModal();
    dialog.onclose = () => {
      sessionStorage.setItem("coli.key", dialog.querySelector("input").value);
      dialog.querySelector("form").reset();
      asking = null;
      resolve();
    };
  });
  return asking;
}

/** Each event's JSON. With a body it is a POST. It throws what the server complains of. */
export async function* events(path, signal, body) {
  let response;
  while (true) {
    const key = sessionStorage.getItem("coli.key");
    const headers = { "content-type": "application/json", ...(key && { authorization: `Bearer ${key}` }) };
    response = await fetch(path, { signal, headers, ...(body && { method: "POST", body: JSON.stringify(body) }) });
    if (response.status !== 401) break;
    await askForKey();
  }
  if (!response.ok) {
    const refusal = await response.json().catch(() => null);
    throw new Error(refusal?.error?.message ?? `The server answered with status ${response.status}.`);
  }
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "", piece; !(piece = await reader.read()).done; ) {
    const frames = (rest + piece.value).split("\n\n");
    rest = frames.pop();
    for (const frame of frames) {
      if (frame === "data: [DONE]") return;
      const content = JSON.parse(frame.slice("data: ".length));
      if (content.error) throw new Error(content.error.message);
      yield content;
    }
  }
  throw new TypeError("The stream was cut off.");
}
