// Filters the cards and renders them a page at a time. `view` holds what differs between a run and a comparison.
// The filters are stored in the URL fragment, so that links, reloads and the Back button preserve them.
const PAGE_SIZE = 48;
const observer = new IntersectionObserver((entries) => entries.at(-1).isIntersecting && renderNextPage(), { rootMargin: "600px" });
const controls = [...getElement("filters").elements];
const getValue = (control) => (control.type === "checkbox" ? (control.checked ? "1" : "") : control.value);
const getDefaultValue = (control) => control.options?.[0].value ?? "";
let visibleMatches = [];

// A control that `parameters` doesn't name gets its default value.
function setControls(parameters) {
  for (const control of controls) {
    const value = parameters.get(control.id) ?? getDefaultValue(control);
    if (control.type === "checkbox") control.checked = value === "1";
    else control.value = value;
    if (control.selectedIndex === -1) control.selectedIndex = 0; // The link was for another run's page.
  }
}

function writeFragment() {
  const changedControls = controls.filter((control) => getValue(control) !== getDefaultValue(control));
  const parameters = new URLSearchParams(changedControls.map((control) => [control.id, getValue(control)]));
  history.replaceState(null, "", `#${parameters.toString() || "gallery"}`);
}

function renderNextPage() {
  const cards = getElement("cards");
  for (const match of visibleMatches.slice(cards.childElementCount, cards.childElementCount + PAGE_SIZE)) {
    appendCard(match, (image) => openLightbox(visibleMatches, image));
  }
  getElement("truncation").hidden = cards.childElementCount === visibleMatches.length;
  getElement("rendered-count").textContent = `The first ${cards.childElementCount} of ${visibleMatches.length} prompts are shown.`;
  // An observer reports only changes. Observing again also reports a button that stayed within the margin.
  observer.disconnect();
  observer.observe(getElement("more"));
}

function applyFilters() {
  const filters = Object.fromEntries(controls.map((control) => [control.id, getValue(control)]));
  const getSearchRank = createRanker(filters.text);
  const matchesTags = ({ tags }) => Object.keys(tags).every((key) => !filters[key] || filters[key] === tags[key]);
  const hasAtomFilter = Object.keys(data.prompts[0].atoms[0].tags).some((key) => filters[key]); // All have the same keys.
  const candidates = [];
  for (const card of data.cards) {
    const { prompt } = card;
    const atomIndices = [...prompt.atoms.keys()].filter((index) => matchesTags(prompt.atoms[index]));
    const searchRank = getSearchRank(card.promptIndex);
    if (atomIndices.length && matchesTags(prompt) && searchRank !== null) {
      candidates.push({ ...view.createMatch(card, atomIndices, hasAtomFilter, filters), searchRank });
    }
  }
  visibleMatches = candidates.filter((match) => view.isVisible(match, filters));
  const sign = { worst: 1, best: -1, file: 0 }[filters.order];
  visibleMatches.sort((a, b) => a.searchRank - b.searchRank || sign * (a.sortKey - b.sortKey) || a.card.promptIndex - b.card.promptIndex);
  getElement("count").textContent = view.describeMatches(candidates, visibleMatches, filters, hasAtomFilter);
  getElement("cards").replaceChildren();
  renderNextPage();
}

function applyFragment() {
  const parameters = new URLSearchParams(location.hash.slice(1));
  setControls(parameters);
  lightbox.close();
  applyFilters();
  if (!controls.some((control) => parameters.has(control.id))) return;
  // The fragment names no element, so the browser moves neither the viewport nor the focus.
  getElement("gallery").scrollIntoView();
  getElement("count").focus({ preventScroll: true });
}

function applyControls() {
  writeFragment();
  applyFilters();
}

// The selected run of a comparison is not a filter, so it stays.
function resetFilters() {
  setControls(new URLSearchParams({ run: getElement("run")?.value }));
  applyControls();
}

for (const card of data.cards) card.prompt = data.prompts[card.promptIndex];
getElement("cards").style.setProperty("--images", view.imagesPerCard);
getElement("filters").addEventListener("submit", (event) => event.preventDefault());
getElement("filters").addEventListener("input", applyControls);
getElement("reset-filters").addEventListener("click", resetFilters);
// A second click on the same link fires no hashchange event.
for (const link of document.querySelectorAll("a.filter")) {
  link.addEventListener("click", () => link.hash === location.hash && applyFragment());
}
getElement("more").addEventListener("click", renderNextPage);
addEventListener("hashchange", applyFragment);
applyFragment();
