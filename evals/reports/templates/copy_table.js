// Each button has its table's text in `data-text`, already escaped for its format.
for (const button of document.querySelectorAll(".copy button")) {
  const table = button.closest(".table");
  const status = table.querySelector(".copy span");
  const textarea = table.querySelector("textarea");
  button.addEventListener("click", async () => {
    try {
      await navigator.clipboard.writeText(button.dataset.text);
      textarea.hidden = true;
      status.textContent = `Copied ${button.value}`;
    } catch {
      // Browsers deny the clipboard to a page that is served over plain HTTP or shown in another site's frame.
      textarea.hidden = false;
      textarea.value = button.dataset.text;
      textarea.select();
      status.textContent = "Copy the selected text";
    }
  });
  button.addEventListener("blur", () => {
    if (textarea.hidden) status.textContent = "";
  });
}
