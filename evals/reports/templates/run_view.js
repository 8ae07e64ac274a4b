// A run's gallery: a card shows a prompt's seeds, and an image fails if any selected question does.
const view = {
  imagesPerCard: data.cards[0].images.length,

  formatColumnTitle: (image) => `seed ${image.seed}`,

  // `atomIndices` are the questions that pass the filters. `hasAtomFilter` is whether any question filter is set.
  createMatch(card, atomIndices, hasAtomFilter, filters) {
    const isFailing = (image, index) => getCountedScores(image)[index] < PASS_THRESHOLD;
    const failingIndices = atomIndices.filter((index) => card.images.some((image) => isFailing(image, index)));
    const getScore = (image) => (hasAtomFilter ? computeMean(atomIndices.map((index) => image.scores[index])) : image.metrics[0]);
    return {
      card,
      images: card.images,
      sortKey: computeMean(card.images.filter((image) => !image.omitted).map(getScore)),
      failingImages: card.images.filter((image) => atomIndices.some((index) => isFailing(image, index))),
      highlightedIndices: filters.failures ? failingIndices : hasAtomFilter ? atomIndices : [],
    };
  },

  isVisible: (match, filters) => !filters.failures || match.failingImages.length > 0,

  // `candidates` are the matches before isVisible is applied.
  describeMatches(candidates, visibleMatches, filters) {
    const seedCount = view.imagesPerCard;
    const failureCount = candidates.reduce((sum, match) => sum + match.failingImages.length, 0);
    getElement("failure-count").textContent = failureCount;
    // Without images, the unit is a prompt, or a sample if each prompt has several seeds.
    const unit = data.hasImages ? "image" : seedCount > 1 ? "sample" : "prompt";
    const prompts = unit === "prompt" ? "" : `, in ${formatCount(visibleMatches.length, "prompt")}`;
    if (!candidates.length) return "No prompt matches these filters.";
    if (filters.failures) {
      const rule = `A question fails below ${100 * PASS_THRESHOLD}%.`;
      return `${failureCount} of ${formatCount(candidates.length * seedCount, unit)} fail${prompts}. ${rule}`;
    }
    return `${visibleMatches.length * seedCount} of ${formatCount(data.cards.length * seedCount, unit)}${prompts}.`;
  },
};
