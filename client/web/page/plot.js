// The plot of a run, and the choice of what it draws.

import { chart } from "./chart.js";
import { fill, h, onSize } from "./dom.js";
import { bytes, number, numberIn } from "./format.js";
import { plotCursor } from "./plot_cursor.js";
import { parameter, remember } from "./route.js";
import { card, checkbox } from "./widgets.js";

const MOST_LABELS = 500;

function labelSeries(label) {
  const read = ({ labels }) => (Object.hasOwn(labels, label) ? numberIn(labels[label]) : null);
  return { id: `labels.${label}`, title: label, read, format: number };
}

function sizeSeries(id, title) {
  function ticks(values) {
    const largest = values.reduce((a, b) => Math.max(a, b), 1);
    return { unit: 1024 ** Math.floor(Math.log2(largest) / 10), leastStep: 1 };
  }
  return { id, title, read: (it) => it[id], format: bytes, fromZero: true, ticks };
}

/** The first is the default: a loss, if the run has one. */
function seriesOf(checkpoints) {
  const numeric = new Set();
  for (const { labels } of checkpoints) {
    for (const [name, value] of Object.entries(labels)) {
      if (numberIn(value) !== null) numeric.add(name);
    }
  }
  const rank = (label) => (label === "loss" ? 0 : /loss/i.test(label) ? 1 : 2);
  const labels = [...numeric].sort((a, b) => rank(a) - rank(b) || a.localeCompare(b));
  return [
    ...labels.slice(0, MOST_LABELS).map(labelSeries),
    sizeSeries("stored_bytes", "New bytes"),
    sizeSeries("logical_bytes", "Size"),
  ];
}

/** Along the steps, unless they would leave out most of the checkpoints. */
function dataOf(checkpoints, series) {
  const all = checkpoints.map((checkpoint, i) => ({
    x: i + 1,
    y: series.read(checkpoint),
    checkpoint,
  }));
  const known = all.filter((it) => it.y !== null);
  const stepped = known.filter((it) => it.checkpoint.step !== null);
  if (stepped.length * 2 <= known.length) return { data: known, along: "commit" };
  return { data: stepped.map((it) => ({ ...it, x: it.checkpoint.step })), along: "step" };
}

export function plotCard() {
  let [checkpoints, choices] = [[], []];
  const isLog = () => parameter("scale") === "log";
  const select = h("select", { "aria-label": "What to plot", onchange });
  const log = checkbox("Log scale", isLog(), onchange);
  const axisTitle = h("span.quiet");
  const cursor = plotCursor();
  const element = card("Plot", [select, axisTitle, log], cursor.readout, cursor.surface);
  element.classList.add("plot");

  function onchange() {
    remember({ plot: select.value, scale: log.control.checked ? "log" : null });
    draw();
  }

  function draw() {
    const { clientWidth: width, clientHeight: height } = cursor.surface;
    if (width === 0) return;
    const series = choices.find((it) => it.id === parameter("plot")) ?? choices[0];
    const { data, along } = dataOf(checkpoints, series);
    select.value = series.id;
    fill(axisTitle, `by ${along}`);
    cursor.show(chart(data, series, { width, height, isLog: isLog() }), series);
  }

  function show(newCheckpoints) {
    const before = JSON.stringify(choices);
    [checkpoints, choices] = [newCheckpoints, seriesOf(newCheckpoints)];
    const options = choices.map((it) => h("option", { value: it.id }, it.title));
    // New options would close the menu, if it is open.
    if (JSON.stringify(choices) !== before) fill(select, options);
    element.hidden = checkpoints.length === 0;
    draw();
  }

  onSize(cursor.surface, draw);
  return { element, show };
}
