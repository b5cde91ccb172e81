// What the browser keeps: an entry for each conversation, so that tabs don't overwrite each other's.

import { notify } from "./dom.js";

const FORMAT_VERSION = 1;
const PREFIX = "coli.chat.";

export function read(key) {
  try {
    const entry = JSON.parse(localStorage.getItem(key));
    return entry?.format_version === FORMAT_VERSION ? entry : null;
  } catch {
    return null;
  }
}

export function write(key, entry) {
  try {
    localStorage.setItem(key, JSON.stringify({ ...entry, format_version: FORMAT_VERSION }));
  } catch {
    notify("The browser has no room to keep this. Delete some chats.");
  }
}

export function newChat(messages = []) {
  return { id: crypto.getRandomValues(new Uint32Array(2)).join("-"), messages };
}

export const readChat = (id) => read(PREFIX + id);
export const deleteChat = (id) => localStorage.removeItem(PREFIX + id);

/** If another tab has changed it meanwhile, both versions are kept. */
export function saveChat(chat) {
  const kept = readChat(chat.id);
  if (kept && kept.changed !== chat.changed) chat.id = newChat().id;
  chat.changed = Date.now();
  write(PREFIX + chat.id, chat);
}

export function allChats() {
  const chats = Object.keys(localStorage).filter((key) => key.startsWith(PREFIX)).map(read);
  return chats.filter((chat) => chat?.messages?.length).sort((a, b) => b.changed - a.changed);
}
