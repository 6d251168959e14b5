// Draws points as a line. However many there are, they take a bounded number of nodes.

import { svg } from "./dom.js";
import { integer } from "./format.js";
import { linearScale, logScale } from "./scale.js";

const MARGIN = { top: 24, right: 24, bottom: 28, left: 68 };
const ROOM_BELOW = 12;
const PIXELS_PER_DOT = 9;
const PIXELS_PER_TICK = 90;
const MOST_TAGS = 8;
const MOST_TAG_LETTERS = 14;

const at = (point) => `${point.left.toFixed(1)},${point.top.toFixed(1)}`;

const dots = (kind, points) =>
  svg(`path.${kind}`, { d: points.map((it) => `M${at(it)}h0`).join("") });

/** The line breaks at a gap, and where the run went back to an earlier step. */
function strokes(points) {
  const all = [];
  points.forEach((point, i) => {
    if (point.isGap) return;
    const before = points[i - 1];
    if (!before || before.isGap || before.x > point.x) all.push([]);
    all.at(-1).push(point);
  });
  return all;
}

function line(points, floor) {
  const parts = strokes(points);
  const outline = (part) => `M${part.map(at).join("L")}`;
  const area = (part) => `${outline(part)}V${floor}H${part[0].left}Z`;
  return [
    svg("path.area", { d: parts.map(area).join("") }),
    svg("path.line", { d: parts.map((part) => `${outline(part)}h0`).join("") }),
  ];
}

function tagNames(points, width) {
  const tagged = points.filter((it) => it.checkpoint.tags.length).slice(-MOST_TAGS);
  return tagged.map(({ left, top, checkpoint }) => {
    const anchor = left > width - 2 * MARGIN.right ? "end" : "middle";
    const text = [...checkpoint.tags[0]].slice(0, MOST_TAG_LETTERS).join("");
    return svg("text.tag", { x: left, y: top - 12, "text-anchor": anchor }, text);
  });
}

function axes(x, y, series, { width, height }) {
  return [
    y.ticks.map((tick) => [
      svg("path.grid", { d: `M${MARGIN.left},${y.at(tick)}H${width - MARGIN.right}` }),
      svg("text.y", { x: MARGIN.left - 10, y: y.at(tick) }, series.format(tick)),
    ]),
    x.ticks.map((tick) => svg("text.x", { x: x.at(tick), y: height - 8 }, integer(tick + 0))),
  ];
}

/**
 * Takes `{ x, y, checkpoint }`s, and returns the picture and the points' `left` and `top`.
 * A point that the scale has no place for, such as a NaN, is marked at the top.
 */
export function chart(data, series, { width, height, isLog }) {
  const floor = height - MARGIN.bottom;
  const hasPlace = (point) => Number.isFinite(point.y) && (!isLog || point.y > 0);
  const values = data.filter(hasPlace).map((it) => it.y);
  const x = linearScale(
    data.map((it) => it.x),
    [MARGIN.left, width - MARGIN.right],
    { most: Math.max(5, Math.floor(width / PIXELS_PER_TICK)), leastStep: 1 },
  );
  const range = [series.fromZero ? floor : floor - ROOM_BELOW, MARGIN.top];
  const ticks = { most: 6, ...series.ticks?.(values) };
  const y = isLog
    ? logScale(values, range, ticks)
    : linearScale(series.fromZero ? [0, ...values] : values, range, ticks);
  const points = data.map((it) => ({
    ...it,
    isGap: !hasPlace(it),
    left: x.at(it.x),
    top: hasPlace(it) ? y.at(it.y) : MARGIN.top / 2,
  }));
  const picture = svg(
    "svg",
    { width, height, "aria-hidden": "true" },
    axes(x, y, series, { width, height }),
    line(points, floor),
    points.length * PIXELS_PER_DOT < width &&
      dots(
        "dots",
        points.filter((it) => !it.isGap),
      ),
    dots(
      "kept",
      points.filter(({ checkpoint }) => checkpoint.pinned || checkpoint.tags.length),
    ),
    dots(
      "gaps",
      points.filter((it) => it.isGap),
    ),
    tagNames(points, width),
  );
  return { picture, points };
}
