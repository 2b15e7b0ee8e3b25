// The table of queries, and the state of the page's switches.
const experiments = JSON.parse(document.getElementById("data").textContent);
const byId = (id) => document.getElementById(id);
const list = byId("list");
const readoutButtons = document.querySelectorAll("[name=readout]");
// It is kept in the history, and not by the form, which a browser refills without telling anyone.
const state = { readout: readoutButtons[0]?.id ?? "answer", experiment: 0, search: "", sortBy: null, direction: 1, chosen: null };
Object.assign(state, history.state);
if (state.experiment >= experiments.length) state.experiment = 0;

const remember = () => history.replaceState(state, "");
const current = () => experiments[state.experiment];

function columnsOf({ columns, curves }) {
  const finalValue = (run) => (query) => curvesOf(curves, query, state.readout)?.[run]?.at(-1) ?? "";
  return [
    ["id", (query) => query.id],
    ...columns.map((name, place) => [name, (query) => query.cells[place]]),
    ...Object.entries(curves?.final_columns ?? {}).map(([run, heading]) => [heading, finalValue(run)]),
  ];
}

function compare(a, b) {
  if (a === "" || b === "") return (a === "") - (b === "");
  return Number.isNaN(a - b) ? String(a).localeCompare(b, undefined, { numeric: true }) : a - b;
}

function drawHeadings() {
  const headings = columnsOf(current()).map(([title], place) => {
    const button = element("button", { type: "button" }, title);
    button.addEventListener("click", () => {
      update({ sortBy: place, direction: state.sortBy === place ? -state.direction : 1 });
    });
    return element("th", { scope: "col" }, button);
  });
  list.tHead.rows[0].replaceChildren(...headings);
}

function drawRows() {
  const { queries, total } = current();
  const readers = columnsOf(current()).map(([, read]) => read);
  const words = state.search.toLowerCase().split(/\s+/);
  const shown = queries.filter((query) => {
    const text = readers.map((read) => read(query)).join("\n").toLowerCase();
    return words.every((word) => text.includes(word));
  });
  const key = readers[state.sortBy];
  if (key) shown.sort((a, b) => state.direction * compare(key(a), key(b)));
  [...list.tHead.rows[0].cells].forEach((heading, place) => {
    heading.ariaSort = place !== state.sortBy ? "none" : state.direction > 0 ? "ascending" : "descending";
  });
  const sample = queries.length < total ? `, a random sample of the experiment's ${total.toLocaleString("en")}` : "";
  byId("count").textContent = `${shown.length} of ${queries.length} rows${sample}`;
  const cell = (text) => element("td", { class: text.length > 80 ? "long longer" : text.length > 24 ? "long" : "" }, text);
  const rows = shown.map((query) => element("tr", { tabindex: -1, "data-id": query.id }, ...readers.map((read) => cell(String(read(query))))));
  list.tBodies[0].replaceChildren(...rows);
  // One row is a stop for Tab, so that one press leaves the table.
  (rows.find((row) => row.dataset.id === state.chosen) ?? rows[0])?.setAttribute("tabindex", 0);
}

function choose(id) {
  state.chosen = id;
  for (const row of list.tBodies[0].rows) row.classList.toggle("chosen", row.dataset.id === id);
  const query = current().queries.find((each) => each.id === id);
  byId("detail").replaceChildren(...(query ? queryDetail(current(), query, state.readout) : []));
  remember();
}

function update(changes) {
  Object.assign(state, changes);
  if ("experiment" in changes) drawHeadings();
  for (const choice of readoutButtons) choice.checked = choice.id === state.readout;
  byId("experiment").selectedIndex = state.experiment;
  if (byId("search").value !== state.search) byId("search").value = state.search;
  drawRows();
  choose(state.chosen);
}

function focusRow(row) {
  if (!row) return;
  list.querySelector("tr[tabindex='0']").tabIndex = -1;
  row.tabIndex = 0;
  row.focus();
}

const ROW_KEYS = {
  ArrowDown: (row) => focusRow(row.nextElementSibling),
  ArrowUp: (row) => focusRow(row.previousElementSibling),
  Home: (row) => focusRow(row.parentNode.firstElementChild),
  End: (row) => focusRow(row.parentNode.lastElementChild),
  Enter: (row) => choose(row.dataset.id),
  " ": (row) => choose(row.dataset.id),
  Escape: () => choose(null),
};
list.tBodies[0].addEventListener("keydown", (event) => {
  if (!Object.hasOwn(ROW_KEYS, event.key) || event.altKey || event.ctrlKey || event.metaKey) return;
  event.preventDefault();
  ROW_KEYS[event.key](event.target.closest("tr"));
});
list.tBodies[0].addEventListener("click", (event) => {
  const row = event.target.closest("tr");
  focusRow(row);
  choose(row.dataset.id);
});
byId("experiment").append(...experiments.map(({ name }) => element("option", {}, name)));
byId("experiment").addEventListener("change", (event) => {
  update({ experiment: event.target.selectedIndex, sortBy: null, chosen: null });
});
byId("search").addEventListener("input", (event) => update({ search: event.target.value }));
for (const choice of readoutButtons) {
  choice.addEventListener("change", () => update({ readout: choice.id }));
}
// A link within the page makes a new entry in the history, which needs the state too.
addEventListener("hashchange", remember);
update(state);
