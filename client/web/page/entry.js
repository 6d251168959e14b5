// All about one key.

import { fill, h } from "./dom.js";
import { bytes, integer, shape, type } from "./format.js";
import { keyLink } from "./names.js";
import { tableOf } from "./paging.js";
import { shardsFigure } from "./shards.js";
import { keyStats } from "./stats.js";
import { facts, problem, spinner } from "./widgets.js";

const COPY_COLUMNS = [
  ["Rank", "", (entry) => entry.rank],
  ["Type", "key", type],
  ["Size", "number", (entry) => bytes(entry.bytes)],
];

function shards(entry, { ask, signal }) {
  const element = h("div.stack", spinner("Finding its shards…"));
  ask("shards", { key: entry.key }, signal)
    .then((answer) => shardsFigure(entry.shape, answer.shards), problem)
    .then((content) => fill(element, content));
  return element;
}

function sharedEntry(entry, context) {
  const isTensor = entry.kind === "tensor";
  return [
    facts("inline", [
      ["Type", entry.dtype ?? entry.kind],
      ["Shape", isTensor && shape(entry.shape)],
      ["Elements", isTensor && integer(entry.shape.reduce((a, b) => a * b, 1))],
      ["Size", bytes(entry.bytes)],
      ["Tied to", entry.tied_to !== null && keyLink(context.checkpoint.name, entry.tied_to)],
    ]),
    entry.replicas_differ &&
      h("p.note", "Ranks held different data under this key. This is the lowest rank's copy."),
    isTensor && shards(entry, context),
  ];
}

export function entryDetails({ key, copies }, context) {
  return [
    h("h3.key", key),
    copies[0].rank === null
      ? sharedEntry(copies[0], context)
      : tableOf(copies, { label: "Each rank's copy", columns: COPY_COLUMNS, size: 8 }),
    copies.some((it) => it.kind === "tensor") && keyStats(key, context),
  ];
}
