// The plot's surface, with a cursor that the pointer and the keyboard move among the points.

import { fill, h, withVariables } from "./dom.js";
import { leafOf } from "./format.js";
import { checkpointLink } from "./names.js";
import { href } from "./route.js";

export function plotCursor() {
  let [points, series] = [[], null];
  let chosen = null; // The name of the checkpoint under the cursor, once that has been moved.
  const [readout, cursor] = [h("p.readout"), h("div.cursor")];
  const surface = h("div.chart", {
    role: "slider",
    tabindex: 0,
    "aria-label": "Checkpoint in the plot",
    "aria-valuemin": 1,
    onpointermove: pointAt,
    onpointerdown: pointAt,
    onkeydown,
    onclick: (event) => event.pointerType === "mouse" && open(),
  });

  function position() {
    const index = points.findIndex((it) => it.checkpoint.name === chosen);
    return index < 0 ? points.length - 1 : index;
  }

  function draw() {
    const index = position();
    const { left, top, y, checkpoint } = points[index];
    const value = Number.isNaN(y) ? "not finite" : series.format(y);
    const link = checkpointLink(checkpoint.name, leafOf(checkpoint.name));
    withVariables(cursor, { left: `${left}px`, top: `${top}px` });
    fill(readout, h("strong", value), " at ", link);
    surface.ariaValueMax = points.length;
    surface.ariaValueNow = index + 1;
    surface.ariaValueText = `${series.title} ${readout.textContent}`;
  }

  function moveTo(point) {
    if (!point) return;
    chosen = point.checkpoint.name;
    draw();
  }

  function pointAt(event) {
    const box = surface.getBoundingClientRect();
    // Height counts a little, to tell apart the checkpoints of one step.
    const distance = ({ left, top }) =>
      Math.abs(box.left + left - event.clientX) + Math.abs(box.top + top - event.clientY) / 20;
    moveTo(points.reduce((a, b) => (distance(b) < distance(a) ? b : a), points[0]));
  }

  function open() {
    location.hash = href("checkpoint", { name: points[position()].checkpoint.name });
  }

  function onkeydown(event) {
    if (event.altKey || event.ctrlKey || event.metaKey) return;
    if (event.key === "Enter") return open();
    const [index, last] = [position(), points.length - 1];
    const leap = Math.ceil(points.length / 10);
    const target = {
      ArrowLeft: index - 1,
      ArrowRight: index + 1,
      PageDown: index - leap,
      PageUp: index + leap,
      Home: 0,
      End: last,
    }[event.key];
    if (target === undefined) return;
    event.preventDefault();
    moveTo(points[Math.max(0, Math.min(last, target))]);
  }

  function show(drawn, newSeries) {
    [points, series] = [drawn.points, newSeries];
    fill(surface, drawn.picture, cursor);
    draw();
  }
  return { readout, surface, show };
}
