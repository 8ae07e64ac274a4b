// Renders a prompt's card. User text is only ever assigned to textContent or to a property.
const PASS_THRESHOLD = 0.5; // A question fails below this score.
const MAX_BOLD_LENGTH = 120; // In characters. A longer prompt has normal weight, which takes fewer lines.
const getElement = (id) => document.getElementById(id);
const data = JSON.parse(getElement("data").textContent);
const computeMean = (values) => values.reduce((sum, value) => sum + value, 0) / values.length;
const formatPercent = (value) => (100 * value).toFixed(1);
const formatProbability = (value) => (value > 0 && value < 0.001 ? "<0.1%" : `${formatPercent(value)}%`);
const formatCount = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;
const getThumbnail = (image) => data.thumbnails[image.thumbnail];
// The scores as the headline metrics count them: 0 or 1 in some benchmarks, and limited by any dependencies.
const getCountedScores = (image) => image.counted ?? image.scores;
const formatImageLabel = (image) => (image.run ? `${image.run}, seed ${image.seed}` : `seed ${image.seed}`);

function appendElement(parent, tag, properties = {}) {
  return parent.appendChild(Object.assign(document.createElement(tag), properties));
}

function appendQuestionHeader(table, images) {
  const head = appendElement(table, "thead");
  const row = appendElement(head, "tr");
  const rowSpan = images.length > 1 ? 2 : 1;
  for (const textContent of ["Question", "Expected"]) appendElement(row, "th", { textContent, rowSpan });
  appendElement(row, "th", { textContent: "P(expected)", colSpan: images.length });
  if (images.length === 1) return;
  const imageRow = appendElement(head, "tr");
  for (const image of images) appendElement(imageRow, "th", { textContent: view.formatColumnTitle(image, images) });
}

// Appends a table with a row per question, and the score and the judge's answer for each image.
function appendQuestionTable(parent, prompt, images, highlightedIndices) {
  const container = appendElement(parent, "div", { className: "scroll" });
  const table = appendElement(container, "table", { className: "questions" });
  appendQuestionHeader(table, images);
  const body = appendElement(table, "tbody");
  prompt.atoms.forEach((atom, index) => {
    const row = appendElement(body, "tr", { className: highlightedIndices.includes(index) ? "highlighted" : "" });
    const number = data.hasDependencies ? `${index + 1}. ` : "";
    const question = appendElement(row, "td", { textContent: number + atom.question, className: "question" });
    if (atom.parents) {
      const textContent = ` Needs ${atom.parents.map((parent) => parent + 1).join(", ")}.`;
      appendElement(question, "span", { textContent, className: "parents" });
    }
    appendElement(row, "td", { textContent: atom.answer, className: "expected" });
    for (const image of images) appendAnswerCell(row, image, index);
  });
}

function appendAnswerCell(row, image, index) {
  if (image.omitted) return appendElement(row, "td", { textContent: "–" });
  const { answers, scores } = image;
  const counted = getCountedScores(image)[index];
  const cell = appendElement(row, "td", { className: counted < PASS_THRESHOLD ? "bad" : "" });
  appendElement(cell, "span", { textContent: formatProbability(scores[index]), className: "score" });
  if (scores[index] > PASS_THRESHOLD && counted <= PASS_THRESHOLD) {
    appendElement(cell, "span", { textContent: ` → ${formatProbability(counted)}`, className: "limited" });
  }
  if (!answers) return;
  // The answer has its own line and a label, because "No 28%" would read as the probability of No.
  const note = image.lowProbabilityIndices?.includes(index) ? `, but under ${100 * PASS_THRESHOLD}%` : "";
  cell.append(" ");
  appendElement(cell, "span", { textContent: `judge: ${answers[index] || "(blank)"}${note}`, className: "judge-answer" });
}

function appendCaption(figure, image) {
  const caption = appendElement(figure, "figcaption", { textContent: formatImageLabel(image) });
  if (image.omitted) return caption.append(" · black, and omitted from the score");
  data.metricLabels.forEach((label, index) => {
    caption.append(" · ");
    appendElement(caption, "span", { textContent: `${label} ${formatPercent(image.metrics[index])}` });
  });
  if (image.refused) appendElement(caption, "p", { textContent: "The model refused this prompt.", className: "bad" });
}

function appendTitle(parent, prompt, images) {
  const title = appendElement(parent, "h3", { textContent: prompt.text });
  title.classList.toggle("long", prompt.text.length > MAX_BOLD_LENGTH);
  for (const rewrite of new Set(images.map((image) => image.rewrite).filter(Boolean))) {
    appendElement(parent, "p", { textContent: `Rewritten as: ${rewrite}` });
  }
  return title;
}

// A prompt's number is its prompt_index in atoms.csv.
function appendSubtitle(parent, { card, subtitle }) {
  const tags = Object.entries(card.prompt.tags).map(([key, value]) => value && `${key} ${value}`);
  const textContent = [`#${card.promptIndex}`, subtitle, ...tags].filter(Boolean).join(" · ");
  appendElement(parent, "p", { textContent, className: "subtitle" });
}

// `match` comes from view.createMatch: { card, images, sortKey, highlightedIndices, failingImages, subtitle }.
function appendCard(match, onImageClick) {
  const { card: { prompt }, images } = match;
  const article = appendElement(getElement("cards"), "article");
  appendTitle(article, prompt, images);
  appendSubtitle(article, match);
  const imageRow = appendElement(article, "div", { className: "images" });
  for (const image of images) {
    const figure = appendElement(imageRow, "figure", { className: match.failingImages.includes(image) ? "failing" : "" });
    const src = getThumbnail(image);
    if (src) {
      const button = appendElement(figure, "button", { type: "button", onclick: () => onImageClick(image) });
      appendElement(button, "img", { src, alt: `Enlarge ${formatImageLabel(image)} of: ${prompt.text}` });
    }
    appendCaption(figure, image);
  }
  appendQuestionTable(article, prompt, images, match.highlightedIndices);
}
