// One query's tokens, κ curves and attention. Users' text reaches the page only as text nodes.
const SVG_TAGS = ["svg", "text", "line", "polyline", "image"];
const PLACES = { answer: "the answer's first token", end: "the answer's last token", last: "the last token" };
const RUN_STYLES = {
  correct: ["var(--blue)", ""],
  incorrect: ["var(--vermillion)", "6 3"],
  "no answer": ["var(--ink)", ""],
  "unrelated word": ["var(--green)", "2 3"],
};
const MARKS = { deep: "deep keyword", surface: "surface keyword", answer: "answer", template: "template, or tokens left out" };
const SCALE_TICKS = [0, 0.01, 0.1, 0.25, 0.5, 1];

function element(tag, attributes = {}, ...children) {
  const node = SVG_TAGS.includes(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

// A query whose readouts coincide stores only the first.
const readoutIn = (byReadout, readout) => (Object.hasOwn(byReadout, readout) ? readout : Object.keys(byReadout)[0]);

function markClass(mark) {
  if (mark === undefined) return "token";
  if (["control", "response"].includes(mark)) return "token answer";
  return `token ${Object.hasOwn(MARKS, mark) ? mark : "span"}`;
}

function queryDetail(experiment, query, readout) {
  const parts = [element("h3", {}, query.id)];
  const runs = Object.entries(query.runs);
  for (const [name, run] of runs) {
    const tokens = run.tokens.map((text, i) => element("span", { class: markClass(run.marks[i]) }, text));
    parts.push(element("p", {}, element("b", {}, `${name}: `), ...tokens));
  }
  const marks = new Set(runs.flatMap(([, run]) => Object.values(run.marks)));
  marks.delete("control");
  const key = [...marks].map((mark) => element("span", { class: markClass(mark) }, Object.hasOwn(MARKS, mark) ? MARKS[mark] : mark));
  if (key.length) parts.push(element("p", { class: "legend" }, "Marks:", ...key));
  if (query.kappa) parts.push(...kappaChart(query.kappa[readoutIn(query.kappa, readout)]));
  for (const [name, run] of runs.filter(([, run]) => Object.keys(run.attention ?? {}).length)) {
    const place = readoutIn(run.attention, readout);
    const from = Object.hasOwn(PLACES, place) ? PLACES[place] : place;
    parts.push(element("h3", {}, `Attention from ${from}, in the ${name} run`), colourScale());
    const map = attentionMap(experiment, run, run.attention[place]);
    parts.push(element("div", { class: "scroll", tabindex: 0 }, map));
  }
  return parts;
}

function kappaChart(curves) {
  const x = (depth) => 30 + 310 * depth;
  const y = (kappa) => 160 - 150 * kappa;
  const chart = element("svg", { class: "kappa", viewBox: "0 0 350 198", role: "img", "aria-label": "κ by depth" });
  for (const tick of [0, 0.5, 1]) {
    chart.append(
      element("line", { x1: x(0), x2: x(1), y1: y(tick), y2: y(tick), stroke: "var(--rule)" }),
      element("text", { x: 24, y: y(tick) + 4, "text-anchor": "end" }, String(tick)),
      element("text", { x: x(tick), y: 177, "text-anchor": "middle" }, String(tick)),
    );
  }
  chart.append(element("text", { x: x(0.5), y: 194, "text-anchor": "middle" }, "Depth"));
  const legend = element("p", { class: "legend" });
  for (const [name, [stroke, dashes]] of Object.entries(RUN_STYLES).filter(([name]) => curves[name])) {
    const pen = { fill: "none", stroke, "stroke-width": 2, "stroke-dasharray": dashes };
    const points = curves[name].map((kappa, layer, all) => `${x(layer / (all.length - 1))},${y(kappa)}`);
    chart.append(element("polyline", { points: points.join(" "), ...pen }));
    const sample = element("svg", { width: 26, height: 8 }, element("line", { x2: 22, y1: 4, y2: 4, ...pen }));
    legend.append(element("span", {}, sample, name));
  }
  return [element("h3", {}, "κ: the preference for the right answer, in each run"), chart, legend];
}

function colourScale() {
  const ticks = SCALE_TICKS.map((weight) => element("span", { style: `left: ${100 * Math.sqrt(weight)}%` }, String(weight)));
  const bar = element("div", { class: "scale" }, ...ticks);
  return element("div", {}, element("small", {}, "Weight, as a mean over heads. Each block's row sums to 1."), bar);
}

function attentionMap({ blocks, levels }, run, weights) {
  const canvas = element("canvas", { width: weights.length / blocks.length, height: blocks.length });
  const pixels = new ImageData(canvas.width, canvas.height);
  // Only the opacity varies, so that one image and one scale serve both themes.
  [...weights].forEach((level, i) => pixels.data.set([0, 114, 220, (255 * levels.indexOf(level)) / (levels.length - 1)], 4 * i));
  canvas.getContext("2d").putImageData(pixels, 0, 0);
  const [cell, height, left] = [16, 150, 58];
  const width = cell * canvas.width;
  const map = element("svg", { width: left + width, height: height + 125, role: "img", "aria-label": "Attention by block and token" });
  const placed = { x: left, width, height, preserveAspectRatio: "none", style: "image-rendering: pixelated" };
  map.append(
    element("image", { href: canvas.toDataURL(), ...placed }),
    element("text", { y: 11 }, `Block ${blocks[0]}`),
    element("text", { y: height }, blocks.length > 1 ? `Block ${blocks.at(-1)}` : ""),
  );
  run.tokens.slice(0, canvas.width).forEach((text, i) => {
    const transform = `translate(${left + cell * i + 12} ${height + 5}) rotate(-90)`;
    const weight = ["deep", "surface"].includes(run.marks[i]) ? "bold" : "normal";
    map.append(element("text", { transform, "text-anchor": "end", "font-weight": weight }, text.replaceAll("\n", "↵")));
  });
  return map;
}
