// The saves and loads that are under way.

import { get } from "./api.js";
import { fill, h } from "./dom.js";
import { runOf } from "./format.js";
import { operationPanel } from "./operation.js";
import { pager } from "./paging.js";
import { onStatus } from "./status.js";
import { card } from "./widgets.js";

/** A live list: of one run's operations in brief, or with no `run`, of all with their ranks. */
export function underWay(signal, run = null) {
  const listsRanks = run === null;
  const list = h("div");
  const idle = h("p.padded.quiet", "Nothing is being saved or loaded.");
  let panels = new Map();

  function draw(operations) {
    const panelOf = (it) => panels.get(it.id) ?? operationPanel(it, { listsRanks });
    panels = new Map(operations.map((it) => [it.id, panelOf(it)]));
    for (const it of operations) panels.get(it.id).show(it);
    const wanted = operations.length ? [...panels.values()].map((it) => it.element) : [idle];
    const isShown =
      wanted.length === list.children.length && wanted.every((it, i) => it === list.children[i]);
    if (!isShown) fill(list, wanted);
  }

  const pages = pager({ size: listsRanks ? 10 : 2, draw });
  const element = h("div", list, pages.element);
  onStatus(({ status }) => {
    if (!status) return;
    const operations = status.operations.filter((it) => listsRanks || runOf(it.name) === run);
    pages.show(operations.sort((a, b) => b.age_seconds - a.age_seconds));
  }, signal);
  return element;
}

export async function activityView({ signal }) {
  await get("status", {}, signal); // Fails if the server is down, or wants a token.
  return [h("h1", "Activity"), card("Saves and loads", null, underWay(signal))];
}
