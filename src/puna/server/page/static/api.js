// The server's routes. A chat uses Ollama's, since that one leaves out the turns that do not fit and says how many.

import { loadSettings } from "./settings.js";

const OPTIONS = { temperature: "temperature", top_p: "top_p", max_tokens: "num_predict", seed: "seed" };
const REFUSALS = [400, 413]; // statuses that the same request would get again

/** It has the response's `status`, and whether that `isRefusal`. */
async function failureOf(response, key) {
  const { error } = await response.json().catch(() => ({}));
  let message = error?.message ?? error ?? `The server answered with status ${response.status}.`;
  if (response.status === 401) {
    message = key
      ? "The server refused this API key. Correct it in Settings."
      : "This server needs an API key. Enter it in Settings.";
  }
  return Object.assign(new Error(message), { status: response.status, isRefusal: REFUSALS.includes(response.status) });
}

async function request(path, body, signal) {
  const { key } = loadSettings();
  const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) };
  const wellFormed = (_, value) => (typeof value === "string" ? value.toWellFormed() : value);
  const options = { method: body ? "POST" : "GET", headers, body: JSON.stringify(body, wellFormed), signal };
  const response = await fetch(path, options).catch(() => {
    throw new Error("The server cannot be reached. Check that it is still running.");
  });
  if (!response.ok) throw await failureOf(response, key);
  return response;
}

const requestJson = async (path, body, signal) => (await request(path, body, signal)).json();

/** The objects of a stream of JSON lines, up to the one that `isLast` accepts. */
async function* stream(path, body, signal, isLast) {
  const response = await request(path, body, signal);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (;;) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) throw new Error("The connection ended before the server had finished.");
    const lines = (unfinished + value).split("\n");
    unfinished = lines.pop();
    for (const line of lines) {
      const item = JSON.parse(line);
      if (item.error) throw new Error(item.error);
      yield item;
      if (isLast(item)) return;
    }
  }
}

export const listModels = async () => (await requestJson("api/tags")).models;

/** This loads the model. Unlike its capabilities, it knows of a projector that the server was started with. */
export async function seesImages(model, signal) {
  const { modalities } = await requestJson(`props?${new URLSearchParams({ model })}`, undefined, signal);
  return modalities.vision;
}

export const pullModel = (model, signal) => stream("api/pull", { model }, signal, (item) => item.status === "success");

export const renderMarkdown = (tail) => requestJson("page/render", { tail });

export function chat(model, turns, signal) {
  const settings = loadSettings();
  const system = settings.system ? [{ role: "system", content: settings.system }] : [];
  const stated = Object.entries(OPTIONS).filter(([setting]) => settings[setting]);
  const options = Object.fromEntries(stated.map(([setting, option]) => [option, Number(settings[setting])]));
  return stream("api/chat", { model, messages: [...system, ...turns], options }, signal, (item) => item.done);
}
