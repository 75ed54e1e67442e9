// The failure explorer. `reporting/render/explorer.py` documents and writes the JSON that it reads.
// Every value from that JSON reaches the DOM as text, never as markup.

const formatCount = new Intl.NumberFormat("en").format;
const PAGE_SIZE = 36;
// Parsing a data URI blocks for about a millisecond, so the cards' images load in batches, from the top.
const IMAGE_BATCH_SIZE = 8;
const IMAGE_BATCH_INTERVAL_MS = 50;
const MAX_COUNTED_OPTIONS = 100; // relabeling a longer list would take most of a filter's time
const MAX_PIXELATED_WIDTH = 100;

function createElement(tagName, properties = {}, children = []) {
  const element = Object.assign(document.createElement(tagName), properties);
  element.append(...children);
  return element;
}

function formatMeasure(value) {
  return String(Number(value.toPrecision(3)));
}

function formatProbability(probability) {
  if (probability < 0.001) return "<0.1%";
  if (probability >= 0.9995) return ">99.9%";
  return `${(100 * probability).toFixed(1)}%`;
}

function hasImage(item) {
  return item.views.length > 0;
}

/** Return an image with its boxes, whose corners are fractions of the image's size. */
function createFrame(view, data, delayMs = 0) {
  const image = createElement("img", { alt: data.strings[view.caption] });
  const loadImage = () => image.setAttribute("src", data.images[view.image]);
  if (delayMs) setTimeout(loadImage, delayMs);
  else loadImage();
  image.addEventListener("load", () => {
    image.classList.toggle("small", image.naturalWidth <= MAX_PIXELATED_WIDTH);
    image.parentElement.style.setProperty("--image-ratio", image.naturalWidth / image.naturalHeight);
  });
  const boxes = (view.boxes ?? []).map(({ corners: [x0, y0, x1, y1], label, is_expected: isExpected }) => {
    const box = createElement("span", { className: isExpected ? "box expected" : "box" }, [label]);
    box.style.inset = [y0, 1 - x1, 1 - y1, x0].map((fraction) => `${100 * fraction}%`).join(" ");
    return box;
  });
  return createElement("span", { className: "frame" }, [image, ...boxes]);
}

/** The dialog that enlarges one case. */
class Viewer {
  constructor(dialog, data, { onStep, onClose }) {
    this.dialog = dialog;
    this.data = data;
    this.find(".previous").addEventListener("click", () => onStep(-1));
    this.find(".next").addEventListener("click", () => onStep(1));
    this.find(".close").addEventListener("click", onClose);
    this.find(".copy").addEventListener("click", () => this.copyCommand());
    this.find("input").addEventListener("input", () => this.moveDivider());
    dialog.addEventListener("close", () => dialog.open || onClose());
    dialog.addEventListener("keydown", (event) => {
      if (event.ctrlKey || event.metaKey || event.altKey) return;
      const step = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
      if (step && !event.target.matches("input")) onStep(step);
      if (event.key.toLowerCase() === "c") this.copyCommand();
    });
    this.moveDivider();
  }

  find(selector) {
    return this.dialog.querySelector(selector);
  }

  show(item, position, count) {
    this.find("h3").textContent = item.title;
    this.find(".position").textContent = `${formatCount(position + 1)} of ${formatCount(count)}`;
    this.find(".description").textContent = item.description;
    this.find(".command").hidden = item.command === null;
    this.find("pre").textContent = this.data.command_prefix + item.command;
    this.find(".copy-status").textContent = "";
    this.renderImages(item.views);
    this.find(".scores").replaceChildren(...item.scores.map((scores) => this.createScores(scores)));
    this.renderProperties(item);
    if (!this.dialog.open) this.dialog.showModal();
  }

  renderImages(views) {
    const frames = views.map((view) => createFrame(view, this.data));
    const isPair = frames.length === 2;
    if (isPair) frames[0].classList.add("before");
    const image = frames.at(-1)?.firstChild;
    image?.addEventListener("load", () => {
      this.dialog.style.setProperty("--aspect-ratio", image.naturalWidth / image.naturalHeight);
    });
    this.find(".frames").replaceChildren(...frames.toReversed());
    this.find(".slider").hidden = !isPair;
    this.find(".no-image").hidden = frames.length > 0;
    this.find(".box-legend").hidden = !views.some((view) => view.boxes);
    const captions = views.map((view) => createElement("span", {}, [this.data.strings[view.caption]]));
    this.find(".captions").replaceChildren(...captions);
  }

  createScores([title, entries]) {
    const bars = entries.map(([name, probability]) => {
      const texts = [this.data.strings[name], probability === null ? "" : formatProbability(probability)];
      const cells = texts.map((text) => createElement("span", {}, [text]));
      const bar = createElement("li", {}, cells);
      bar.style.setProperty("--fraction", probability ?? 0);
      return bar;
    });
    const heading = createElement("h4", {}, [this.data.strings[title]]);
    return createElement("div", {}, [heading, createElement("ol", { className: "bars" }, bars)]);
  }

