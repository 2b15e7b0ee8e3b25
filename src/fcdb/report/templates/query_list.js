// The table of queries, and the state of the page's switches.
const experiments = JSON.parse(document.getElementById("data").textContent);
const byId = (id) => document.getElementById(id);
const list = byId("list");
const readoutButtons = document.querySelectorAll("[name=readout]");
// It is kept in the history, and not by the form, which a browser refills without telling anyone.
const state = { readout: readoutButtons[0]?.id ?? "answer", experiment: 0, search: "", sortBy: null, direction: 1, chosen: null };
Object.assign(state, history.state);
if (state.experiment >= experiments.length) state.experiment = 0;

const addressed = () => new URLSearchParams(location.hash.slice(1));
// The address must not go on naming a query that is no longer shown.
const remember = () => history.replaceState(state, "", state.chosen === null && addressed().has("query") ? "#queries" : undefined);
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

function matching(experiment) {
  const readers = columnsOf(experiment).map(([, read]) => read);
  const words = state.search.toLowerCase().split(/\s+/);
  return experiment.queries.filter((query) => {
    const text = readers.map((read) => read(query)).join("\n").toLowerCase();
    return words.every((word) => text.includes(word));
  });
}

const showExperiment = (experiment) => update({ experiment, sortBy: null, chosen: null });

function drawOtherMatches() {
  const buttons = experiments.flatMap((experiment, place) => {
    const count = state.search.trim() && place !== state.experiment ? matching(experiment).length : 0;
    const button = element("button", { type: "button" }, `${count} in ${experiment.name}`);
    button.addEventListener("click", () => {
      showExperiment(place);
      focusItem(list.tBodies[0].rows[0]);
    });
    return count ? [button] : [];
  });
  byId("elsewhere").replaceChildren(...buttons);
}

function drawRows() {
  const { queries, total } = current();
  const readers = columnsOf(current()).map(([, read]) => read);
  const shown = matching(current());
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
  (rows.find((row) => row.dataset.id === state.chosen) ?? rows[0])?.setAttribute("tabindex", 0);
}

function drawChosen() {
  for (const row of list.tBodies[0].rows) row.classList.toggle("chosen", row.dataset.id === state.chosen);
  const query = current().queries.find((each) => each.id === state.chosen);
  byId("detail").replaceChildren(...(query ? queryDetail(current(), query, state.readout) : []));
}

function update(changes) {
  Object.assign(state, changes);
  if ("experiment" in changes) drawHeadings();
  for (const choice of readoutButtons) choice.checked = choice.id === state.readout;
  byId("experiment").selectedIndex = state.experiment;
  if (byId("search").value !== state.search) byId("search").value = state.search;
  drawRows();
  drawOtherMatches();
  drawChosen();
  remember();
}

function choose(id) {
  state.chosen = id;
  drawChosen();
  const address = id === null ? "queries" : new URLSearchParams({ experiment: current().name, query: id });
  history.pushState(state, "", `#${address}`);
  byId(id === null ? "queries" : "detail").scrollIntoView();
}

// Show the query that the address names, or none if it names a section.
function followAddress() {
  const named = addressed();
  const experiment = experiments.findIndex(({ name }) => name === named.get("experiment"));
  if (experiment < 0) return update({ experiment: state.experiment, chosen: null });
  update({ experiment, chosen: named.get("query"), sortBy: experiment === state.experiment ? state.sortBy : null });
  byId("detail").scrollIntoView();
}

list.tBodies[0].addEventListener("keydown", (event) => event.key === "Escape" && choose(null));
list.tBodies[0].addEventListener("click", (event) => {
  const row = event.target.closest("tr");
  focusItem(row);
  choose(row.dataset.id);
});
byId("experiment").append(...experiments.map(({ name }) => element("option", {}, name)));
byId("experiment").addEventListener("change", (event) => showExperiment(event.target.selectedIndex));
byId("search").addEventListener("input", (event) => {
  update({ search: event.target.value });
  const other = experiments.findIndex((experiment) => matching(experiment).length);
  if (!matching(current()).length && other >= 0) showExperiment(other);
});
for (const choice of readoutButtons) {
  choice.addEventListener("change", () => update({ readout: choice.id }));
}
addEventListener("hashchange", followAddress);
followAddress();
