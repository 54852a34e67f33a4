// Keeps the end of the conversation in view as it grows, until the user scrolls away from it.

import { $, focusPrompt } from "./dom.js";

const NEAR_THE_END = 40; // pixels

const scroller = $("scroller");
let follows = true;
let lastTop = 0;

function settle() {
  if (follows) scroller.scrollTop = scroller.scrollHeight;
  lastTop = scroller.scrollTop;
  $("to-end").hidden = follows || distanceToEnd() < NEAR_THE_END;
}

const distanceToEnd = () => scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight;

export function followTheEnd() {
  follows = true;
  settle();
}

export function stayHere() {
  follows = false;
}

/** Only a move upwards ends the following. A photo that loads also takes the end away, but moves nothing. */
function onScroll() {
  const movedUp = scroller.scrollTop < lastTop;
  if (movedUp && distanceToEnd() > 1) follows = false;
  else if (!movedUp && distanceToEnd() < NEAR_THE_END) follows = true;
  settle();
}

export function setUpScrolling() {
  const observer = new ResizeObserver(onScroll);
  observer.observe(scroller);
  observer.observe($("messages"));
  scroller.onscroll = onScroll;
  $("to-end").onclick = () => {
    followTheEnd();
    focusPrompt();
  };
}