  renderProperties(item) {
    const { facets, measures, strings } = this.data;
    const properties = [
      ...facets.map(({ title }, index) => [title, item.facets[index].map((id) => strings[id]).join(", ")]),
      ...measures.map(({ title }, index) => {
        const value = item.measures[index];
        return [title, value === null ? "" : formatMeasure(value)];
      }),
      ["Source", item.source],
    ];
    const elements = properties
      .filter(([, text]) => text)
      .flatMap(([title, text]) => [createElement("dt", {}, [title]), createElement("dd", {}, [text])]);
    this.find(".properties").replaceChildren(...elements);
  }

  moveDivider() {
    this.find(".stage").style.setProperty("--split", `${this.find("input").value}%`);
  }

  async copyCommand() {
    if (this.find(".command").hidden) return;
    try {
      await navigator.clipboard.writeText(this.find("pre").textContent);
      this.find(".copy-status").textContent = "Copied.";
    } catch {
      getSelection().selectAllChildren(this.find("pre"));
      this.find(".copy-status").textContent = "The clipboard is blocked. Copy the selected text.";
    }
  }
}

/** The filters and the grid. Its whole state is the URL fragment `#ID?FACET=VALUE&sort=KEY&case=ID`. */
class Explorer {
  constructor(root) {
    this.root = root;
    this.data = JSON.parse(this.find("script").textContent);
    this.parameters = new URLSearchParams();
    this.renderedQuery = null;
    this.matches = [];
    this.viewer = new Viewer(this.find("dialog"), this.data, {
      onStep: (step) => this.stepCase(step),
      onClose: () => this.closeCase(),
    });
    this.selects = this.data.facets.map((facet, index) => this.addFacetSelect(facet, index));
    this.sortSelect = this.addSelect("sort", "Sort by");
    this.sortSelect.append(new Option("Default", ""));
    for (const { key, title } of this.data.measures) {
      this.sortSelect.append(new Option(`${title}, highest`, `-${key}`), new Option(`${title}, lowest`, key));
    }
    this.sortSelect.parentElement.hidden = !this.data.measures.length;
    this.cards = this.find(".cards");
    this.cards.classList.toggle(
      "paired",
      this.data.cases.some((item) => item.views.length === 2),
    );
    this.cards.addEventListener("keydown", (event) => this.moveFocus(event));
    this.find(".show-more").addEventListener("click", () => this.appendCards()[0].focus());
    this.find(".reset").addEventListener("click", () => this.navigate(new URLSearchParams()));
    this.find(".interactive").hidden = false;
    addEventListener("hashchange", () => this.readFragment());
    // A link to the current fragment fires no hashchange.
    addEventListener("click", ({ target }) => target.hash === location.hash && this.readFragment());
    this.readFragment();
  }

  find(selector) {
    return this.root.querySelector(selector);
  }

  addSelect(key, title) {
    const select = createElement("select", { name: key });
    select.addEventListener("change", () => this.setParameter(key, select.value));
    this.find(".reset").before(createElement("label", {}, [title, select]));
    return select;
  }

  readFragment() {
    const [anchor, ...query] = location.hash.slice(1).split("?");
    const isTarget = anchor === this.root.id;
    if (isTarget || !anchor) this.parameters = new URLSearchParams(query.join("?"));
    else this.parameters.delete("case");
    if (isTarget) {
      this.root.closest("details").open = true;
      this.root.scrollIntoView();
    }
    this.render();
  }

  setParameter(key, value, { replace = false } = {}) {
    const parameters = new URLSearchParams(this.parameters);
    if (value) parameters.set(key, value);
    else parameters.delete(key);
    this.navigate(parameters, { replace });
  }

  navigate(parameters, { replace = false } = {}) {
    this.parameters = parameters;
    this.render();
    const fragment = `#${this.root.id}${parameters.size ? `?${parameters}` : ""}`;
    history[replace ? "replaceState" : "pushState"](null, "", fragment);
  }

  render() {
    const query = new URLSearchParams(this.parameters);
    query.delete("case");
    if (String(query) !== this.renderedQuery) {
      this.renderedQuery = String(query);
      this.renderGrid();
    }
    const position = this.findOpenPosition();
    if (position < 0) this.viewer.dialog.close();
    else this.viewer.show(this.matches[position], position, this.matches.length);
  }

