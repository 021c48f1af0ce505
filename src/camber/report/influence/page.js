// Filters the queries. The page is complete without this.
document.getElementById("filter")?.addEventListener("input", ({ target }) => {
  const wanted = target.value.trim().toLowerCase();
  for (const article of document.querySelectorAll("article")) {
    article.hidden = !article.querySelector(".query").textContent.toLowerCase().includes(wanted);
  }
});
