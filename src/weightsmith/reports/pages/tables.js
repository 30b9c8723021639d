function key(row, column) {
  const number = Number(row.cells[column].dataset.key);
  return Number.isNaN(number) ? Number.MAX_VALUE : number; // an undefined figure sorts as the largest
}

for (const table of document.querySelectorAll(".sortable")) {
  const body = table.tBodies[0];
  const headings = [...table.tHead.rows[0].cells];

  headings.forEach((heading, column) =>
    heading.addEventListener("click", () => {
      const current = heading.getAttribute("aria-sort");
      const ascending = current ? current === "descending" : column === 0;
      headings.forEach((other) => other.removeAttribute("aria-sort"));
      heading.setAttribute("aria-sort", ascending ? "ascending" : "descending");
      const sign = ascending ? 1 : -1;
      body.append(...[...body.rows].sort((a, b) => sign * (key(a, column) - key(b, column))));
    }),
  );

  document.getElementById("filter")?.addEventListener("input", (event) => {
    for (const row of body.rows) row.hidden = !row.cells[0].textContent.includes(event.target.value);
  });
}
