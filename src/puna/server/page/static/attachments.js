// The images that wait to go with the next message: chosen, pasted or dropped.

import { element, iconButton } from "./dom.js";

const LONGEST_SIDE = 2048; // pixels; every turn sends all of a conversation's images again
const LARGEST_KEPT = 2 << 20; // bytes of a file that is sent as it is
const KEPT_TYPES = ["image/jpeg", "image/png", "image/webp", "image/gif"];

const list = document.getElementById("attached");
const chooser = document.getElementById("files");
let reading = Promise.resolve();

export const any = () => list.children.length > 0;

/** Their data URLs, once all are read. */
export async function take() {
  await reading;
  const urls = [...list.querySelectorAll("img")].map((image) => image.src);
  list.replaceChildren();
  return urls;
}

async function dataUrl(file) {
  const bitmap = await createImageBitmap(file).catch(() => {
    throw new Error(`${file.name} is not an image that this browser can read. Try a JPEG or PNG file.`);
  });
  if (file.size <= LARGEST_KEPT && KEPT_TYPES.includes(file.type)) {
    const reader = new FileReader();
    reader.readAsDataURL(file);
    return new Promise((resolve) => (reader.onload = () => resolve(reader.result)));
  }
  const scale = Math.min(1, LONGEST_SIDE / Math.max(bitmap.width, bitmap.height));
  const [width, height] = [bitmap.width, bitmap.height].map((side) => Math.ceil(side * scale));
  const canvas = element("canvas", { width, height });
  const context = Object.assign(canvas.getContext("2d"), { fillStyle: "white", imageSmoothingQuality: "high" });
  context.fillRect(0, 0, width, height);
  context.drawImage(bitmap, 0, 0, width, height);
  return canvas.toDataURL("image/jpeg", 0.92);
}

function add(files) {
  for (const file of files) {
    const shown = reading.then(async () => {
      const item = element("li", {}, [element("img", { src: await dataUrl(file), alt: file.name })]);
      item.append(iconButton("remove", "Remove", () => item.remove()));
      list.append(item);
    });
    reading = shown.catch((error) => (document.getElementById("notice").textContent = error.message));
  }
}

function takeFiles(event, { files }) {
  if (!files.length) return;
  event.preventDefault();
  add(files);
}

document.getElementById("attach").onclick = () => chooser.click();
chooser.onchange = () => {
  add(chooser.files);
  chooser.value = ""; // so that the same file can be chosen again
};
addEventListener("paste", (event) => {
  // Text that is copied from a document often comes with a picture of itself.
  const { types } = event.clipboardData;
  if (!(types.includes("text/html") && types.includes("text/plain"))) takeFiles(event, event.clipboardData);
});
addEventListener("drop", (event) => takeFiles(event, event.dataTransfer));
addEventListener("dragover", (event) => event.dataTransfer.types.includes("Files") && event.preventDefault());
