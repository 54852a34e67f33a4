// Ordinary work through the official JavaScript clients. Arguments: the server's URL, a chat model, an embedding model.
import assert from "node:assert/strict";
import { Ollama } from "ollama";
import OpenAI from "openai";

const [host, model, embedder] = process.argv.slice(2);
const messages = [{ role: "user", content: "Hi" }];
const schema = { const: { lamp: "on" } };

const openai = new OpenAI({ baseURL: `${host}/v1`, apiKey: "unused", maxRetries: 0 });
assert.ok((await openai.models.list()).data.some((each) => each.id === model));
const response_format = { type: "json_schema", json_schema: { name: "lamp", schema } };
const streamed = await openai.chat.completions.stream({ model, messages, response_format }).finalChatCompletion();
assert.deepEqual(JSON.parse(streamed.choices[0].message.content), schema.const);
const text = { format: { type: "json_schema", name: "lamp", schema } };
const response = await openai.responses.stream({ model, input: "Hi", text }).finalResponse();
assert.deepEqual(JSON.parse(response.output[0].content[0].text), schema.const);
await assert.rejects(openai.chat.completions.create({ model: "absent", messages }), OpenAI.NotFoundError);

const ollama = new Ollama({ host });
assert.ok((await ollama.list()).models.some((each) => each.name === model));
let content = "";
for await (const part of await ollama.chat({ model, messages, format: schema, stream: true })) {
  content += part.message.content;
}
assert.deepEqual(JSON.parse(content), schema.const);
await assert.rejects(ollama.generate({ model: "absent", prompt: "Hi" }), /absent/);

const { embeddings } = await ollama.embed({ model: embedder, input: "Hi" });
assert.deepEqual((await openai.embeddings.create({ model: embedder, input: "Hi" })).data[0].embedding, embeddings[0]);
console.log("passed");
