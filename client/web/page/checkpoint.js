// One checkpoint: its facts, the line that loads it, and a tab for each way to look into it.

import { get } from "./api.js";
import { diffPanel } from "./diff.js";
import { downloadsPanel } from "./downloads.js";
import { bytes, integer, leafOf, number, pythonLiteral, runOf } from "./format.js";
import { keysPanel } from "./keys.js";
import { checkpointLink, heading, labelList, marks } from "./names.js";
import { parameter } from "./route.js";
import { statsPanel } from "./stats.js";
import { tabs } from "./tabs.js";
import { facts, snippet, time } from "./widgets.js";

function summary(checkpoint) {
  const { labels, parent } = checkpoint;
  return [
    facts("tiles", [
      ["Step", number(checkpoint.step)],
      ["Committed", time(checkpoint.commit_time)],
      ["Ranks", integer(checkpoint.world_size)],
      ["Size", bytes(checkpoint.logical_bytes)],
      ["New bytes", bytes(checkpoint.stored_bytes)],
    ]),
    facts("inline", [
      ["Labels", Object.keys(labels).length > 0 && labelList(labels)],
      ["Parent", parent !== null && checkpointLink(parent)],
    ]),
  ];
}

export async function checkpointView({ server, signal }) {
  const { checkpoint, entries } = await get("checkpoint", { name: parameter("name") }, signal);
  const { name, version } = checkpoint;
  const context = {
    checkpoint,
    entries,
    signal,
    // Asks about this very version, even if the name has been overwritten since.
    ask: (path, query, signal) => get(path, { name, version, ...query }, signal),
  };
  const python = `shardkeep.connect(${pythonLiteral(server)}).load(${pythonLiteral(name)}, state)`;
  return [
    heading(leafOf(name), { run: runOf(name), extra: marks(checkpoint) }),
    summary(checkpoint),
    snippet("Python that loads it", python),
    tabs([
      { id: "keys", title: "Keys", build: () => keysPanel(context) },
      { id: "statistics", title: "Statistics", build: () => statsPanel(context) },
      { id: "compare", title: "Compare", build: () => diffPanel(context) },
      { id: "download", title: "Download", build: () => downloadsPanel(context) },
    ]),
  ];
}
