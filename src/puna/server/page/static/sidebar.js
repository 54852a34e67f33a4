// The list of conversations, with search, export and import.

import { exportConversations, importConversations } from "./archive.js";
import { listConversations } from "./conversations.js";
import { current, openNewChat } from "./current.js";
import { $, element, focusPrompt, setChildren } from "./dom.js";
import { on } from "./events.js";
import { counted } from "./format.js";
import { search } from "./search.js";
import { entryView } from "./sidebar-entry.js";

const DAY_MS = 86_400_000;
const PERIODS = [
  [0, "Today"],
  [1, "Yesterday"],
  [7, "Past week"],
  [30, "Past month"],
  [Infinity, "Earlier"],
];

let nodes = new Map(); // by what they show, so that an unchanged entry keeps its focus and its clicks
let refreshes = 0;

function periodOf({ changed }) {
  const midnight = new Date().setHours(0, 0, 0, 0);
  return PERIODS.find(([days]) => changed >= midnight - days * DAY_MS)[1];
}

function draw(conversations) {
  const drawn = new Map();
  const add = (key, create) => drawn.set(key, drawn.get(key) ?? nodes.get(key) ?? create()).get(key);
  for (const conversation of conversations) {
    const { id, title, hit } = conversation;
    const period = periodOf(conversation);
    add(period, () => element("li", { className: "period" }, [period]));
    const entry = add(JSON.stringify([id, title, hit]), () => entryView(conversation));
    entry.classList.toggle("current", id === current.id);
    entry.querySelector("a").ariaCurrent = id === current.id ? "page" : null;
  }
  nodes = drawn;
  setChildren($("saved"), [...nodes.values()]);
}

async function refresh() {
  refreshes += 1;
  const turn = refreshes;
  const phrase = $("search").value.trim();
  const all = await listConversations();
  if (turn !== refreshes) return;
  const found = phrase ? await search(all, phrase) : all;
  if (turn !== refreshes) return;
  draw(found);
  $("nothing-found").hidden = !phrase || found.length > 0;
  $("export-all").disabled = !all.length;
}

async function exportAll() {
  const ids = (await listConversations()).map(({ id }) => id);
  await exportConversations(ids, `puna ${new Date().toISOString().slice(0, 10)}`);
}

async function importChosen() {
  const [file] = $("archive").files;
  $("archive").value = "";
  const outcome = await importConversations(file).then(
    (count) => (count ? `Imported ${counted(count, "conversation")}.` : "All in that file is already here."),
    (error) => error.message,
  );
  $("sidebar-status").textContent = outcome;
}

/** On a phone the sidebar covers the conversation. */
function leave() {
  $("sidebar").hidePopover();
  focusPrompt();
}

export function setUpSidebar() {
  $("new").onclick = () => {
    openNewChat();
    leave();
  };
  $("saved").onclick = ({ target }) => void (target.closest("a") && leave());
  $("search").oninput = refresh;
  $("export-all").onclick = exportAll;
  $("import").onclick = () => $("archive").click();
  $("archive").onchange = importChosen;
  for (const kind of ["opened", "changed", "deleted"]) on(kind, refresh);
}
