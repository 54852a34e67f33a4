// Turns a branch of a conversation into the turns that a model is sent. Many templates refuse an empty turn, or two in
// a row from the user, and no single message may make all later ones fail.

import { seesImages } from "./api.js";
import { loadFile } from "./conversations.js";

const MAX_BYTES = 30 << 20; // the server takes 32 MiB in a request

/** Each exchange has the user's messages up to a reply that said something. Refused ones are left out. */
function exchangesOf(path) {
  const exchanges = [];
  let questions = [];
  let refused = 0;
  for (const message of path) {
    if (message.role === "user") {
      questions.push(message);
    } else if (message.refused) {
      refused += questions.length;
      questions = [];
    } else if (message.content.trim() && questions.length) {
      exchanges.push({ questions, answer: message.content });
      questions = [];
    }
  }
  return { exchanges: [...exchanges, { questions }], refused };
}

function quoted(name, text) {
  const longestRun = (text.match(/`+/g) ?? []).reduce((longest, run) => Math.max(longest, run.length), 2);
  const fence = "`".repeat(longestRun + 1);
  return `File: ${name}\n${fence}\n${text.replace(/\n$/, "")}\n${fence}`;
}

async function userTurn(questions, sees) {
  const texts = [];
  const images = [];
  for (const question of questions) {
    for (const { id, name, kind } of question.attachments) {
      const file = (kind === "text" || sees) && (await loadFile(question.conversation, id));
      if (!file) texts.push(`[An attachment that you cannot see: ${name}]`);
      else if (kind === "text") texts.push(quoted(name, file.data));
      else images.push(file.data);
    }
    // A message that was sent again after a failure is said once.
    if (question.content && question.content !== texts.at(-1)) texts.push(question.content);
  }
  return { role: "user", content: texts.join("\n\n"), ...(images.length && { images }) };
}

const countImages = (messages) => messages.flatMap((m) => m.attachments).filter((file) => file.kind === "image").length;

/**
 * Gives the `turns`, and `omitted`, a function from the number of turns that the server dropped to the numbers of the
 * `oldest` messages, `refused` messages and `images` that the model did not get.
 */
export async function buildPrompt(path, model, signal) {
  const { exchanges, refused } = exchangesOf(path);
  const imageCount = countImages(exchanges.flatMap(({ questions }) => questions));
  const sees = imageCount > 0 && (await seesImages(model, signal));
  const turns = [];
  const sent = [];
  let bytes = 0;
  for (const exchange of exchanges.toReversed()) {
    const pair = [await userTurn(exchange.questions, sees)];
    if (exchange.answer) pair.push({ role: "assistant", content: exchange.answer });
    bytes += new Blob([JSON.stringify(pair)]).size;
    if (turns.length && bytes > MAX_BYTES) break;
    turns.unshift(...pair);
    sent.unshift(exchange);
  }
  const omitted = (droppedTurns) => {
    const first = sent[Math.floor(droppedTurns / 2)];
    const oldest = first === exchanges[0] ? 0 : path.indexOf(first.questions[0]);
    return { oldest, refused, images: sees ? 0 : imageCount };
  };
  return { turns, omitted };
}
