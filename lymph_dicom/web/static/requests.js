// HTTP requests to the service, and the messages that report their outcome.

import { showSignInForm } from "./session.js";

const TRANSIENT_STATUSES = [502, 503, 504];
const messageElement = document.getElementById("message");

export class RequestError extends Error {
  /** `status` is undefined if no response arrived. `body` is the parsed JSON of an error response. */
  constructor(message, status, body = {}) {
    super(message);
    this.status = status;
    this.body = body;
    this.isTransient = status === undefined || TRANSIENT_STATUSES.includes(status);
  }
}

/** Show `text` until the user dismisses it or another message replaces it. An empty `text` hides it. */
export function showMessage(text) {
  messageElement.querySelector("span").textContent = text;
  messageElement.hidden = !text;
}

/** Fetch `url` and return its body, read by the Response method `bodyType`. Throws RequestError. */
export async function sendRequest(url, options = {}, bodyType = "json") {
  let response;
  try {
    response = await fetch(url, options);
    if (response.ok) return await response[bodyType]();
  } catch {
    throw new RequestError("The service does not respond.");
  }
  if (response.status === 401) showSignInForm();
  const body = await response.json().catch(() => ({}));
  throw new RequestError(body.detail ?? `The service responded with status ${response.status}.`, response.status, body);
}

/** Like `sendRequest`, but repeats a GET request for as long as its failure is transient. */
export async function fetchWithRetry(url, bodyType = "json") {
  for (let delayMs = 250; ; delayMs = Math.min(2 * delayMs, 2000)) {
    try {
      return await sendRequest(url, {}, bodyType);
    } catch (error) {
      if (!error.isTransient) throw error;
    }
    await new Promise((resolve) => setTimeout(resolve, delayMs));
  }
}

messageElement.querySelector("button").addEventListener("click", () => showMessage(""));
