// Shows the first unanswered question, and handles input. User text is only ever assigned to textContent.
const SKIP_LABEL = "can't tell";
const LOCK_MILLISECONDS = 400; // Answers are ignored for this long after an image appears, to absorb a double tap.
const ENTRY_PROPERTIES = {
  count: { ariaLabel: "Count", placeholder: "10+", inputMode: "numeric", pattern: "[0-9]{1,4}", title: "A whole number" },
  letter: { ariaLabel: "Letter", placeholder: "The option's letter", inputMode: "text", pattern: "[A-Za-z]", title: "One letter" },
  text: { ariaLabel: "Answer", placeholder: "Your answer", inputMode: "text", pattern: ".*\\S.*", title: "Your answer" },
};
const [main, entry, zoom, viewer] = ["main", "entry", "zoom", "viewer"].map(getElement);
const answerButtons = [...document.querySelectorAll("[data-kind]")];
const getCurrentItem = () => data.items[labels.length];
const isLocked = () => main.classList.contains("locked");
const setStatus = (text) => (getElement("status").textContent = text);
let renderCount = 0;

function renderPage() {
  const item = getCurrentItem();
  renderCount += 1;
  main.classList.add("locked");
  getElement("progress").value = labels.length;
  getElement("progress-text").textContent = `${labels.length} of ${data.items.length} answered`;
  getElement("undo").disabled = !labels.length;
  main.classList.toggle("finished", !item);
  viewer.hidden = !item;
  getElement("end").hidden = Boolean(item);
  if (item) renderQuestion(item);
  else renderEnd();
}

async function renderQuestion({ question, kind, imageIndex }) {
  getElement("question-number").textContent = `Question ${labels.length + 1}:`;
  getElement("question").textContent = question;
  getElement("answers").className = kind;
  for (const button of answerButtons) button.hidden = button.dataset.kind !== kind;
  entry.hidden = getElement("submit").hidden = kind === "yes_no";
  Object.assign(entry, { value: "", ...ENTRY_PROPERTIES[kind] });
  // Focusing the field of a count would open a phone's keyboard over the digit buttons.
  (kind === "text" || kind === "letter" ? entry : getElement("heading")).focus();
  zoom.ariaPressed = "false";

  const renderIndex = renderCount;
  getElement("image").src = data.imageUrls[imageIndex];
  await Promise.allSettled([getElement("image").decode()]); // It rejects if an undo replaces the image first.
  setTimeout(() => renderIndex === renderCount && main.classList.remove("locked"), LOCK_MILLISECONDS);
}

function renderEnd() {
  const skippedCount = labels.filter((label) => label === SKIP_LABEL).length;
  getElement("end-counts").textContent = `${labels.length - skippedCount} labelled, ${skippedCount} marked "Can't tell".`;
  getElement("end-title").focus();
}

function setLabels(newLabels, status) {
  labels = newLabels;
  storeLabels();
  renderPage();
  setStatus(status);
}

function addLabel(label) {
  if (!isLocked()) setLabels([...labels, label], `Recorded "${label}" for: ${getCurrentItem().question}`);
}

// Toggles the zoom, and centers the viewer on the point at these fractions of its width and height.
function toggleZoom(x = 0.5, y = 0.5) {
  zoom.ariaPressed = String(zoom.ariaPressed !== "true");
  viewer.scrollTo(x * zoom.offsetWidth - viewer.clientWidth / 2, y * zoom.offsetHeight - viewer.clientHeight / 2);
  zoom.focus({ preventScroll: true }); // The arrow keys then scroll the viewer.
}

function handleKey(event) {
  if (event.ctrlKey || event.metaKey || event.altKey || event.isComposing || getElement("help").open) return;
  const key = event.key.toLowerCase();
  const kind = getCurrentItem()?.kind;
  const isTyping = event.target === entry && kind !== "count";
  const isAnswerKey = key.length === 1 || key === "enter";
  if (isAnswerKey && (event.repeat || (isTyping && isLocked()))) return event.preventDefault();
  if (key === "escape" && event.target === entry) return getElement("heading").focus();
  if (isTyping) return;
  if (kind === "count" && /^[0-9]$/.test(key)) {
    if (isLocked()) event.preventDefault();
    else if (event.target !== entry) {
      entry.value = ""; // Typing 3, zooming and typing 3 again must not give 33.
      entry.focus(); // The digit then goes to the field.
    }
    return;
  }
  const shortcuts = [...document.querySelectorAll("[aria-keyshortcuts]")];
  const button = shortcuts.find((each) => each.ariaKeyShortcuts.toLowerCase() === key && !each.closest("[hidden]"));
  if (button) {
    event.preventDefault();
    button.click();
  }
}

for (const button of answerButtons) button.addEventListener("click", () => addLabel(button.value));
getElement("answers").addEventListener("submit", (event) => {
  event.preventDefault();
  addLabel(formatTypedLabel(getCurrentItem().kind, entry.value));
});
// Without this, a second tap on OK would report the next question's empty field as invalid.
getElement("submit").addEventListener("click", (event) => isLocked() && event.preventDefault());
getElement("skip").addEventListener("click", () => addLabel(SKIP_LABEL));
getElement("undo").addEventListener("click", () => setLabels(labels.slice(0, -1), `Removed "${labels.at(-1)}". Answer again.`));
zoom.addEventListener("click", ({ detail, offsetX, offsetY }) => {
  if (detail) toggleZoom(offsetX / zoom.offsetWidth, offsetY / zoom.offsetHeight);
  else toggleZoom(); // A click from the keyboard has no position.
});
for (const id of ["save", "final-save"]) {
  getElement(id).addEventListener("click", () => {
    saveCsv();
    setStatus(`Downloading labels.csv, with ${labels.length} of ${data.items.length} answered.`);
  });
}
getElement("help-button").addEventListener("click", () => getElement("help").showModal());
getElement("reset").addEventListener("click", () => {
  if (!confirm("Delete all labels of this audit from this browser? Saved files are unchanged.")) return;
  getElement("help").close();
  setLabels([], "All labels were deleted.");
});
addEventListener("keydown", handleKey);
// Another tab of the same audit changed the labels. Adopting them keeps this tab from overwriting them.
addEventListener("storage", ({ key, newValue }) => {
  if (key !== data.storageKey || newValue === null) return;
  labels = JSON.parse(newValue);
  renderPage();
  setStatus("Updated from another tab.");
});

loadLabels();
main.hidden = false;
renderPage();
setStatus(labels.length ? "Restored your earlier labels." : "If an object is missing, answer No, or 0.");