  renderGrid() {
    const { cases, facets, strings } = this.data;
    const values = facets.map(({ key }) => this.parameters.get(key));
    const ids = values.map((value) => (value === null ? null : strings.indexOf(value)));
    const filterCases = (ignoredIndex) =>
      cases.filter((item) =>
        ids.every((id, index) => id === null || index === ignoredIndex || item.facets[index].includes(id)),
      );
    for (const [index, select] of this.selects.entries()) {
      if (select.length <= MAX_COUNTED_OPTIONS) this.renderOptionCounts(index, filterCases(index));
      select.value = values[index] ?? "";
    }
    this.sortSelect.value = this.parameters.get("sort") ?? "";
    this.matches = this.sortCases(filterCases(-1));
    this.find(".reset").disabled = !this.renderedQuery;
    this.find(".match-count").textContent = this.formatMatchCount();
    this.cards.replaceChildren();
    this.appendCards();
  }

  addFacetSelect({ key, title }, facetIndex) {
    const select = this.addSelect(key, title);
    const ids = new Set(this.data.cases.flatMap((item) => item.facets[facetIndex]));
    const values = [...ids].map((id) => this.data.strings[id]);
    values.sort(new Intl.Collator("en", { numeric: true }).compare);
    select.append(new Option("All", ""), ...values.map((value) => new Option(value, value)));
    return select;
  }

  /** Label each of a facet's values with the number of `cases` that choosing it would leave. */
  renderOptionCounts(facetIndex, cases) {
    const counts = new Uint32Array(this.data.strings.length);
    for (const item of cases) {
      for (const id of item.facets[facetIndex]) counts[id] += 1;
    }
    for (const option of [...this.selects[facetIndex].options].slice(1)) {
      option.text = `${option.value} (${counts[this.data.strings.indexOf(option.value)]})`;
    }
  }

  /** Cases with images come first. Within each part, a missing measure sorts last. */
  sortCases(cases) {
    const sortKey = this.parameters.get("sort") ?? "";
    const sign = sortKey.startsWith("-") ? -1 : 1;
    const index = this.data.measures.findIndex(({ key }) => key === sortKey.replace(/^-/, ""));
    const { true: shown = [], false: listed = [] } = Object.groupBy(cases, hasImage);
    if (index < 0) return [...shown, ...listed];
    return [shown, listed].flatMap((items) =>
      items
        .map((item) => ({ item, rank: sign * (item.measures[index] ?? sign * Number.MAX_VALUE) }))
        .sort((first, second) => first.rank - second.rank)
        .map(({ item }) => item),
    );
  }

  formatMatchCount() {
    const imageCount = this.matches.filter(hasImage).length;
    const counts = `${formatCount(this.matches.length)} of ${formatCount(this.data.cases.length)} match.`;
    if (imageCount === this.matches.length) return counts;
    return `${counts} With images, and listed first: ${formatCount(imageCount)}.`;
  }

  appendCards() {
    const start = this.cards.children.length;
    const cards = this.matches
      .slice(start, start + PAGE_SIZE)
      .map((item, index) =>
        this.createCard(item, IMAGE_BATCH_INTERVAL_MS * Math.floor(index / IMAGE_BATCH_SIZE)),
      );
    this.cards.append(...cards);
    this.find(".show-more").hidden = this.cards.children.length === this.matches.length;
    return cards;
  }

  createCard(item, imageDelayMs) {
    const measures = this.data.measures.flatMap(({ title }, index) =>
      item.measures[index] === null ? [] : [`${title} ${formatMeasure(item.measures[index])}`],
    );
    const frames = item.views.map((view) => createFrame(view, this.data, imageDelayMs));
    const notes = [item.description, measures.join(" \u00b7 ")].filter(Boolean);
    const card = createElement("button", { className: "card", type: "button" }, [
      createElement("span", { className: "thumbnails" }, frames),
      createElement("b", {}, [item.title]),
      ...notes.map((text) => createElement("span", { className: "note" }, [text])),
    ]);
    card.addEventListener("click", () => this.setParameter("case", item.id));
    return card;
  }

  moveFocus(event) {
    const columnCount = getComputedStyle(this.cards).gridTemplateColumns.split(" ").length;
    const step = { ArrowLeft: -1, ArrowRight: 1, ArrowUp: -columnCount, ArrowDown: columnCount }[event.key];
    if (!step || event.altKey || event.metaKey) return;
    event.preventDefault();
    this.focusCard([...this.cards.children].indexOf(event.target) + step);
  }

  focusCard(position) {
    while (this.cards.children.length <= Math.min(position, this.matches.length - 1)) this.appendCards();
    this.cards.children[position]?.focus();
  }

  findOpenPosition() {
    const id = this.parameters.get("case");
    return this.matches.findIndex((item) => item.id === id);
  }

  stepCase(step) {
    const item = this.matches.at((this.findOpenPosition() + step) % this.matches.length);
    this.setParameter("case", item.id, { replace: true });
  }

  closeCase() {
    const position = this.findOpenPosition();
    if (position < 0) return;
    this.setParameter("case", "", { replace: true });
    this.focusCard(position);
  }
}

for (const root of document.querySelectorAll(".explorer")) new Explorer(root);
