// Shows a tree of keys. Only the rows in sight are in the document.

import { fill, h, onSize, withVariables } from "./dom.js";
import { bytes, count, printable, type } from "./format.js";
import { visibleRows } from "./key_tree.js";

const ROW_PIXELS = 32;
const SPARE_ROWS = 10;

function description({ isFolder, items }) {
  if (isFolder) return count(items.length, "key");
  const [first] = items[0].copies;
  if (first.rank !== null) return `on each of ${count(items[0].copies.length, "rank")}`;
  return first.tied_to === null ? type(first) : `tied · ${type(first)}`;
}

/** `onSelect` gets the item of the key that is chosen. */
export function treeView(onSelect) {
  let [root, rows, active, selected] = [null, [], 0, null];
  let needsCentering = false;
  const content = h("div", { role: "presentation" });
  const element = h(
    "div.tree",
    { role: "tree", tabindex: 0, "aria-label": "Keys", onscroll: draw, onkeydown },
    content,
  );
  withVariables(element, { row: `${ROW_PIXELS}px` });

  function row(index) {
    const node = rows[index];
    const attributes = {
      role: "treeitem",
      id: `key-row-${index}`,
      class: index === active && "active",
      "aria-level": node.level,
      "aria-posinset": node.position,
      "aria-setsize": node.parent.children.length,
      "aria-expanded": node.isFolder && String(node.isOpen),
      "aria-selected": String(node === selected),
      onclick: () => activate(index),
    };
    const line = h(
      "div",
      attributes,
      h("bdi.key", { title: printable(node.label) }, node.label),
      h("span.quiet.wide", description(node)),
      h("span.quiet.size", bytes(node.bytes)),
    );
    return withVariables(line, { index, level: node.level });
  }

  function draw() {
    withVariables(content, { rows: rows.length });
    if (needsCentering && element.clientHeight > 0) {
      needsCentering = false;
      element.scrollTop = active * ROW_PIXELS - element.clientHeight / 2;
    }
    const first = Math.max(0, Math.floor(element.scrollTop / ROW_PIXELS) - SPARE_ROWS);
    const length = Math.ceil(element.clientHeight / ROW_PIXELS) + 2 * SPARE_ROWS;
    // The active row stays even when out of sight, because a screen reader is on it.
    const indexes = new Set([active, ...Array.from({ length }, (_, i) => first + i)]);
    fill(
      content,
      [...indexes]
        .filter((it) => it < rows.length)
        .sort((a, b) => a - b)
        .map(row),
    );
    if (rows.length > 0) element.setAttribute("aria-activedescendant", `key-row-${active}`);
    else element.removeAttribute("aria-activedescendant");
  }

  function moveTo(index) {
    active = Math.max(0, Math.min(rows.length - 1, index));
    draw();
    content.querySelector(".active").scrollIntoView({ block: "nearest" });
  }

  function activate(index) {
    const node = rows[index];
    if (node.isFolder) {
      node.isOpen = !node.isOpen;
      rows = visibleRows(root);
    } else {
      selected = node;
      onSelect(node.items[0]);
    }
    moveTo(index);
  }

  function onkeydown(event) {
    const node = rows[active];
    const page = Math.floor(element.clientHeight / ROW_PIXELS);
    const action = {
      ArrowUp: () => moveTo(active - 1),
      ArrowDown: () => moveTo(active + 1),
      PageUp: () => moveTo(active - page),
      PageDown: () => moveTo(active + page),
      Home: () => moveTo(0),
      End: () => moveTo(rows.length - 1),
      ArrowRight: () => node.isFolder && (node.isOpen ? moveTo(active + 1) : activate(active)),
      ArrowLeft: () =>
        node.isOpen ? activate(active) : node.level > 1 && moveTo(rows.indexOf(node.parent)),
      Enter: () => activate(active),
      " ": () => activate(active),
    }[event.key];
    if (!action || !node || event.altKey || event.ctrlKey || event.metaKey) return;
    event.preventDefault();
    action();
  }

  function show(newRoot, selectedNode) {
    [root, rows, selected] = [newRoot, visibleRows(newRoot), selectedNode];
    active = Math.max(0, rows.indexOf(selected));
    needsCentering = true;
    draw();
  }

  onSize(element, draw);
  return { element, show };
}
