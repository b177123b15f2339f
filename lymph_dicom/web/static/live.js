// Polls for the server-rendered page and patches it in place, so focus, scroll position and selection persist.

import { sendRequest } from "./requests.js";
import { replacePage } from "./session.js";

const CLIENT_ATTRIBUTES = ["open", "aria-current", "data-decision"]; // set by the user or by scripts

/** Make `node` equal to `source`, reusing each child that has the same type and id. */
export function patchNode(node, source) {
  if (node.isEqualNode(source)) return;
  if (node.nodeType !== Node.ELEMENT_NODE) return void (node.data = source.data);
  for (const name of new Set([...node.getAttributeNames(), ...source.getAttributeNames()])) {
    const value = source.getAttribute(name);
    if (CLIENT_ATTRIBUTES.includes(name) || node.getAttribute(name) === value) continue;
    if (value === null) node.removeAttribute(name);
    else node.setAttribute(name, value);
  }
  const getKey = (child) => `${child.nodeName}#${child.id ?? ""}`;
  const unmatchedChildren = Map.groupBy(node.childNodes, getKey);
  const pairs = [...source.childNodes].map((child) => [unmatchedChildren.get(getKey(child))?.shift(), child]);
  [...unmatchedChildren.values()].flat().forEach((child) => child.remove());
  let nextChild = node.firstChild;
  for (const [child, sourceChild] of pairs) {
    if (child) patchNode(child, sourceChild);
    if (child && child === nextChild) nextChild = child.nextSibling;
    else node.insertBefore(child ?? sourceChild.cloneNode(true), nextChild);
  }
}

/** Patch each element that has `data-live` from its counterpart in `sourceDocument`. */
export function patchLiveElements(sourceDocument) {
  for (const source of sourceDocument.querySelectorAll("[data-live]")) {
    const element = document.getElementById(source.id);
    if (element) patchNode(element, source);
  }
}

/**
 * Request the page every `getIntervalMs()` while it is visible, and pass the parsed document to `onUpdate`.
 * `buildRequest()` returns the URL and the fetch options. Returns a function that polls immediately.
 */
export function startPolling({ buildRequest, getIntervalMs, onUpdate }) {
  const connectionNotice = document.getElementById("connection");
  let timerId;
  let latestRequestId = 0;

  async function pollPage() {
    clearTimeout(timerId);
    if (document.hidden) return;
    const requestId = ++latestRequestId;
    try {
      const [url, options] = buildRequest();
      const html = await sendRequest(url, { ...options, headers: { "X-Refresh": "1" } }, "text");
      if (requestId !== latestRequestId) return;
      const sourceDocument = new DOMParser().parseFromString(html, "text/html");
      // Another user has signed in from another tab.
      if (sourceDocument.body.dataset.user !== document.body.dataset.user) return replacePage(location.pathname);
      connectionNotice.textContent = "";
      onUpdate(sourceDocument);
    } catch (error) {
      if (error.status === 404) return replacePage(location.pathname); // the slide was deleted
      connectionNotice.textContent = `${error.message} This page may be out of date.`;
    }
    if (requestId === latestRequestId) timerId = setTimeout(pollPage, getIntervalMs());
  }

  timerId = setTimeout(pollPage, getIntervalMs());
  document.addEventListener("visibilitychange", pollPage);
  return pollPage;
}
