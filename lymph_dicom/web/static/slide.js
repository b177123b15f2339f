// The slide page: connects the viewer, the region editor, the review form and polling.

import { patchLiveElements, startPolling } from "./live.js";
import { MitosisGallery } from "./mitoses.js";
import { updateQueue } from "./queue.js";
import { RegionEditor } from "./regions.js";
import { fetchWithRetry, sendRequest, showMessage } from "./requests.js";
import { loadState, replacePage, requestConfirmation, saveState, warnBeforeUnload } from "./session.js";
import { createSvgElement, createSvgPath, openViewer } from "./viewer.js";

const BUSY_POLL_INTERVAL_MS = 400;
const IDLE_POLL_INTERVAL_MS = 3000;
const MITOSIS_MARKER_RADIUS_UM = 9;

const getElement = (id) => document.getElementById(id);
const main = document.querySelector("main");
const panel = document.querySelector("aside");
const toolbar = getElement("toolbar");
const reviewForm = getElement("review");
const statusData = getElement("status").dataset;
const verdictData = getElement("verdict").dataset;
const { slideUrl, libraryUrl, storageKey } = main.dataset;
const { imageQuery } = statusData;
const hiddenClasses = new Set(loadState("hidden-classes", []));
const gallery = new MitosisGallery(storageKey, showCandidate);
let viewer, editor, mapLayer, markerLayer, renderedRunId, renderedColors;
let hotSpots = [];
let isViewFixed = false; // once the user works on the slide, a new result no longer moves the view

// The displayed run changes only while the user awaits one. Otherwise a notice offers the new run,
// so that nobody confirms a result that they have not seen.
let isAwaitingRun = false;

const isBusy = () => statusData.status === "in progress";
const getClassInputs = () => [...document.querySelectorAll("[data-color]")];

const pollPage = startPolling({
  buildRequest: () => [isAwaitingRun || !verdictData.run ? slideUrl : `${slideUrl}?run=${verdictData.run}`],
  getIntervalMs: () => (isBusy() ? BUSY_POLL_INTERVAL_MS : IDLE_POLL_INTERVAL_MS),
  onUpdate(sourceDocument) {
    const [previousStatus, previousRunId] = [statusData.status, verdictData.run];
    patchLiveElements(sourceDocument);
    isAwaitingRun &&= isBusy();
    if (verdictData.run !== previousRunId) resetVerdictChoice();
    if (statusData.status !== previousStatus) updateQueue(slideUrl);
    // More images have arrived, or the scale has changed. Drafts are stored, but a chosen file is not.
    if (statusData.imageQuery !== imageQuery && !toolbar?.file.files.length) {
      return replacePage(isAwaitingRun || !verdictData.run ? slideUrl : `${slideUrl}?run=${verdictData.run}`);
    }
    gallery.render();
    renderLayers();
    renderRun();
  },
});

/** POST `body`, asking first if that replaces a verified verdict. Resolves to whether it was saved. */
async function submitForm(form, url, body) {
  form.inert = true;
  try {
    await sendRequest(url, { method: "POST", body });
    showMessage("");
    history.replaceState(null, "", slideUrl);
    isAwaitingRun = true;
    return true;
  } catch (error) {
    const verifiedRunId = error.body.verified_run_id;
    if (!verifiedRunId) showMessage(`Not saved. ${error.message}${error.isTransient ? " Your work is still on this page. Try again." : ""}`);
    if (!verifiedRunId || !(await requestConfirmation(error.message, "Withdraw it and analyze"))) return false;
    body.set("replace_verified_run_id", verifiedRunId);
    return await submitForm(form, url, body);
  } finally {
    form.inert = false;
    setTimeout(pollPage);
  }
}

function zoomToPoints(pointsUm) {
  isViewFixed = true;
  viewer?.zoomToPoints(pointsUm);
}

