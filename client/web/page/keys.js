// The tab that has a checkpoint's keys on one side, and the chosen key on the other.

import { fill, h, setText } from "./dom.js";
import { entryDetails } from "./entry.js";
import { count, integer, matcher } from "./format.js";
import { itemsOf, reveal, treeOf } from "./key_tree.js";
import { parameter, remember } from "./route.js";
import { treeView } from "./tree_view.js";
import { filterBox } from "./widgets.js";

const ROWS_OPENED = { atFirst: 30, byFilter: 1000 };

export function keysPanel(context) {
  const items = itemsOf(context.entries);
  const tally = h("span.quiet", { role: "status" });
  const details = h(
    "section.entry",
    { "aria-label": "Chosen key" },
    h("p.empty", "Choose a key to see its shards and statistics."),
  );
  let describing = null;

  function describe(item) {
    describing?.abort();
    describing = new AbortController();
    const signal = AbortSignal.any([context.signal, describing.signal]);
    fill(details, entryDetails(item, { ...context, signal }));
  }

  const tree = treeView((item) => {
    remember({ key: item.key });
    describe(item);
  });

  function list() {
    const [filter, key] = [parameter("filter"), parameter("key")];
    const matches = matcher(filter);
    const found = items.filter((item) => matches(item.key));
    const root = treeOf(found, filter ? ROWS_OPENED.byFilter : ROWS_OPENED.atFirst);
    tree.show(root, reveal(root, key));
    setText(tally, (filter && `${integer(found.length)} of `) + count(items.length, "key"));
  }

  list();
  const linked = items.find((item) => item.key === parameter("key"));
  if (linked) describe(linked);
  const controls = h("div.controls.padded", filterBox("Filter keys", "filter", list), tally);
  return h("div.keys", h("div", controls, tree.element), details);
}
