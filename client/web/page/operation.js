// One save or load. It is updated in place, so that the focus and the page of ranks stay put.

import { fill, h, setText, withVariables } from "./dom.js";
import { bytes, count, duration, leafOf, runOf, some } from "./format.js";
import { pager } from "./paging.js";
import { ranksOf } from "./ranks.js";
import { href } from "./route.js";
import { badge, meter } from "./widgets.js";

const MOST_BARS = 64;
const RANKS_PER_PAGE = 24;
const LATE_RANKS_NAMED = 4;
const STALLED_SECONDS = 5;

/** A bar for each rank. In a large job a bar stands for several, and shows the worst. */
function bars(ranks) {
  const size = Math.ceil(ranks.length / MOST_BARS);
  return Array.from({ length: Math.ceil(ranks.length / size) }, (_, i) => {
    const group = ranks.slice(i * size, (i + 1) * size);
    const title =
      size === 1 ? `rank ${group[0].rank}` : `ranks ${group[0].rank}–${group.at(-1).rank}`;
    const bar = h("span", { title, class: group.some((it) => it.isLate) && "late" });
    return withVariables(bar, { fraction: Math.min(...group.map((it) => it.fraction)) });
  });
}

function rankItem({ rank, done, total, fraction, state, isLate }) {
  return h(
    "li",
    { class: isLate && "late" },
    h("span.marked", `rank ${rank}`, isLate && badge("late", "late")),
    h("span.quiet", state),
    meter(fraction),
    total > 0 && h("span.quiet", `${bytes(done)} of ${bytes(total)}`),
  );
}

function summary(operation, ranks) {
  const sum = (field) => ranks.reduce((total, it) => total + it[field], 0);
  return [
    count(operation.world_size, "rank"),
    sum("total") > 0 && `${bytes(sum("done"))} of ${bytes(sum("total"))}`,
    duration(operation.age_seconds),
  ]
    .filter(Boolean)
    .join(" · ");
}

function warning(operation, late) {
  const numbers = some(
    late.map((it) => it.rank),
    LATE_RANKS_NAMED,
  );
  return [
    late.length > 0 &&
      (late.length === 1 ? `Rank ${numbers} is late.` : `Ranks ${numbers} are late.`),
    operation.idle_seconds >= STALLED_SECONDS &&
      `No progress for ${duration(operation.idle_seconds)}.`,
  ]
    .filter(Boolean)
    .join(" ");
}

export function operationPanel({ id, name, job, phase }, { listsRanks }) {
  const kind = phase === "loading" ? "Load" : "Save";
  const [state, totals, alarm] = [badge("latest"), h("p.quiet"), h("p.alarm")];
  const [strip, list] = [h("div.bars", { "aria-hidden": "true" }), h("ul.ranks")];
  const pages = pager({ size: RANKS_PER_PAGE, draw: (ranks) => fill(list, ranks.map(rankItem)) });
  const link = listsRanks
    ? h("a.name", { href: href("run", { name: runOf(name) }) }, name)
    : h("a.name", { href: href("activity") }, leafOf(name));
  const element = h(
    "article.operation",
    { "aria-label": `${kind} of ${name}` },
    h("h3.marked", h("span", `${kind} of `, link), state),
    totals,
    strip,
    alarm,
    listsRanks && [list, pages.element, h("p.detail", `id ${id}`, job ? ` · job ${job}` : null)],
  );

  function show(operation) {
    const ranks = ranksOf(operation);
    const late = ranks.filter((it) => it.isLate);
    setText(state, operation.phase);
    setText(totals, summary(operation, ranks));
    setText(alarm, warning(operation, late));
    fill(strip, bars(ranks));
    if (listsRanks) pages.show([...late, ...ranks.filter((it) => !it.isLate)]);
  }
  return { element, show };
}
