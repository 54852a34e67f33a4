// News between the page's modules, and between its tabs.
//
//   changed (conversation id)   It, or one of its messages, was stored
//   deleted (conversation id)
//   draft (conversation id)     Its unsent text or attachments changed
//   progress (reply)            A reply grew
//   stop (conversation id)      Whoever writes its reply should stop
//   roll call (reply id)        Whoever writes that reply should answer with "present"
//   opened                      This tab went to another conversation
//   shown                       This tab loaded the open conversation anew
//   models                      This tab listed the models anew

const channel = new BroadcastChannel("puna.2");
const target = new EventTarget();

export function on(kind, listener) {
  target.addEventListener(kind, (event) => listener(event.detail));
}

export function tellThisTab(kind, detail) {
  target.dispatchEvent(new CustomEvent(kind, { detail }));
}

export function tellOtherTabs(kind, detail) {
  channel.postMessage({ kind, detail });
}

export function tellAllTabs(kind, detail) {
  tellThisTab(kind, detail);
  tellOtherTabs(kind, detail);
}

channel.onmessage = ({ data }) => tellThisTab(data.kind, data.detail);
