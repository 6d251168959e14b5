// How runs and checkpoints appear wherever they are mentioned.

import { h } from "./dom.js";
import { labelValue, printable } from "./format.js";
import { href } from "./route.js";
import { badge } from "./widgets.js";

export const runLink = (name) => h("a.name", { href: href("run", { name }) }, name);

export function checkpointLink(name, text = name) {
  return h("a.name", { href: href("checkpoint", { name }) }, text);
}

export const keyLink = (name, key) => h("a.key", { href: href("checkpoint", { name, key }) }, key);

export const rankBadge = (rank) => rank !== null && badge("plain", `rank ${rank}`);

export function marks({ tags, pinned }) {
  return [tags.map((tag) => badge("tag", tag)), pinned && badge("pin", "pinned")];
}

export function labelList(labels, most = Infinity) {
  const all = Object.entries(labels);
  const shown = all
    .slice(0, most)
    .map(([name, value]) =>
      h(
        "span.label",
        { title: printable(`${name}: ${value}`) },
        h("bdi.quiet", name),
        " ",
        h("bdi", labelValue(value)),
      ),
    );
  return h("span.labels", shown, all.length > most && h("span.quiet", `+${all.length - most}`));
}

export function heading(title, { run = null, extra = null } = {}) {
  const trail = [h("a", { href: href("") }, "Runs"), run !== null && runLink(run)];
  return h(
    "header.heading",
    h("nav.trail", { "aria-label": "Breadcrumbs" }, trail),
    h("div.marked", h("h1.name", title), extra),
  );
}
