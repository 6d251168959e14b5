// Long lists, a page at a time, so that the document stays small however large the store is.

import { fill, h, setText } from "./dom.js";
import { integer } from "./format.js";
import { parameter, remember } from "./route.js";
import { button } from "./widgets.js";

/**
 * Calls `draw` with one page of the items last given to `show`. If `inAddress` is set, the page's
 * number is part of the address.
 */
export function pager({ size, draw, inAddress = false }) {
  let items = [];
  let page = (inAddress && parseInt(parameter("page"), 10)) || 1;
  const last = () => Math.max(1, Math.ceil(items.length / size));
  const moves = [
    ["«", "First page", () => 1],
    ["‹", "Previous page", () => Math.max(1, page - 1)],
    ["›", "Next page", () => Math.min(last(), page + 1)],
    ["»", "Last page", last],
  ].map(([sign, label, target]) => {
    const control = button(sign, () => turnTo(target()));
    control.ariaLabel = label;
    return { control, target };
  });
  const range = h("span.quiet", { "aria-live": "polite" });
  const element = h(
    "div.pager",
    range,
    moves.map((it) => it.control),
  );

  function turnTo(number) {
    page = Math.max(1, Math.min(last(), number));
    if (inAddress) remember({ page: page > 1 ? page : null });
    const start = (page - 1) * size;
    const shown = items.slice(start, start + size);
    draw(shown);
    const [from, to, all] = [start + 1, start + shown.length, items.length].map(integer);
    setText(range, `${from}–${to} of ${all}`);
    element.hidden = last() === 1;
    // A button that is really disabled would drop the focus.
    for (const { control, target } of moves) control.ariaDisabled = String(target() === page);
  }

  function show(newItems, { rewind = false } = {}) {
    items = newItems;
    turnTo(rewind ? 1 : page);
  }
  return { element, show };
}

/** A column is `[title, classes, item => content]`. A phone leaves out those that are "wide". */
export function pagedTable({ label, columns, empty = "Nothing matches.", size = 50, inAddress }) {
  const body = h("tbody");
  const row = (item) =>
    h(
      "tr",
      columns.map(([, kind, cell]) => h("td", { class: kind }, cell(item))),
    );
  const draw = (items) =>
    fill(
      body,
      items.length ? items.map(row) : h("tr", h("td.empty", { colspan: columns.length }, empty)),
    );
  const pages = pager({ size, draw, inAddress });
  const titles = columns.map(([title, kind]) => h("th", { class: kind, scope: "col" }, title));
  const table = h("table", { "aria-label": label }, h("thead", h("tr", titles)), body);
  return { element: h("div.table", h("div.scroller", table), pages.element), show: pages.show };
}

/** A paged table whose items never change. */
export function tableOf(items, options) {
  const table = pagedTable(options);
  table.show(items);
  return table.element;
}
