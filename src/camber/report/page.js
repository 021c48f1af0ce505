// Sorts and filters the table of layers. The page is complete without this.
const table = document.getElementById("layer-table");
const rows = [...table.tBodies[0].rows];
const headings = [...table.tHead.rows[0].cells];

headings.forEach((heading, column) => {
  heading.addEventListener("click", () => {
    const descending = heading.ariaSort !== "descending";
    const value = (row) => Number(row.cells[column].dataset.value ?? -1);
    const sorted = [...rows].sort((a, b) => (value(a) - value(b)) * (descending ? -1 : 1));
    headings.forEach((other) => (other.ariaSort = null));
    heading.ariaSort = descending ? "descending" : "ascending";
    table.tBodies[0].append(...sorted);
  });
});

document.getElementById("filter")?.addEventListener("input", ({ target }) => {
  const wanted = target.value.trim().toLowerCase();
  for (const row of rows) row.hidden = !row.cells[0].textContent.toLowerCase().includes(wanted);
});
