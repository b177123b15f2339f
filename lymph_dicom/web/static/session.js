// Removes patient data from the page when the session ends, and stores per-tab state until sign-out.

const userName = document.body.dataset.user;
const signOutChannel = new BroadcastChannel("sign-out");
let hasUnsavedChanges = () => false;
let isLeaving = false;

/** Return the value that the current user stored under `key` in this tab, or `defaultValue`. */
export function loadState(key, defaultValue) {
  return JSON.parse(sessionStorage.getItem(`${userName}/${key}`)) ?? defaultValue;
}

export function saveState(key, value) {
  if (!isLeaving) sessionStorage.setItem(`${userName}/${key}`, JSON.stringify(value));
}

/** Ask before the page is unloaded while `predicate` returns true. */
export function warnBeforeUnload(predicate) {
  hasUnsavedChanges = predicate;
}

/** Clear the page, then load `url` without asking. Stored drafts remain for the next page. */
export function replacePage(url) {
  isLeaving = true;
  document.body.replaceChildren();
  location.replace(url);
}

export function showSignInForm() {
  if (!isLeaving) replacePage(`${location.pathname}?signed_out=true`);
}

/** Resolve to whether the user pressed the button labeled `actionLabel` in a modal dialog. */
export function requestConfirmation(question, actionLabel) {
  const dialog = document.getElementById("confirmation");
  dialog.querySelector("p").textContent = question;
  dialog.querySelector("[value=confirm]").textContent = actionLabel;
  dialog.returnValue = "";
  dialog.showModal();
  return new Promise((resolve) => (dialog.onclose = () => resolve(dialog.returnValue === "confirm")));
}

document.getElementById("sign-out").addEventListener("submit", async (event) => {
  event.preventDefault();
  if (hasUnsavedChanges() && !(await requestConfirmation("Signing out discards your unsaved work.", "Sign out"))) return;
  isLeaving = true;
  sessionStorage.clear();
  signOutChannel.postMessage(null);
  event.target.submit();
});

// The other tab's POST may still be in flight. This one ensures that the reload finds no session.
signOutChannel.onmessage = async () => {
  isLeaving = true;
  sessionStorage.clear();
  document.body.replaceChildren();
  await fetch("/sign-out", { method: "POST", redirect: "manual" }).catch(() => {});
  replacePage(`${location.pathname}?signed_out=true`);
};

addEventListener("beforeunload", (event) => !isLeaving && hasUnsavedChanges() && event.preventDefault());

// The back/forward cache restores a page without a request, in spite of Cache-Control: no-store.
addEventListener("pagehide", () => {
  isLeaving = true;
  document.body.replaceChildren();
});
addEventListener("pageshow", (event) => event.persisted && location.reload());
