// A comparison's gallery: a card shows the baseline's image and the other run's. With a question filter, its direction,
// sort key and images follow the selected questions, and otherwise the prompt's headline score.
const getDifference = ({ before, after }) => after - before;

// Returns the mean change of the questions at `atomIndices`, with the images of the one that contributes most to it.
function averageAtomChanges(card, atomIndices) {
  const changes = atomIndices.map((index) => card.atomChanges[index]);
  const [before, after] = ["before", "after"].map((key) => computeMean(changes.map((change) => change[key])));
  const [largest] = changes.toSorted((a, b) => Math.sign(after - before) * (getDifference(b) - getDifference(a)));
  return { before, after, pairIndex: largest.pairIndex };
}

function formatChange(label, change) {
  const direction = getDifference(change) < 0 ? "Worse" : "Better";
  const [before, after] = [change.before.toFixed(1), change.after.toFixed(1)];
  return `${direction}${before === after ? " by under 0.1" : ""}: ${label} ${before} → ${after}`;
}

const view = {
  imagesPerCard: 2,

  formatColumnTitle: (image, [before]) => (image === before ? "before" : "after"),

  createMatch(card, atomIndices, hasAtomFilter) {
    const change = hasAtomFilter ? averageAtomChanges(card, atomIndices) : card.change;
    const questionLabel = atomIndices.length === 1 ? "this question" : `the mean of ${atomIndices.length} questions`;
    const difference = getDifference(change);
    return {
      card,
      images: card.imagePairs[change.pairIndex],
      sortKey: difference,
      failingImages: [],
      highlightedIndices: hasAtomFilter ? atomIndices : [change.atomIndex],
      direction: difference < 0 ? "worse" : "better",
      subtitle: formatChange(hasAtomFilter ? questionLabel : data.metric, change),
    };
  },

  isVisible: ({ card, sortKey, direction }, filters) =>
    card.run === filters.run && Math.abs(sortKey) > data.tolerance && [direction, ""].includes(filters.change),

  describeMatches(candidates, visibleMatches, filters, hasAtomFilter) {
    const worseCount = visibleMatches.filter((match) => match.direction === "worse").length;
    const directions = `${worseCount} worse and ${visibleMatches.length - worseCount} better`;
    const scope = `in ${hasAtomFilter ? "the selected questions" : data.metric}, from ${data.baseline} to ${filters.run}`;
    return `${visibleMatches.length} of ${formatCount(data.prompts.length, "prompt")}: ${directions} ${scope}.`;
  },
};
