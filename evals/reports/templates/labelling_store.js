// Holds the labels, mirrors them to localStorage, and saves them as labels.csv.
const getElement = (id) => document.getElementById(id);
const data = JSON.parse(getElement("data").textContent);
let labels = []; // Questions are answered in order: labels[i] belongs to data.items[i].
let hasUnsavedLabels = false; // Whether leaving the page would lose a label.

// Reads the stored labels and writes them back, so that blocked or full storage is reported before any label is at risk.
function loadLabels() {
  try {
    labels = JSON.parse(localStorage.getItem(data.storageKey)) ?? [];
  } catch {
    labels = [];
  }
  storeLabels();
}

function storeLabels() {
  let isStored = true;
  try {
    localStorage.setItem(data.storageKey, JSON.stringify(labels));
  } catch {
    isStored = false;
  }
  getElement("storage-warning").hidden = isStored;
  hasUnsavedLabels = !isStored && labels.length > 0;
}

// Returns the label for typed text. In labels.csv, a bare 1 or 0 says whether the expected answer holds, so counts are
// words. The prefix of free text also stops a spreadsheet from reading it as a formula, a number or a date.
function formatTypedLabel(kind, text) {
  if (kind === "count") return data.numberWords[Number(text)] ?? String(Number(text));
  return kind === "letter" ? text.toUpperCase() : `answer: ${text.trim()}`;
}

// Matches the command's file byte for byte: a BOM, CRLF, and quotes only where a cell needs them.
function formatCsv() {
  const quoteCell = (cell) => (/[",\r\n]/.test(cell) ? `"${cell.replaceAll('"', '""')}"` : cell);
  const rows = [data.columns, ...data.items.map((item, index) => [...item.cells, labels[index] ?? ""])];
  return `\ufeff${rows.map((row) => `${row.map(quoteCell).join(",")}\r\n`).join("")}`;
}

function saveCsv() {
  const href = URL.createObjectURL(new Blob([formatCsv()], { type: "text/csv" }));
  Object.assign(document.createElement("a"), { href, download: "labels.csv" }).click();
  hasUnsavedLabels = false;
}

addEventListener("beforeunload", (event) => hasUnsavedLabels && event.preventDefault());
