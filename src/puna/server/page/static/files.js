// Reads a file that the user attaches: an image as a data URL, and anything else as text.

import { element } from "./dom.js";

const LONGEST_SIDE = 2048; // pixels; every turn sends all of a conversation's images again
const LARGEST_KEPT = 2 << 20; // bytes of an image that is sent as it is
const KEPT_TYPES = ["image/jpeg", "image/png", "image/webp", "image/gif"];
const LARGEST_TEXT = 4 << 20;
const UTF_16_MARKS = { "255,254": "utf-16le", "254,255": "utf-16be" };

function readWith(method, file) {
  const reader = new FileReader();
  reader[method](file);
  return new Promise((resolve, reject) => {
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(new Error(`${file.name} cannot be read.`));
  });
}

function scaled(bitmap) {
  const scale = Math.min(1, LONGEST_SIDE / Math.max(bitmap.width, bitmap.height));
  const width = Math.ceil(bitmap.width * scale);
  const height = Math.ceil(bitmap.height * scale);
  const canvas = element("canvas", { width, height });
  const context = Object.assign(canvas.getContext("2d"), { fillStyle: "white", imageSmoothingQuality: "high" });
  context.fillRect(0, 0, width, height);
  context.drawImage(bitmap, 0, 0, width, height);
  return canvas.toDataURL("image/jpeg", 0.92);
}

async function readImage(file) {
  const bitmap = await createImageBitmap(file).catch(() => {
    throw new Error(`${file.name} is not an image that this browser can read. Try a JPEG or PNG file.`);
  });
  const isKept = file.size <= LARGEST_KEPT && KEPT_TYPES.includes(file.type);
  return isKept ? readWith("readAsDataURL", file) : scaled(bitmap);
}

/** It is UTF-8 unless a byte-order mark says otherwise. Bytes that are not text give undefined. */
function decoded(buffer) {
  const encoding = UTF_16_MARKS[new Uint8Array(buffer).slice(0, 2).join()] ?? "utf-8";
  try {
    const text = new TextDecoder(encoding, { fatal: true }).decode(buffer);
    return text.includes("\0") ? undefined : text;
  } catch {
    return undefined;
  }
}

async function readText(file) {
  if (file.size > LARGEST_TEXT) {
    throw new Error(`${file.name} is larger than ${LARGEST_TEXT >> 20} MiB. Attach a part of it.`);
  }
  const text = decoded(await readWith("readAsArrayBuffer", file));
  if (text === undefined) {
    throw new Error(`${file.name} is neither an image nor UTF-8 text. Save it as plain text in UTF-8, and attach that.`);
  }
  return text.replaceAll("\r\n", "\n");
}

export async function readAttachment(file) {
  const isImage = file.type.startsWith("image/") && file.type !== "image/svg+xml";
  return { name: file.name, kind: isImage ? "image" : "text", data: await (isImage ? readImage : readText)(file) };
}
