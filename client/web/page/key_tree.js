// Arranges keys as a tree, by their dots. A folder is sorted out only when it is first opened.

// Puts layer 2 before layer 10, several times as fast as a collator does.
const sortable = (label) => label.replace(/\d+/g, (digits) => digits.padStart(10, "0"));

/** One item for each key, with its `copies`: the entry, or one entry for each rank. */
export function itemsOf(entries) {
  const items = new Map();
  for (const entry of entries) {
    if (!items.has(entry.key)) items.set(entry.key, { key: entry.key, copies: [], bytes: 0 });
    const item = items.get(entry.key);
    item.copies.push(entry);
    if (entry.tied_to === null) item.bytes += entry.bytes;
  }
  return [...items.values()];
}

/** The length of the longest prefix that the keys share, and that ends in a dot. */
function sharedLength(items) {
  let prefix = items[0].key;
  for (const { key } of items) {
    while (!key.startsWith(prefix)) prefix = prefix.slice(0, -1);
  }
  return prefix.lastIndexOf(".") + 1;
}

/** A key if it has one item, and otherwise a folder. */
class TreeNode {
  #children = null;
  isOpen = false;

  constructor(items, parent) {
    this.items = items;
    this.parent = parent;
    this.level = parent ? parent.level + 1 : 0;
    this.isFolder = !parent || items.length > 1;
    this.bytes = items.reduce((total, it) => total + it.bytes, 0);
    this.prefixLength = parent && this.isFolder ? sharedLength(items) : 0;
    const end = this.isFolder ? this.prefixLength - 1 : undefined;
    this.label = parent ? items[0].key.slice(parent.prefixLength, end) : "";
    this.order = sortable(this.label);
  }

  get children() {
    return (this.#children ??= this.isFolder ? this.#sortOut() : []);
  }

  #sortOut() {
    const groups = Map.groupBy(this.items, (item) => {
      const dot = item.key.indexOf(".", this.prefixLength);
      const standsAlone = dot < 0 || item.copies[0].kind === "file";
      return standsAlone ? item : item.key.slice(this.prefixLength, dot);
    });
    const children = Array.from(groups.values(), (items) => new TreeNode(items, this));
    children.sort((a, b) => b.isFolder - a.isFolder || (a.order < b.order ? -1 : 1));
    children.forEach((child, i) => (child.position = i + 1));
    return children;
  }
}

/** The root, with as many whole levels open as fit in `mostRows`. */
export function treeOf(items, mostRows) {
  const root = new TreeNode(items, null);
  let level = root.children;
  let rows = level.length;
  while (level.length > 0 && rows <= mostRows) {
    const next = level.flatMap((node) => node.children);
    rows += next.length;
    if (rows <= mostRows) level.forEach((node) => (node.isOpen = node.isFolder));
    level = next;
  }
  return root;
}

/** Opens the folders above a key, and returns its node if it has one. */
export function reveal(root, key) {
  let node = root;
  while (node?.isFolder) {
    node.isOpen = true;
    node = node.children.find((child) => child.items.some((item) => item.key === key));
  }
  return node;
}

export function visibleRows(folder, rows = []) {
  for (const child of folder.children) {
    rows.push(child);
    if (child.isOpen) visibleRows(child, rows);
  }
  return rows;
}
