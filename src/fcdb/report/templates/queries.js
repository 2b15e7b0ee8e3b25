"use strict";
// Users' text reaches the page through textContent alone.
const experiments = JSON.parse(document.getElementById("data").textContent);
const byId = (id) => document.getElementById(id);
const readout = () => document.querySelector("[name=readout]:checked").id;
const RUN_COLOURS = { correct: "#0072B2", incorrect: "#D55E00", query: "#000000", control: "#009E73" };
const SVG_TAGS = ["svg", "g", "text", "line", "polyline", "image"];
const state = { sortBy: null, direction: 1, chosen: null };

function element(tag, attributes = {}, ...children) {
  const node = SVG_TAGS.includes(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

const finalKappa = (run) => (query) => query.runs[run]?.kappa?.[readout()].at(-1) ?? null;
const COLUMNS = {
  Id: (query) => query.id,
  Domain: (query) => query.domain,
  Category: (query) => query.category,
  Prompt: (query) => query.prompt,
  Correct: (query) => query.correct,
  Incorrect: (query) => query.incorrect,
  Response: (query) => query.response,
  Label: (query) => (query.label === null ? null : String(query.label)),
  "Final κ, unforced": finalKappa("query"),
  "Final κ, incorrect": finalKappa("incorrect"),
};

function compare(a, b) {
  if (a === null || b === null) return (a === null) - (b === null);
  return typeof a === "number" ? a - b : a.localeCompare(b, undefined, { numeric: true });
}

function drawList() {
  const { queries, total } = experiments[byId("experiment").selectedIndex];
  const columns = Object.entries(COLUMNS).filter(([, read]) => queries.some((q) => read(q) !== null));
  const search = byId("search").value.toLowerCase();
  const shown = queries.filter((q) => columns.some(([, read]) => String(read(q) ?? "").toLowerCase().includes(search)));
  const key = COLUMNS[state.sortBy];
  if (key) shown.sort((a, b) => state.direction * compare(key(a), key(b)));
  const sample = queries.length < total ? `, a random sample of the experiment's ${total}` : "";
  byId("count").textContent = `${shown.length} of ${queries.length} queries${sample}`;
  byId("list").tHead.rows[0].replaceChildren(...columns.map(([title]) => heading(title)));
  byId("list").tBodies[0].replaceChildren(...shown.map((query) => row(query, columns)));
}

function heading(title) {
  const order = state.sortBy !== title ? "none" : state.direction > 0 ? "ascending" : "descending";
  return activated(element("th", { "aria-sort": order }, title), () => {
    state.direction = state.sortBy === title ? -state.direction : 1;
    state.sortBy = title;
    drawList();
  });
}

function row(query, columns) {
  const cells = columns.map(([, read]) => element("td", {}, String(read(query) ?? "").slice(0, 300)));
  const node = element("tr", { class: query === state.chosen ? "chosen" : "" }, ...cells);
  return activated(node, () => {
    state.chosen = query;
    document.querySelector("#list .chosen")?.classList.remove("chosen");
    node.classList.add("chosen");
    drawDetail();
  });
}

function activated(node, action) {
  node.tabIndex = 0;
  node.onclick = action;
  node.onkeydown = (event) => event.key === "Enter" && action();
  return node;
}

function drawDetail() {
  const query = state.chosen;
  if (!query) return byId("detail").replaceChildren();
  const parts = [element("h3", {}, `${query.id}, at ${readout()}`)];
  const runs = Object.entries(query.runs);
  for (const [name, run] of runs.filter(([name]) => name !== "query")) {
    const tokens = run.tokens.map((text, i) => element("span", { class: `token ${run.marks[i]}` }, text));
    parts.push(element("p", {}, element("b", {}, `${name}: `), ...tokens));
  }
  parts.push(element("small", {}, "Deep keywords are blue and underlined, and surface ones amber and italic."));
  if (runs[0][1].kappa) parts.push(kappaChart(query));
  for (const [name, run] of runs.filter(([, run]) => run.attention)) {
    parts.push(element("h3", {}, `Attention from the read position in the ${name} run (mean over heads, darker is more)`));
    parts.push(element("div", { class: "scroll" }, attentionMap(run)));
  }
  byId("detail").replaceChildren(...parts);
}

function kappaChart(query) {
  const x = (depth) => 45 + 400 * depth;
  const y = (kappa) => 170 - 160 * kappa;
  const chart = element("svg", { width: 540, height: 210, role: "img", "aria-label": "κ by depth" });
  for (const tick of [0, 0.5, 1]) {
    chart.append(element("line", { x1: x(0), x2: x(1), y1: y(tick), y2: y(tick), stroke: "#ccc" }));
    chart.append(element("text", { x: 20, y: y(tick) + 4 }, String(tick)));
    chart.append(element("text", { x: x(tick) - 5, y: 186 }, String(tick)));
  }
  chart.append(element("text", { x: 2, y: y(0.75) }, "κ"), element("text", { x: x(0.46), y: 203 }, "Depth"));
  Object.entries(RUN_COLOURS).forEach(([name, colour], place) => {
    const values = query.runs[name]?.kappa[readout()];
    if (!values) return;
    const points = values.map((kappa, layer) => `${x(layer / (values.length - 1))},${y(kappa)}`).join(" ");
    chart.append(element("polyline", { points, fill: "none", stroke: colour, "stroke-width": 1.8 }));
    chart.append(element("text", { x: x(1) + 12, y: 20 + 16 * place, fill: colour }, name));
  });
  return chart;
}

function attentionMap(run) {
  const weights = Uint8Array.from(atob(run.attention[readout()]), (char) => char.charCodeAt(0));
  const canvas = element("canvas", { width: run.tokens.length, height: weights.length / run.tokens.length });
  const pixels = new ImageData(canvas.width, canvas.height);
  weights.forEach((weight, i) => pixels.data.set([0, 60, 120, weight], 4 * i));
  canvas.getContext("2d").putImageData(pixels, 0, 0);
  const [cell, height, left] = [15, 150, 50];
  const width = cell * run.tokens.length;
  const map = element("svg", { width: left + width, height: height + 90, role: "img", "aria-label": "Attention by block and token" });
  const placed = { x: left, width, height, preserveAspectRatio: "none", style: "image-rendering: pixelated" };
  map.append(element("image", { href: canvas.toDataURL(), ...placed }));
  map.append(element("text", { y: 10 }, "Block 0"), element("text", { y: height }, "Last"));
  run.tokens.forEach((text, i) => {
    const transform = `translate(${left + cell * i + 11} ${height + 5}) rotate(-90)`;
    const weight = ["deep", "surface"].includes(run.marks[i]) ? "bold" : "normal";
    map.append(element("text", { transform, "text-anchor": "end", "font-weight": weight }, text));
  });
  return map;
}

byId("experiment").append(...experiments.map(({ name }) => element("option", {}, name)));
byId("experiment").onchange = () => {
  state.chosen = null;
  drawList();
  drawDetail();
};
byId("search").oninput = drawList;
for (const choice of document.querySelectorAll("[name=readout]")) {
  choice.onchange = () => {
    drawList();
    if (state.chosen) drawDetail();
  };
}
drawList();
