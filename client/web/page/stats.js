// Statistics of tensors. The server reads the data for them, so they wait to be asked for.

import { h } from "./dom.js";
import { bytes, count, integer, matcher, number } from "./format.js";
import { keyLink, rankBadge } from "./names.js";
import { pagedTable, tableOf } from "./paging.js";
import { parameter } from "./route.js";
import { badge, button, facts, filterBox, job } from "./widgets.js";

const isBroken = (stats) => stats.nans > 0 || stats.infinities > 0;

const tally = (value) => (value > 0 ? badge("removed", integer(value)) : "0");

const FIGURES = [
  ["Min", "number wide", (it) => number(it.min)],
  ["Max", "number wide", (it) => number(it.max)],
  ["Mean", "number wide", (it) => number(it.mean)],
  ["NaNs", "number", (it) => tally(it.nans)],
  ["Infinities", "number", (it) => tally(it.infinities)],
];

function figuresOfKey(all) {
  if (all.length === 1)
    return facts(
      "inline",
      FIGURES.map(([title, , cell]) => [title, cell(all[0])]),
    );
  const columns = [["Rank", "", (it) => it.rank], ...FIGURES];
  return tableOf(all, { label: "Statistics", columns, size: 8 });
}

export function keyStats(key, { ask, signal }) {
  const { element, start } = job(signal);
  const read = async (signal) => figuresOfKey(await ask("stats", { key }, signal));
  return [
    h(
      "div.controls",
      button("Compute statistics", () => start("Reading…", read)),
    ),
    element,
  ];
}

function verdict(broken, all) {
  const tensors = count(all.length, "tensor");
  return broken.length > 0
    ? h(
        "p.problem",
        { role: "status" },
        `NaNs or infinities in ${integer(broken.length)} of ${tensors}.`,
      )
    : h("p.success", { role: "status" }, `No NaNs or infinities in ${tensors}.`);
}

function report(name, all) {
  const broken = all.filter(isBroken);
  const rows = [...broken, ...all.filter((it) => !isBroken(it))];
  const key = [
    "Tensor",
    "lead",
    (it) => h("div.marked", keyLink(name, it.key), rankBadge(it.rank)),
  ];
  const table = pagedTable({ label: "Statistics", columns: [key, ...FIGURES] });
  function list() {
    const matches = matcher(parameter("tensors"));
    table.show(
      rows.filter((it) => matches(it.key)),
      { rewind: true },
    );
  }
  list();
  const filter = filterBox("Filter tensors", "tensors", list);
  return [h("div.controls.spread", verdict(broken, all), filter), table.element];
}

export function statsPanel({ checkpoint, ask, signal }) {
  const { element, start } = job(signal);
  const read = async (signal) => report(checkpoint.name, await ask("stats", {}, signal));
  const cost = `The server reads ${bytes(checkpoint.logical_bytes)} to find NaNs and infinities.`;
  const check = h(
    "button.primary",
    { onclick: () => start("Reading every tensor…", read) },
    "Check every tensor",
  );
  return h("div.stack.padded", h("div.controls", check, h("span.quiet", cost)), element);
}