/** Go to a mitotic candidate and circle it. Circles around all candidates would hide the tissue. */
function showCandidate([cx, cy]) {
  markerLayer?.querySelector(".mitosis")?.remove();
  markerLayer?.append(createSvgElement("circle", { cx, cy, r: MITOSIS_MARKER_RADIUS_UM, class: "mitosis" }));
  zoomToPoints([[cx, cy]]);
}

/** Apply the user's choice of classes and layers, which persists across runs and slides. */
function renderLayers() {
  const inputs = getClassInputs();
  inputs.forEach((input) => (input.checked = !hiddenClasses.has(input.value)));
  const colors = inputs.map((input) => (input.checked ? JSON.parse(input.dataset.color) : null));
  const colorsKey = JSON.stringify([renderedRunId, colors]);
  if (viewer && colorsKey !== renderedColors) viewer.setClassColors(colors);
  renderedColors = viewer && colorsKey;

  const showsSizeMap = loadState("size-map", false);
  getElement("size-map").checked = showsSizeMap;
  main.classList.toggle("with-size-map", showsSizeMap);
}

async function renderRun() {
  if (!viewer || !verdictData.run || renderedRunId === verdictData.run) return;
  const runId = (renderedRunId = verdictData.run);
  const runUrl = `${slideUrl}/runs/${runId}`;
  viewer.showOutlines(runUrl);
  renderLayers();

  [mapLayer, markerLayer].forEach((layer) => layer.replaceChildren());
  const layers = await fetchWithRetry(`${runUrl}/layers`).catch((error) => showMessage(error.message));
  if (!layers || runId !== renderedRunId) return;
  const { regions, size_map: sizeMap } = layers;
  hotSpots = layers.hot_spots;
  main.classList.toggle("has-size-map", sizeMap !== null);
  if (sizeMap) mapLayer.append(createSvgElement("image", { ...sizeMap, preserveAspectRatio: "none" }));
  markerLayer.append(
    ...layers.excluded_areas.map((ringsUm) => createSvgPath(ringsUm, "excluded")),
    ...hotSpots.map((ringsUm) => createSvgPath(ringsUm, "hot-spot")),
  );
  editor.setRegions(runId, regions, "hasDrawnRegions" in verdictData);
  if (regions.length && !isViewFixed) viewer.zoomToPoints(regions.flat(2), 0);
  isViewFixed ||= regions.length > 0;
}

/** Return one phrase for each kind of unsent change to the regions. */
function describeEdits() {
  const { drafts = [], vertices = [], removed = [] } = editor?.edits ?? {};
  return [
    drafts.length && `${drafts.length} drawn`,
    vertices.length && "1 unfinished",
    removed.length && `${removed.length} removed`,
    toolbar?.file.files[0]?.name,
  ].filter(Boolean);
}

function renderToolbar() {
  const phrases = describeEdits();
  getElement("draft").value = phrases.length ? `Not analyzed: ${phrases.join(", ")}` : "";
  getElement("analyze").disabled = !phrases.length;
  if (!editor) return;
  isViewFixed ||= editor.canUndo;
  toolbar.tool.value = main.dataset.tool = editor.tool;
  getElement("hint").textContent = toolbar.querySelector("[name=tool]:checked").dataset.hint;
  getElement("undo").disabled = !editor.canUndo;
  getElement("remove").disabled = !editor.canRemove;
  for (const row of panel.querySelectorAll("[data-region]")) {
    row.ariaCurrent = String(Number(row.dataset.region) === editor.selectedRegionIndex);
  }
}

function resetVerdictChoice() {
  reviewForm.querySelectorAll("[type=radio]").forEach((input) => (input.checked = false));
  reviewForm.querySelector("details")?.removeAttribute("open");
}

async function submitRegions() {
  if (editor && !editor.finishPolygon()) return showMessage("Not saved. Finish the shape, or press Escape to discard it.");
  const edits = editor?.edits;
  const body = new FormData(toolbar);
  body.set("drawn_um", JSON.stringify(edits?.drafts ?? []));
  edits?.removed.forEach((index) => body.append("removed_region_numbers", index + 1));
  if (renderedRunId) body.set("run_id", renderedRunId);
  if (!(await submitForm(toolbar, `${slideUrl}/regions?${imageQuery}`, body))) return;
  toolbar.reset();
  editor?.markSubmitted(edits);
  if (!editor?.edits.vertices.length) editor?.setTool("move");
  renderToolbar();
}

