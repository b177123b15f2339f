// The worklist's filter and live rows. The search text is sent by POST, so it enters neither the URL nor the history.

import { patchLiveElements, patchNode, startPolling } from "./live.js";
import { loadState, saveState } from "./session.js";

const POLL_INTERVAL_MS = 5000;
const SEARCH_DEBOUNCE_MS = 250;
const filterForm = document.getElementById("filter");
const searchInput = filterForm.elements.search;
const updateButton = document.getElementById("apply-update");
let isUpdateRequested = false;
let debounceTimerId;

const getFilter = () => Object.fromEntries(new FormData(filterForm));
const getRowIds = (root) => [...root.querySelectorAll("tbody tr")].map((row) => row.id).join();

const pollPage = startPolling({
  buildRequest: () => ["/", { method: "POST", body: new URLSearchParams(getFilter()) }],
  getIntervalMs: () => POLL_INTERVAL_MS,
  onUpdate(sourceDocument) {
    const hoveredRow = !isUpdateRequested && document.querySelector("tbody tr[id]:hover");
    isUpdateRequested = false;
    if (hoveredRow) patchRowsInPlace(sourceDocument, hoveredRow);
    else patchLiveElements(sourceDocument);
    updateButton.hidden = getRowIds(document) === getRowIds(sourceDocument);
  },
});

/** Update the rows that are on the page, except where that would move `hoveredRow`. */
function patchRowsInPlace(sourceDocument, hoveredRow) {
  const { top } = hoveredRow.getBoundingClientRect();
  for (const row of document.querySelectorAll("tbody tr[id]")) {
    const previousRow = row.cloneNode(true);
    patchNode(row, sourceDocument.getElementById(row.id) ?? row);
    if (hoveredRow.getBoundingClientRect().top !== top) patchNode(row, previousRow);
  }
}

function storeFilter() {
  const { search, ...publicFilter } = getFilter();
  const query = new URLSearchParams(Object.entries(publicFilter).filter(([, value]) => value));
  saveState("filter", { ...getFilter(), before: "" });
  history.replaceState(null, "", query.size ? `/?${query}` : "/");
}

function applyFilter() {
  clearTimeout(debounceTimerId);
  storeFilter();
  isUpdateRequested = true;
  pollPage();
}

filterForm.addEventListener("input", () => {
  filterForm.elements.before.value = "";
  storeFilter();
  clearTimeout(debounceTimerId);
  debounceTimerId = setTimeout(applyFilter, SEARCH_DEBOUNCE_MS);
});
filterForm.addEventListener("submit", (event) => {
  event.preventDefault();
  searchInput.select(); // a barcode reader ends with Enter, and its next scan must replace this one
  applyFilter();
});
updateButton.addEventListener("click", applyFilter);
document.getElementById("rows").addEventListener("pointerleave", () => updateButton.hidden || pollPage());
document.getElementById("rows").addEventListener("click", (event) => {
  if (!event.target.matches("[data-before]")) return;
  event.preventDefault();
  filterForm.elements.before.value = event.target.dataset.before;
  applyFilter();
  scrollTo(0, 0);
});

// A barcode reader can fill the input before this script has loaded.
if (searchInput.value === searchInput.defaultValue) {
  const storedFilter = loadState("filter", {});
  const pageFilter = getFilter();
  // A link with another state or verdict starts a new filter.
  if (!pageFilter.search && ["state", "verdict"].every((name) => ["", storedFilter[name]].includes(pageFilter[name]))) {
    for (const name of ["search", "state", "verdict"]) filterForm.elements[name].value = storedFilter[name] ?? "";
  }
  searchInput.select();
}
if (Object.values(getFilter()).some(Boolean)) applyFilter();
else storeFilter();
