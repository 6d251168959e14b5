// The first view: every run that the visitor may read.

import { token, watch } from "./api.js";
import { fill, h } from "./dom.js";
import { bytes, integer, leafOf, matcher, pythonLiteral, shellWord } from "./format.js";
import { checkpointLink, labelList, marks, runLink } from "./names.js";
import { pagedTable } from "./paging.js";
import { parameter } from "./route.js";
import { onStatus } from "./status.js";
import { card, facts, filterBox, notice, snippet, time } from "./widgets.js";

const COLUMNS = [
  ["Run", "lead", (run) => runLink(run.name)],
  ["Checkpoints", "number wide", (run) => integer(run.checkpoints)],
  [
    "Latest",
    "",
    ({ latest }) =>
      h("div.marked", checkpointLink(latest.name, leafOf(latest.name)), marks(latest)),
  ],
  ["Labels", "wide", (run) => labelList(run.latest.labels, 2)],
  ["Size", "number wide", (run) => bytes(run.latest.logical_bytes)],
  ["Committed", "number", (run) => time(run.latest.commit_time)],
];

function emptyStore(server) {
  return notice(
    token() ? "No runs that this token may read" : "No checkpoints yet",
    h(
      "p",
      token() && "Another token may see more. ",
      "Save a checkpoint, and it will appear here:",
    ),
    snippet(
      "Python that saves",
      "import shardkeep",
      `shardkeep.connect(${pythonLiteral(server)}).save("llama/step-1", state)`,
    ),
    h("p", "Or bring in one that you have:"),
    snippet(
      "Command that imports",
      `shardkeep import ./my-model llama/base --server ${shellWord(server)}`,
    ),
  );
}

/** The server gives its totals only to those who may read every project. */
function totals(signal) {
  const element = h("div");
  onStatus(({ status }) => {
    if (!status?.checkpoints) return;
    const tiles = facts("tiles", [
      ["Checkpoints", integer(status.checkpoints)],
      ["Their size", bytes(status.logical_bytes)],
      ["In storage", bytes(status.pack_bytes)],
      ["Saved by reuse", bytes(status.reused_bytes)],
      ["Free on disk", status.capacity_bytes > 0 && bytes(status.free_bytes)],
    ]);
    if (tiles.textContent !== element.textContent) fill(element, tiles);
  }, signal);
  return element;
}

export async function runsView({ server, signal }) {
  let runs = [];
  const table = pagedTable({ label: "Runs", columns: COLUMNS, inAddress: true });
  const filter = filterBox("Filter runs", "filter", () => list({ rewind: true }));
  const listing = h(
    "div.stack",
    h("h1", "Runs"),
    totals(signal),
    card("Newest first", filter, table.element),
  );
  const empty = emptyStore(server);

  function list(options) {
    const matches = matcher(parameter("filter"));
    table.show(
      runs.filter((run) => matches(run.name)),
      options,
    );
  }

  await watch("runs", {}, signal, (answer) => {
    runs = answer.sort((a, b) => b.latest.version - a.latest.version);
    listing.hidden = runs.length === 0;
    empty.hidden = runs.length > 0;
    list();
  });
  return [listing, empty];
}