async function submitVerdict(submitter) {
  if (gallery.isReviewed && gallery.undecidedCount) {
    return showMessage(`Not saved. Accept or reject the remaining mitotic candidates first (${gallery.undecidedCount} undecided).`);
  }
  const body = new FormData(reviewForm);
  if (submitter.value) body.set("verdict", submitter.value);
  if (gallery.isReviewed) body.set("confirmed_mitoses", JSON.stringify(gallery.acceptedIndices));
  if (!(await submitForm(reviewForm, `${slideUrl}/runs/${verdictData.run}/verdict`, body))) return;
  gallery.markSubmitted();
  saveState(`${storageKey}/comment`, (reviewForm.comment.value = ""));
}

toolbar?.addEventListener("change", ({ target }) => (target.name === "tool" && editor ? editor.setTool(target.value) : renderToolbar()));
toolbar?.addEventListener("submit", (event) => {
  event.preventDefault();
  submitRegions();
});
getElement("undo")?.addEventListener("click", () => editor.undoEdit());
getElement("remove")?.addEventListener("click", () => editor.removeSelection());

panel.addEventListener("submit", (event) => {
  event.preventDefault();
  if (event.target === reviewForm) submitVerdict(event.submitter);
  else submitForm(event.target, event.target.action, new FormData(event.target));
});
panel.addEventListener("input", ({ target }) => {
  if (target.name === "comment") saveState(`${storageKey}/comment`, target.value);
  if (target.id === "size-map") saveState("size-map", target.checked);
  if (target.dataset.color) setClassesVisible([target], target.checked);
  renderLayers();
});
panel.addEventListener("click", ({ target }) => {
  const regionIndex = target.closest("[data-region] > summary")?.parentElement.dataset.region;
  if (regionIndex) editor?.selectRegion(Number(regionIndex));
  if (hotSpots[target.dataset.hotSpot]) zoomToPoints(hotSpots[target.dataset.hotSpot].flat());
  if (target.id === "all-classes") {
    setClassesVisible(getClassInputs(), !getClassInputs().some((input) => input.checked));
    renderLayers();
  }
});

function setClassesVisible(inputs, isVisible) {
  inputs.forEach((input) => (isVisible ? hiddenClasses.delete(input.value) : hiddenClasses.add(input.value)));
  saveState("hidden-classes", [...hiddenClasses]);
}

document.addEventListener("keydown", (event) => {
  if (!editor || event.target.matches("textarea, [type=number], dialog *")) return;
  if (event.key === "Escape") editor.cancelShape();
  if (event.key === "Delete" || event.key === "Backspace") editor.removeSelection();
  if (event.key === "z" && (event.ctrlKey || event.metaKey)) editor.undoEdit();
});

warnBeforeUnload(() => describeEdits().length > 0 || reviewForm.comment.value.trim() !== "" || gallery.hasUnsavedChanges);
reviewForm.comment.value ||= loadState(`${storageKey}/comment`, "");
updateQueue(slideUrl);
renderLayers();
if (toolbar) renderToolbar(); // a file may have been chosen before this script loaded

if (libraryUrl) {
  try {
    viewer = await openViewer(getElement("viewer"), { libraryUrl, slideUrl, imageQuery });
    mapLayer = viewer.addLayer("size-map");
    markerLayer = viewer.addLayer("markers");
    editor = new RegionEditor(viewer, `${storageKey}/regions`, renderToolbar);
    if (toolbar.tool.value !== "move") editor.setTool(toolbar.tool.value);
    renderToolbar();
    await renderRun();
  } catch (error) {
    showMessage(`The slide cannot be displayed. ${error.message}`);
    main.classList.add("without-viewer");
  }
}
