// The tab that compares a checkpoint with another.

import { get } from "./api.js";
import { fill, h } from "./dom.js";
import { integer, matcher, number, runOf, type } from "./format.js";
import { checkpointLink, keyLink, rankBadge } from "./names.js";
import { pagedTable } from "./paging.js";
import { parameter, remember } from "./route.js";
import { badge, checkbox, filterBox, job, notes } from "./widgets.js";

const MOST_SUGGESTIONS = 30;

function types({ before, after }) {
  return [...new Set([before, after].filter(Boolean).map(type))].join(" → ");
}

function columnsOf(diff) {
  const change = (it) =>
    h(
      "div.marked",
      badge(it.change, it.change),
      keyLink(it.after ? diff.after : diff.before, it.key),
      rankBadge(it.rank),
    );
  const hasValues = diff.differences.some((it) => it.max_difference !== null);
  return [
    ["Change", "lead", change],
    ["Type", "key wide", types],
    hasValues && ["Largest difference", "number", (it) => number(it.max_difference)],
  ].filter(Boolean);
}

function summary({ before, after, differences, identical }) {
  const changes = [...Map.groupBy(differences, (it) => it.change)];
  const counts = changes.map(([change, all]) => `${integer(all.length)} ${change}, `);
  return h(
    "p",
    { role: "status" },
    "From ",
    checkpointLink(before),
    " to ",
    checkpointLink(after),
    ": ",
    h("strong", counts, `${integer(identical)} identical`),
    ".",
  );
}

function report(diff) {
  if (diff.differences.length === 0) return [summary(diff), notes(diff.notes)];
  const table = pagedTable({ label: "Differences", columns: columnsOf(diff) });
  function list() {
    const matches = matcher(parameter("changes"));
    table.show(
      diff.differences.filter((it) => matches(`${it.change} ${it.key}`)),
      { rewind: true },
    );
  }
  list();
  const filter = filterBox("Filter differences", "changes", list);
  return [h("div.controls.spread", summary(diff), filter), notes(diff.notes), table.element];
}

/** Offers the run's other checkpoints, and fills in the one before this. */
async function suggest(input, list, { checkpoint, signal }) {
  const run = await get("run", { name: runOf(checkpoint.name) }, signal).catch(() => null);
  const others = (run?.checkpoints ?? []).filter((it) => it.name !== checkpoint.name).reverse();
  const previous = others.find((it) => it.version < checkpoint.version);
  const names = [...new Set([checkpoint.parent, ...others.map((it) => it.name)])].filter(Boolean);
  function offer(text) {
    const found = names.filter(matcher(text)).slice(0, MOST_SUGGESTIONS);
    fill(
      list,
      found.map((value) => h("option", { value })),
    );
  }
  offer("");
  input.addEventListener("input", () => offer(input.value));
  if (input !== document.activeElement) input.value ||= previous?.name ?? checkpoint.parent ?? "";
}

export function diffPanel(context) {
  const { element, start } = job(context.signal);
  const suggestions = h("datalist", { id: "other-checkpoints" });
  const input = h("input", {
    "aria-label": "Checkpoint to compare with",
    placeholder: "RUN/NAME",
    value: parameter("with"),
    list: suggestions.id,
    required: "",
    autocomplete: "off",
    autocapitalize: "off",
    spellcheck: "false",
  });
  const values = checkbox("Measure each difference", parameter("values") === "1");

  function compare() {
    const query = {
      before: parameter("with"),
      after: context.checkpoint.name,
      values: parameter("values"),
    };
    start("Comparing…", async (signal) => report(await get("diff", query, signal)));
  }

  function onsubmit(event) {
    event.preventDefault();
    remember({ with: input.value.trim(), values: values.control.checked ? 1 : null });
    compare();
  }

  suggest(input, suggestions, context);
  if (parameter("with")) compare();
  const form = h(
    "form.controls",
    { onsubmit },
    h("span.quiet", "Changes since"),
    input,
    suggestions,
    values,
    h("button.primary", "Compare"),
  );
  return h("div.stack.padded", form, element);
}
