// Matches the text of the search box against the prompts.
const Rank = { EXACT: 0, PHRASE: 1, WORDS: 2 }; // Matches are sorted by rank first.
const segmenter = new Intl.Segmenter("en", { granularity: "word" });
const wordsByText = new Map(); // Segmenting is slow, and prompts share most of their questions.
let searchIndex;

// Drops a plural s and spells out a number, so that "3 cow" and "three cows" have the same words.
function normalizeWord(word) {
  return /^(0|[1-9]\d*)$/.test(word) ? (data.numberWords[word] ?? word) : word.replace(/(?<=...)'?s$/, "");
}

// Splits text into normalized words, without case or punctuation.
function tokenizeText(text) {
  if (!wordsByText.has(text)) {
    const segments = segmenter.segment(text.normalize("NFKC").toLowerCase().replaceAll("’", "'"));
    const words = Array.from(segments, ({ segment }) => segment).filter((word) => /[^\p{P}\s]/u.test(word));
    wordsByText.set(text, words.map(normalizeWord));
  }
  return wordsByText.get(text);
}

function buildSearchIndex() {
  const entries = data.prompts.map(({ text, tags, atoms }) => {
    const texts = [text, tags.id ?? "", ...atoms.flatMap((atom) => [atom.question, atom.answer])];
    return { promptWords: tokenizeText(text), allWords: [...new Set(texts.flatMap(tokenizeText))] };
  });
  return { entries, vocabulary: new Set(entries.flatMap((entry) => entry.allWords)) };
}

// Returns a function from a prompt's index to its Rank, or to null if the prompt doesn't match `query`.
function createRanker(query) {
  const queryWords = tokenizeText(query);
  if (!queryWords.length) return () => Rank.WORDS;
  const { entries, vocabulary } = (searchIndex ??= buildSearchIndex());
  const [, numberSign, promptNumber] = query.match(/^\s*(#?)\s*(\d+)\s*$/) ?? [];
  // Only an incomplete word matches as a prefix: "giraf" finds "giraffe", but "car" doesn't find "carrot".
  const predicates = queryWords.map((queryWord) =>
    vocabulary.has(queryWord) ? (word) => word === queryWord : (word) => word?.startsWith(queryWord),
  );

  return (promptIndex) => {
    const { promptWords, allWords } = entries[promptIndex];
    if (promptIndex === Number(promptNumber)) return Rank.EXACT;
    if (numberSign || !predicates.every((predicate) => allWords.some(predicate))) return null;
    const hasPhrase = promptWords.some((_, start) => predicates.every((predicate, offset) => predicate(promptWords[start + offset])));
    if (!hasPhrase) return Rank.WORDS;
    return promptWords.length === queryWords.length ? Rank.EXACT : Rank.PHRASE;
  };
}
