// The dialog with an enlarged image. It steps through the images of every match, including cards not yet rendered.
const lightbox = getElement("lightbox");
let slides = []; // { match, image }
let slideIndex = 0;

function openLightbox(matches, selectedImage) {
  slides = matches.flatMap((match) => match.images.filter(getThumbnail).map((image) => ({ match, image })));
  showSlide(slides.findIndex(({ image }) => image === selectedImage));
  lightbox.showModal();
}

// `index` wraps around at both ends.
function showSlide(index) {
  slideIndex = (index + slides.length) % slides.length;
  const { match, image } = slides[slideIndex];
  const { prompt } = match.card;
  getElement("slide-number").textContent = `${slideIndex + 1} of ${slides.length}`;
  const content = getElement("lightbox-content");
  content.replaceChildren();

  const figure = appendElement(content, "figure");
  const element = appendElement(figure, "img", { src: getThumbnail(image), alt: prompt.text });
  // The higher-resolution preview replaces the thumbnail if it loads, which needs the run's previews/ directory.
  if (image.preview) Object.assign(new Image(), { onload: () => (element.src = image.preview), src: image.preview });
  appendCaption(figure, image);

  const details = appendElement(content, "div");
  appendTitle(details, prompt, [image]).id = "lightbox-title";
  appendSubtitle(details, match);
  appendQuestionTable(details, prompt, [image], match.highlightedIndices);
  lightbox.scrollTop = 0;
}

getElement("previous-slide").addEventListener("click", () => showSlide(slideIndex - 1));
getElement("next-slide").addEventListener("click", () => showSlide(slideIndex + 1));
lightbox.addEventListener("keydown", ({ key, altKey }) => {
  const step = { ArrowLeft: -1, ArrowRight: 1 }[key];
  if (step && !altKey) showSlide(slideIndex + step);
});
lightbox.addEventListener("click", ({ target }) => target === lightbox && lightbox.close()); // A click on the backdrop.
