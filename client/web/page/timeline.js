// A run's checkpoints, newest first.

import { h } from "./dom.js";
import { bytes, leafOf, matcher, number, runOf } from "./format.js";
import { checkpointLink, labelList, marks } from "./names.js";
import { pagedTable } from "./paging.js";
import { parameter } from "./route.js";
import { badge, card, filterBox, meter, time } from "./widgets.js";

const LABELS_SHOWN = 3;

/** A job gives all its checkpoints one parent, so only the first of them mentions it. */
function rowsOf({ checkpoints, next_removed }) {
  const names = new Set(checkpoints.map((it) => it.name));
  const removed = new Set(next_removed);
  const isGone = ({ name, parent }) => runOf(parent) === runOf(name) && !names.has(parent);
  const rows = checkpoints.map((it, i) => ({
    ...it,
    isLatest: i === checkpoints.length - 1,
    isRemovedNext: removed.has(it.name),
    startsJob: it.parent !== null && it.parent !== checkpoints[i - 1]?.parent,
    parentIsGone: it.parent !== null && isGone(it),
  }));
  return rows.reverse();
}

function searchText(row) {
  const states = [
    row.isLatest && "latest",
    row.pinned && "pinned",
    row.isRemovedNext && "removed next",
  ];
  const labels = Object.entries(row.labels).map((pair) => pair.join("="));
  return [leafOf(row.name), ...row.tags, ...labels, ...states.filter(Boolean)].join(" ");
}

function lineage({ name, parent, parentIsGone }) {
  const inRun = runOf(parent) === runOf(name);
  const text = inRun ? leafOf(parent) : parent;
  return h(
    "div.lineage",
    inRun ? "resumed from " : "started from ",
    parentIsGone ? [h("bdi", text), ", since deleted"] : checkpointLink(parent, text),
  );
}

function title(row) {
  return [
    h(
      "div.marked",
      checkpointLink(row.name, leafOf(row.name)),
      row.isLatest && badge("latest", "latest"),
      marks(row),
      row.isRemovedNext && badge("removed", "removed next"),
    ),
    row.startsJob && lineage(row),
  ];
}

function newBytes(row) {
  return [bytes(row.stored_bytes), meter(row.stored_bytes / (row.logical_bytes || 1))];
}

const COLUMNS = [
  ["Checkpoint", "lead rail", title],
  ["Step", "number wide", (row) => number(row.step)],
  ["Labels", "wide", (row) => labelList(row.labels, LABELS_SHOWN)],
  ["Size", "number", (row) => bytes(row.logical_bytes)],
  ["New bytes", "number", newBytes],
  ["Ranks", "number wide", (row) => number(row.world_size)],
  ["Committed", "number wide", (row) => time(row.commit_time)],
];

export function timelineCard() {
  let rows = [];
  const table = pagedTable({ label: "Checkpoints", columns: COLUMNS, inAddress: true });
  const filter = filterBox("Filter by name, tag or label", "filter", () => list({ rewind: true }));
  const element = card("Timeline", filter, table.element);

  function list(options) {
    const matches = matcher(parameter("filter"));
    table.show(
      rows.filter((row) => matches(searchText(row))),
      options,
    );
  }

  function show(run) {
    rows = rowsOf(run);
    element.hidden = rows.length === 0;
    list();
  }
  return { element, show };
}
