// A picture of how a tensor was cut among the ranks that saved it.

import { h, svg } from "./dom.js";
import { count, integer, shape as shapeText } from "./format.js";
import { tableOf } from "./paging.js";

const WIDTH = 440;
const HEIGHT = { matrix: 190, vector: 48 };
const COLORS = 8;
const ROOM_FOR_LABEL = { short: 26, long: 64, height: 16 };
const ROOM_FOR_GAP = 5;

const COLUMNS = [
  ["Written by", "", ({ rank }) => [h(`span.swatch.color-${rank % COLORS}`), `rank ${rank}`]],
  [
    "Holds",
    "key",
    ({ offsets, sizes }) => shapeText(offsets.map((it, i) => `${it}:${it + sizes[i]}`)),
  ],
];

/** The dimensions to draw down and across, by preference those that are cut. */
function axesOf(shape, shards) {
  const all = shape.map((_, i) => i);
  const cut = all.filter((i) => shards.some((it) => it.sizes[i] < shape[i]));
  const chosen = [...new Set([...cut, ...all])].slice(0, 2).sort((a, b) => a - b);
  return { down: chosen.at(-2), across: chosen.at(-1), unseen: cut.slice(2) };
}

function outline({ x, y, width, height }) {
  const gap = Math.min(width, height) >= ROOM_FOR_GAP ? 1 : 0;
  return `M${x + gap},${y + gap}H${x + width - gap}V${y + height - gap}H${x + gap}Z`;
}

function label({ rank, x, y, width, height }) {
  if (width < ROOM_FOR_LABEL.short || height < ROOM_FOR_LABEL.height) return null;
  const text = width < ROOM_FOR_LABEL.long ? rank : `rank ${rank}`;
  return svg("text", { x: x + width / 2, y: y + height / 2 }, text);
}

function picture(shape, shards, { down, across, unseen }) {
  const tall = down === undefined ? HEIGHT.vector : HEIGHT.matrix;
  const span = ({ offsets, sizes }, axis, pixels) =>
    axis === undefined
      ? [0, pixels]
      : [offsets, sizes].map((it) => (it[axis] / shape[axis]) * pixels);
  const boxes = shards
    .filter((shard) => unseen.every((axis) => shard.offsets[axis] === 0))
    .map((shard) => {
      const [[x, width], [y, height]] = [span(shard, across, WIDTH), span(shard, down, tall)];
      return { rank: shard.rank, x, y, width, height };
    });
  // One path for each color, since there may be thousands of shards.
  const paths = [...Map.groupBy(boxes, (box) => box.rank % COLORS)].map(([color, group]) =>
    svg(`path.color-${color}`, { d: group.map(outline).join("") }),
  );
  const attributes = {
    viewBox: `0 0 ${WIDTH} ${tall}`,
    role: "img",
    "aria-label": "Shards, by rank",
  };
  return svg("svg", attributes, paths, boxes.map(label));
}

function caption(shape, shards, { down, across, unseen }) {
  const ranks = new Set(shards.map((it) => it.rank)).size;
  const dimension = (axis) => `dim ${axis} (${integer(shape[axis])})`;
  return [
    `${count(shards.length, "shard")} from ${count(ranks, "rank")}`,
    down !== undefined && `${dimension(down)} down`,
    across !== undefined && `${dimension(across)} across`,
    ...unseen.map((axis) => `at index 0 of dim ${axis}`),
  ]
    .filter(Boolean)
    .join(" · ");
}

export function shardsFigure(shape, shards) {
  if (shape.includes(0) || shards.length === 0) return h("p.quiet", "It has no elements.");
  const axes = axesOf(shape, shards);
  return [
    h(
      "figure.shards",
      picture(shape, shards, axes),
      h("figcaption.quiet", caption(shape, shards, axes)),
    ),
    shards.length > 1 && tableOf(shards, { label: "Shards", columns: COLUMNS, size: 4 }),
  ];
}
