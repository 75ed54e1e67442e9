// The rating page. Each answer has its own storage key and none is ever deleted, so tabs cannot erase each other's.

const ANSWER_BY_KEY = { y: "yes", n: "no", u: "unsure" };
const MAX_IMAGE_SIDE = 320;
const MAX_ENLARGEMENT = 5; // smoothly and no further: a small image is hard to read as large square pixels
const DOUBLE_TAP_MS = 400;

const getElement = (id) => document.getElementById(id);
const { run, items } = JSON.parse(getElement("data").textContent);
const keyPrefix = `advattack-ratings/${run}/`;
const unsavedValues = new Map(); // what the browser refused to store
let displayed = { rater: null, index: 0, time: 0 };

function readValue(key) {
  try {
    return unsavedValues.get(key) ?? localStorage.getItem(keyPrefix + key);
  } catch {
    return null;
  }
}

function writeValue(key, value) {
  try {
    localStorage.setItem(keyPrefix + key, value);
    unsavedValues.delete(key);
  } catch {
    unsavedValues.set(key, value);
    getElement("storage-warning").hidden = false;
  }
}

function listRaters() {
  return readValue("raters")?.split(" ") ?? [];
}

function addRater() {
  const rater = `r${crypto.getRandomValues(new Uint32Array(1))[0].toString(36)}`;
  writeValue("raters", [...listRaters(), rater].join(" "));
}

function readAnswers(rater) {
  return items.map((item) => readValue(`${rater}/${item.image}`));
}

/** Return the stored state. `index` never passes `firstUnanswered`, which is `items.length` at the end. */
function readState() {
  const rater = listRaters().at(-1);
  const answers = readAnswers(rater);
  const firstUnanswered = answers.includes(null) ? answers.indexOf(null) : items.length;
  const index = Math.min(Number(readValue(`${rater}/index`)), firstUnanswered);
  return { rater, answers, firstUnanswered, index };
}

function render() {
  if (!listRaters().length) addRater();
  const { rater, answers, firstUnanswered, index } = readState();
  const answerCount = answers.filter(Boolean).length;
  const item = items[index];
  displayed = { rater, index, time: performance.now() };
  getElement("progress").value = answerCount;
  const position = item ? `Image ${index + 1}. ` : "";
  getElement("count").textContent = `${position}${answerCount} of ${items.length} answered`;
  getElement("asking").hidden = !item;
  getElement("done").hidden = Boolean(item);
  getElement("back").disabled = index === 0;
  getElement("forward").disabled = index === firstUnanswered;
  getElement("save").disabled = !listRaters().flatMap(readAnswers).some(Boolean);
  getElement("new-rater").disabled = !answerCount;
  for (const answer of Object.values(ANSWER_BY_KEY)) {
    getElement(answer).ariaPressed = String(answer === answers[index]);
  }
  if (item) {
    getElement("asked").textContent = `\u201c${item.asked}\u201d`;
    getElement("image").src = item.src;
  }
}

function recordAnswer(answer) {
  const { rater, index } = readState();
  // If another tab has moved on unnoticed, the answer is about an image that is no longer current.
  if (rater === displayed.rater && index === displayed.index && index < items.length) {
    writeValue(`${rater}/${items[index].image}`, answer);
    writeValue(`${rater}/index`, index + 1);
  }
  render();
}

function moveBy(step) {
  const { rater, index } = readState();
  writeValue(`${rater}/index`, Math.max(0, Math.min(index + step, readState().firstUnanswered)));
  render();
}

function downloadAnswers() {
  const rows = listRaters().flatMap((rater) =>
    readAnswers(rater).flatMap((answer, index) =>
      answer ? [`${rater},${items[index].image},${answer},${run}\r\n`] : [],
    ),
  );
  if (!rows.length) return;
  const file = new Blob(["rater,image,answer,run\r\n", ...rows], { type: "text/csv" });
  const link = Object.assign(document.createElement("a"), { download: "ratings.csv" });
  link.href = URL.createObjectURL(file);
  link.click();
}

function isRepeatedClick(event) {
  const isDoubleTap = event.pointerType === "touch" && performance.now() - displayed.time < DOUBLE_TAP_MS;
  return event.detail > 1 || isDoubleTap;
}

for (const answer of Object.values(ANSWER_BY_KEY)) {
  getElement(answer).addEventListener("click", (event) => isRepeatedClick(event) || recordAnswer(answer));
}
getElement("back").addEventListener("click", () => moveBy(-1));
getElement("forward").addEventListener("click", () => moveBy(1));
getElement("save").addEventListener("click", downloadAnswers);
getElement("new-rater").addEventListener("click", () => {
  if (confirm("Start again as another person? The answers so far stay in the saved file.")) addRater();
  render();
});
getElement("image").addEventListener("load", ({ target }) => {
  const scale = MAX_IMAGE_SIDE / Math.max(target.naturalWidth, target.naturalHeight);
  target.width = Math.min(MAX_ENLARGEMENT, scale) * target.naturalWidth;
});
addEventListener("keydown", (event) => {
  if (event.ctrlKey || event.metaKey || event.altKey) return;
  const key = event.key.toLowerCase();
  if (key === "backspace" || key === "arrowleft") moveBy(-1);
  else if (key === "arrowright") moveBy(1);
  else if (event.repeat)
    event.preventDefault(); // a held key, Enter on a button too, would answer unseen images
  else if (key in ANSWER_BY_KEY) recordAnswer(ANSWER_BY_KEY[key]);
  else if (key === "s") downloadAnswers();
});
addEventListener("storage", render);
addEventListener("beforeunload", (event) => {
  if (unsavedValues.size && readState().answers.some(Boolean)) event.preventDefault();
});
render();
