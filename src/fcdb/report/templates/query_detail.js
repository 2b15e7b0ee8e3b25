// One query's tokens, curves and attention. Users' text reaches the page only as text nodes.
const SVG_TAGS = ["svg", "text", "line", "polyline", "image"];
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

// Users choose the names of queries, spans and readouts, so a name may be "constructor".
const lookUp = (byName, name) => (Object.hasOwn(byName, name) ? byName[name] : undefined);
const markOf = ({ marks }, name) => lookUp(marks, name) ?? { label: name, style: name === undefined ? "" : "span" };

function curvesOf(curves, query, readout) {
  const byReadout = curves && lookUp(curves.values, query.id);
  return byReadout?.[readoutIn(byReadout, readout)];
}

function queryDetail(experiment, query, readout) {
  const parts = [element("h3", {}, query.id)];
  const runs = Object.entries(query.runs);
  const token = ({ style }, text) => element("span", { class: `token ${style}` }, text);
  for (const [name, run] of runs) {
    const tokens = run.tokens.map((text, i) => token(markOf(experiment, run.marks[i]), text));
    parts.push(element("p", {}, element("b", {}, `${name}: `), ...tokens));
  }
  const marks = new Set(runs.flatMap(([, run]) => Object.values(run.marks)));
  const listed = [...marks].map((name) => markOf(experiment, name)).filter(({ label }) => label !== null);
  const key = listed.map((mark) => token(mark, mark.label));
  if (key.length) parts.push(element("p", { class: "legend" }, "Marks:", ...key));
  const byRun = curvesOf(experiment.curves, query, readout);
  if (byRun) parts.push(...curveChart(experiment.curves, byRun));
  for (const [name, run] of runs.filter(([, run]) => Object.keys(run.attention ?? {}).length)) {
    const place = readoutIn(run.attention, readout);
    const from = lookUp(experiment.readouts, place) ?? place;
    parts.push(element("h3", {}, `Attention from ${from}, in the ${name} run`), colourScale());
    const map = attentionMap(experiment, run, run.attention[place]);
    parts.push(element("div", { class: "scroll", tabindex: 0 }, map));
  }
  return parts;
}

function curveChart({ title, name, limits: [low, high], lines }, byRun) {
  const x = (depth) => 30 + 310 * depth;
  const y = (share) => 160 - 150 * share;
  const chart = element("svg", { class: "curves", viewBox: "0 0 350 198", role: "img", "aria-label": `${name} by depth` });
  for (const tick of [0, 0.5, 1]) {
    chart.append(
      element("line", { x1: x(0), x2: x(1), y1: y(tick), y2: y(tick), stroke: "var(--rule)" }),
      element("text", { x: 24, y: y(tick) + 4, "text-anchor": "end" }, String(low + tick * (high - low))),
      element("text", { x: x(tick), y: 177, "text-anchor": "middle" }, String(tick)),
    );
  }
  chart.append(element("text", { x: x(0.5), y: 194, "text-anchor": "middle" }, "Depth"));
  const legend = element("p", { class: "legend" });
  for (const [run, [stroke, dashes]] of Object.entries(lines).filter(([run]) => byRun[run])) {
    const pen = { fill: "none", stroke, "stroke-width": 2, "stroke-dasharray": dashes };
    const points = byRun[run].map((value, layer, all) => `${x(layer / (all.length - 1))},${y((value - low) / (high - low))}`);
    chart.append(element("polyline", { points: points.join(" "), ...pen }));
    const sample = element("svg", { width: 26, height: 8 }, element("line", { x2: 22, y1: 4, y2: 4, ...pen }));
    legend.append(element("span", {}, sample, run));
  }
  return [element("h3", {}, title), chart, legend];
}

function colourScale() {
  const ticks = SCALE_TICKS.map((weight) => element("span", { style: `left: ${100 * Math.sqrt(weight)}%` }, String(weight)));
  const bar = element("div", { class: "scale" }, ...ticks);
  return element("div", {}, element("small", {}, "Weight, as a mean over heads. Each block's row sums to 1."), bar);
}

function attentionMap(experiment, run, weights) {
  const { blocks, levels } = experiment;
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
    const weight = ["primary", "secondary"].includes(markOf(experiment, run.marks[i]).style) ? "bold" : "normal";
    map.append(element("text", { transform, "text-anchor": "end", "font-weight": weight }, text.replaceAll("\n", "↵")));
  });
  return map;
}
