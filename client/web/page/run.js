// One run: its totals, a plot, what is under way, its retention and its timeline.

import { underWay } from "./activity.js";
import { watch } from "./api.js";
import { fill, h } from "./dom.js";
import { bytes, integer, leafOf } from "./format.js";
import { checkpointLink, heading } from "./names.js";
import { plotCard } from "./plot.js";
import { retentionSummary } from "./retention.js";
import { parameter } from "./route.js";
import { timelineCard } from "./timeline.js";
import { card, facts, time } from "./widgets.js";

function totals(checkpoints) {
  const latest = checkpoints.at(-1);
  if (!latest) {
    return h(
      "p.note",
      "This run has no checkpoints. If its name is right, its first will appear here.",
    );
  }
  const sum = (field) => checkpoints.reduce((total, it) => total + it[field], 0);
  return facts("tiles", [
    ["Latest", checkpointLink(latest.name, leafOf(latest.name))],
    ["Committed", time(latest.commit_time)],
    ["Checkpoints", integer(checkpoints.length)],
    ["Their size", bytes(sum("logical_bytes"))],
    ["New bytes", bytes(sum("stored_bytes"))],
  ]);
}

export async function runView({ signal }) {
  const name = parameter("name");
  const [summary, retention] = [h("div"), h("div.padded")];
  const plot = plotCard();
  const timeline = timelineCard();
  await watch("run", { name }, signal, (run) => {
    fill(summary, totals(run.checkpoints));
    fill(retention, retentionSummary(run));
    plot.show(run.checkpoints);
    timeline.show(run);
  });
  const side = h(
    "div.stack",
    card("Under way", null, underWay(signal, name)),
    card("Retention", null, retention),
  );
  return [heading(name), summary, h("div.overview", plot.element, side), timeline.element];
}
