// The gallery of mitotic candidates. Decisions are stored per tab until a verdict submits them.

import { loadState, saveState } from "./session.js";

const DECISIONS_BY_KEY = { a: "accepted", r: "rejected" };
const STEPS_BY_KEY = { ArrowRight: 1, ArrowLeft: -1 };

export class MitosisGallery {
  #element = document.getElementById("mitoses");
  #storagePrefix;
  #decisions = {}; // by candidate index
  #currentIndex = 0;

  /** `onSelect(positionUm)` is called when a candidate becomes the current one. */
  constructor(storagePrefix, onSelect) {
    this.#storagePrefix = storagePrefix;
    this.#element.addEventListener("focusin", ({ target }) => {
      if (!target.matches(".candidate")) return;
      this.#currentIndex = this.#candidates.indexOf(target);
      this.render();
      onSelect(JSON.parse(target.dataset.position));
    });
    this.#element.addEventListener("keydown", (event) => {
      if (event.ctrlKey || event.metaKey || event.altKey) return;
      const decision = DECISIONS_BY_KEY[event.key.toLowerCase()];
      if (decision) this.#recordDecision(decision);
      else if (event.key in STEPS_BY_KEY) this.#candidates[this.#currentIndex + STEPS_BY_KEY[event.key]]?.focus();
      else return;
      event.preventDefault();
    });
    this.#element.addEventListener("click", ({ target }) => {
      const { decide: decision, decideRemaining: remainingDecision } = target.dataset;
      if (decision) this.#recordDecision(decision);
      if (remainingDecision) this.#storeDecisions(this.#candidates.map((_, index) => this.#getDecision(index) ?? remainingDecision));
      target.closest(".candidate")?.focus(); // Safari does not focus a clicked button
    });
    this.render();
  }

  get hasUnsavedChanges() {
    return Object.keys(this.#decisions).length > 0;
  }

  get undecidedCount() {
    return this.#candidates.filter((_, index) => !this.#getDecision(index)).length;
  }

  get acceptedIndices() {
    return [...this.#candidates.keys()].filter((index) => this.#getDecision(index) === "accepted");
  }

  /** Whether there are decisions to submit: new ones, or those of the verified run that is shown. */
  get isReviewed() {
    return this.undecidedCount < this.#candidates.length;
  }

  get #candidates() {
    return [...this.#element.querySelectorAll(".candidate")];
  }

  // A verification has the candidates of the run that it reviewed, so the key names that run.
  get #storageKey() {
    return `${this.#storagePrefix}/mitoses/${this.#element.dataset.run}`;
  }

  render() {
    this.#decisions = loadState(this.#storageKey, {});
    this.#candidates.forEach((candidate, index) => {
      candidate.dataset.decision = this.#decisions[index] ?? candidate.dataset.storedDecision;
      candidate.ariaCurrent = String(index === this.#currentIndex);
    });
    const tally = this.#element.querySelector("output");
    if (!tally) return;
    const acceptedCount = this.acceptedIndices.length;
    const undecidedCount = this.undecidedCount;
    const rejectedCount = this.#candidates.length - acceptedCount - undecidedCount;
    tally.textContent = `${acceptedCount} accepted, ${rejectedCount} rejected, ${undecidedCount} undecided`;
  }

  markSubmitted() {
    saveState(this.#storageKey, {});
  }

  #getDecision(index) {
    return this.#element.querySelector(`#candidate-${index}`).dataset.decision || undefined;
  }

  #recordDecision(decision) {
    if (!this.#element.querySelector("[data-decide]")) return; // the user cannot give a verdict on this run
    this.#storeDecisions({ ...this.#decisions, [this.#currentIndex]: decision });
    (this.#candidates[this.#currentIndex + 1] ?? this.#candidates.at(-1)).focus();
  }

  #storeDecisions(decisions) {
    saveState(this.#storageKey, { ...decisions });
    this.render();
  }
}
