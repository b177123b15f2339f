// Draws, selects and removes regions. Unsent edits are stored per tab, so they survive navigation and sign-in.

import { loadState, saveState } from "./session.js";
import { createSvgPath } from "./viewer.js";

const SNAP_DISTANCE_PX = 8;
// `drafts` are finished rings, `vertices` the shape in progress, and `removed` indices into the run's regions.
const NO_EDITS = { drafts: [], vertices: [], removed: [] };

const buildRectangle = ([x0, y0], [x1, y1]) => [[x0, y0], [x1, y0], [x1, y1], [x0, y1]];

export class RegionEditor {
  #viewer;
  #storageKey;
  #onChange;
  #regionLayer;
  #draftLayer;
  #edits;
  #undoStack = [];
  #tool = "move";
  #pointerUm = null;
  #pointerDownEvent = null;
  #isDragging = false;
  #runId;
  #regions = [];
  #areRegionsRemovable = false;
  #submittedDrafts = [];
  #selection = null; // { isDraft, index }

  constructor(viewer, storageKey, onChange) {
    this.#viewer = viewer;
    this.#storageKey = storageKey;
    this.#onChange = onChange;
    this.#regionLayer = viewer.addLayer("regions");
    this.#draftLayer = viewer.addLayer("drafts");
    ({ runId: this.#runId, edits: this.#edits } = loadState(storageKey, { edits: NO_EDITS }));
    if (this.#edits.vertices.length) this.#tool = "polygon";
    viewer.addPointerListener("pointerdown", (pointUm, event) => this.#startDrag(pointUm, event));
    viewer.addPointerListener("pointermove", (pointUm) => this.#movePointer(pointUm));
    // Clicks are derived from pointerup: after a double click, the viewer stops every later click event.
    viewer.addPointerListener("pointerup", (pointUm, event) => {
      const { clientX, clientY } = this.#pointerDownEvent ?? {};
      if (this.#isDragging) this.#endDrag(pointUm);
      else if (Math.hypot(event.clientX - clientX, event.clientY - clientY) < SNAP_DISTANCE_PX) this.#handleClick(pointUm);
    });
    viewer.addPointerListener("dblclick", () => this.#tool === "move");
    this.#renderDrafts();
  }

  get edits() {
    return this.#edits;
  }

  get tool() {
    return this.#tool;
  }

  get canUndo() {
    return this.#undoStack.length > 0;
  }

  get canRemove() {
    return Boolean(this.#selection && (this.#selection.isDraft || this.#areRegionsRemovable));
  }

  get selectedRegionIndex() {
    return this.#selection && !this.#selection.isDraft ? this.#selection.index : null;
  }

  setTool(tool) {
    if (!this.finishPolygon()) this.cancelShape();
    this.#tool = tool;
    this.#selection = null;
    this.#render();
  }

  /** Show the regions of run `runId`, each a list of rings. Pending removals apply to one run only. */
  setRegions(runId, regions, areRemovable) {
    if (runId !== this.#runId) {
      this.#edits = { ...this.#edits, removed: [] };
      this.#undoStack = this.#undoStack.map((edits) => ({ ...edits, removed: [] }));
    }
    this.#runId = runId;
    this.#regions = regions;
    this.#areRegionsRemovable = areRemovable;
    this.#submittedDrafts = [];
    this.#selection = null;
    const findTopLeft = (ringUm) => ringUm.reduce((a, b) => (b[0] + 9 * b[1] < a[0] + 9 * a[1] ? b : a));
    this.#viewer.showRegionNumbers(regions.map(([ringUm]) => findTopLeft(ringUm)));
    this.#render();
  }

  selectRegion(index) {
    if (!this.#regions[index]) return;
    this.#selection = { isDraft: false, index };
    this.#viewer.zoomToPoints(this.#regions[index].flat());
    this.#render();
  }

  removeSelection() {
    if (!this.canRemove) return;
    const { isDraft, index } = this.#selection;
    const { drafts, removed } = this.#edits;
    this.#applyEdit(isDraft ? { drafts: drafts.toSpliced(index, 1) } : { removed: [...new Set([...removed, index])] });
  }

  undoEdit() {
    this.#edits = this.#undoStack.pop() ?? this.#edits;
    this.#selection = null;
    if (this.#edits.vertices.length) this.#tool = "polygon";
    this.#render();
  }

  /** Close the polygon in progress. Returns false if it has too few vertices. */
  finishPolygon() {
    const { drafts, vertices } = this.#edits;
    if (vertices.length >= 3) this.#applyEdit({ drafts: [...drafts, vertices], vertices: [] });
    return this.#edits.vertices.length === 0;
  }

  cancelShape() {
    this.#isDragging = false;
    if (this.#edits.vertices.length) this.#applyEdit({ vertices: [] });
  }

  /** Clear `submittedEdits`. Their drafts stay visible until the regions of the new run replace them. */
  markSubmitted(submittedEdits) {
    const drafts = this.#edits.drafts.filter((ringUm) => !submittedEdits.drafts.includes(ringUm));
    this.#submittedDrafts.push(...submittedEdits.drafts);
    this.#edits = { ...this.#edits, drafts, removed: [] };
    this.#undoStack = [];
    this.#selection = null;
    this.#render();
  }

  #applyEdit(changes) {
    // A rectangle or freehand shape is one undo step. A polygon has one for each vertex.
    if (this.#tool === "polygon" || !this.#edits.vertices.length) this.#undoStack.push(this.#edits);
    this.#edits = { ...this.#edits, ...changes };
    this.#selection = null;
    this.#render();
  }

  #isNear(firstUm, secondUm) {
    const [[x0, y0], [x1, y1]] = [firstUm, secondUm].map(this.#viewer.toScreenPixel);
    return Math.hypot(x1 - x0, y1 - y0) < SNAP_DISTANCE_PX;
  }

  #startDrag(pointUm, event) {
    this.#pointerDownEvent = event.button === 0 ? event : null;
    if (event.button !== 0 || !["rectangle", "freehand"].includes(this.#tool)) return true;
    this.#isDragging = true;
    if (!this.#edits.vertices.length) this.#applyEdit({ vertices: [pointUm] });
    return false;
  }

  #movePointer(pointUm) {
    this.#pointerUm = pointUm;
    if (this.#isDragging && this.#tool === "freehand") this.#edits.vertices.push(pointUm);
    if (this.#edits.vertices.length) this.#renderDrafts();
  }

  #endDrag(pointUm) {
    this.#isDragging = false;
    const { drafts, vertices } = this.#edits;
    if (this.#tool === "freehand") {
      if (vertices.length >= 3) this.finishPolygon();
      else this.undoEdit();
    } else if (!this.#isNear(vertices[0], pointUm)) {
      // After a click without a drag, the first corner stays and the next click sets the opposite one.
      this.#applyEdit({ drafts: [...drafts, buildRectangle(vertices[0], pointUm)], vertices: [] });
    }
  }

  #handleClick(pointUm) {
    const { vertices } = this.#edits;
    if (this.#tool === "move") this.#selectAt(pointUm);
    if (this.#tool !== "polygon") return;
    const isOnEnd = vertices.length && [vertices[0], vertices.at(-1)].some((end) => this.#isNear(end, pointUm));
    if (isOnEnd) this.finishPolygon();
    else this.#applyEdit({ vertices: [...vertices, pointUm] });
  }

  /** Select the smallest shape under `pointUm`, so that one inside another can be reached. */
  #selectAt(pointUm) {
    const getArea = ({ path }) => path.getBBox().width * path.getBBox().height;
    const candidates = [this.#draftLayer, this.#regionLayer]
      .flatMap((layer) => [...layer.children].map((path, index) => ({ path, index, isDraft: layer === this.#draftLayer })))
      .filter(({ path }) => !path.matches(".submitted") && path.isPointInFill(new DOMPoint(...pointUm)));
    this.#selection = candidates.sort((a, b) => getArea(a) - getArea(b))[0] ?? null;
    this.#render();
  }

  #render() {
    const getClassName = (index) =>
      this.#edits.removed.includes(index) ? "removed" : index === this.selectedRegionIndex ? "selected" : "";
    this.#regionLayer.replaceChildren(...this.#regions.map((ringsUm, index) => createSvgPath(ringsUm, getClassName(index))));
    this.#renderDrafts();
    saveState(this.#storageKey, { runId: this.#runId, edits: this.#edits });
    this.#onChange();
  }

  #renderDrafts() {
    const { drafts, vertices } = this.#edits;
    const selectedIndex = this.#selection?.isDraft ? this.#selection.index : null;
    const paths = drafts.map((ringUm, index) => createSvgPath([ringUm], index === selectedIndex ? "selected" : ""));
    paths.push(...this.#submittedDrafts.map((ringUm) => createSvgPath([ringUm], "submitted")));
    if (vertices.length) {
      const endUm = this.#pointerUm ?? vertices.at(-1);
      const isRectangle = this.#tool === "rectangle";
      const ringUm = isRectangle ? buildRectangle(vertices[0], endUm) : [...vertices, endUm];
      paths.push(createSvgPath([ringUm], "unfinished", isRectangle));
    }
    this.#draftLayer.replaceChildren(...paths);
  }
}
