// Previous and Next, through the slides that match the worklist's filter.

import { sendRequest } from "./requests.js";
import { loadState } from "./session.js";

const BARCODE_KEY_INTERVAL_MS = 80;
const linksByKey = { p: document.getElementById("previous-slide"), n: document.getElementById("next-slide") };
let lastKeyTime = -Infinity;
let navigationTimerId;

export async function updateQueue(slideUrl) {
  const body = new URLSearchParams(loadState("filter", {}));
  const queue = await sendRequest(`${slideUrl}/queue`, { method: "POST", body }).catch(() => null);
  if (!queue) return; // polling reports the outage
  const count = queue.count.toLocaleString("en");
  document.getElementById("queue-position").textContent = queue.position ? `${queue.position} of ${count}` : `${count} left`;
  for (const [link, slideId] of [[linksByKey.p, queue.previous_id], [linksByKey.n, queue.next_id]]) {
    if (slideId) link.href = `/slides/${slideId}`;
    else link.removeAttribute("href");
  }
}

// Only an isolated key press navigates: a scanned label that contains N or P must not open another patient.
document.addEventListener("keydown", (event) => {
  const isIsolated = event.timeStamp - lastKeyTime > BARCODE_KEY_INTERVAL_MS;
  lastKeyTime = event.timeStamp;
  clearTimeout(navigationTimerId);
  const isTyping = event.target.matches("textarea, [type=number]") || document.querySelector("dialog[open]");
  if (!isIsolated || isTyping || event.ctrlKey || event.metaKey || event.altKey) return;
  navigationTimerId = setTimeout(() => linksByKey[event.key.toLowerCase()]?.click(), BARCODE_KEY_INTERVAL_MS);
});
