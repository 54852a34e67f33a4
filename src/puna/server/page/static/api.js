// The server's OpenAI routes.

const NUMBERS = ["temperature", "top_p", "max_tokens", "seed"];

async function request(path, key, options = {}) {
  const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) };
  const response = await fetch(path, { headers, ...options }).catch(() => {
    throw new Error("The server cannot be reached. Check that it is still running.");
  });
  if (response.ok) return response;
  if (response.status === 401) throw new Error("This server needs a valid API key. Enter it in Settings.");
  const body = await response.json().catch(() => ({}));
  throw new Error(body.error?.message ?? `The server answered with status ${response.status}.`);
}

export async function listModels(key) {
  const { data } = await (await request("v1/models", key)).json();
  return data.map((model) => model.id);
}

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (;;) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) throw new Error("The connection ended before the reply did.");
    const lines = (unfinished + value).split("\n");
    unfinished = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data:"))) {
      if (line.slice(5).trim() === "[DONE]") return;
      yield JSON.parse(line.slice(5));
    }
  }
}

function message({ role, content, images = [] }) {
  const parts = images.map((url) => ({ type: "image_url", image_url: { url } }));
  return { role, content: parts.length ? [...parts, { type: "text", text: content }] : content };
}

/** Stream an answer to `history` into `reply`, calling `changed` as it grows. */
export async function complete(reply, history, settings, signal, changed) {
  const system = settings.system ? [{ role: "system", content: settings.system }] : [];
  const body = {
    model: reply.model,
    messages: [...system, ...history.map(message)],
    stream: true,
    stream_options: { include_usage: true },
    ...Object.fromEntries(NUMBERS.filter((name) => settings[name]).map((name) => [name, Number(settings[name])])),
  };
  const options = { method: "POST", body: JSON.stringify(body), signal };
  let first, seconds;
  for await (const chunk of events(await request("v1/chat/completions", settings.key, options))) {
    if (chunk.error) throw new Error(chunk.error.message);
    const { delta, finish_reason } = chunk.choices[0] ?? {};
    if (delta?.content || delta?.reasoning_content) {
      reply.content += delta.content ?? "";
      reply.reasoning += delta.reasoning_content ?? "";
      reply.tokens += 1; // an estimate until the usage comes
      first ??= performance.now();
      seconds = (performance.now() - first) / 1000;
    }
    reply.finish = finish_reason ?? reply.finish;
    reply.tokens = chunk.usage?.completion_tokens ?? reply.tokens;
    reply.rate = chunk.timings?.predicted_per_second ?? (seconds ? (reply.tokens - 1) / seconds : 0);
    changed();
  }
}
