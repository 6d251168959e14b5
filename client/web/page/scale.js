// Maps numbers to pixels, and chooses round numbers to mark on an axis.

function extent(values) {
  const low = values.reduce((a, b) => Math.min(a, b), Infinity);
  const high = values.reduce((a, b) => Math.max(a, b), -Infinity);
  if (values.length === 0) return [0, 1];
  const margin = low === high ? Math.abs(low) / 10 || 1 : 0;
  return [Math.max(low - margin, -Number.MAX_VALUE), Math.min(high + margin, Number.MAX_VALUE)];
}

function roundNumbers(low, high, { most, unit = 1, leastStep = 0 }) {
  const rough = Math.max(leastStep, high / most - low / most) / unit;
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = [1, 2, 5, 10].find((it) => it * power >= rough) * power * unit;
  const first = Math.ceil(low / step);
  const candidates = Array.from({ length: most + 1 }, (_, i) => (first + i) * step);
  return candidates.filter((it) => it >= low && it <= high);
}

/** `ticks` has `most`, and perhaps the `unit` in which they are round, and their `leastStep`. */
export function linearScale(values, [from, to], ticks) {
  const [low, high] = extent(values);
  // Halves, because the span of two finite numbers can overflow.
  const fraction = (value) => (value / 2 - low / 2) / (high / 2 - low / 2) || 0;
  return {
    at: (value) => from + fraction(value) * (to - from),
    ticks: roundNumbers(low, high, ticks),
  };
}

/** Every value must be positive. */
export function logScale(values, range, ticks) {
  const exponents = linearScale(values.map(Math.log10), range, { most: ticks.most, leastStep: 1 });
  const [low, high] = extent(values);
  const powers = exponents.ticks.map((it) => 10 ** it).filter((it) => it >= low && it <= high);
  const round = powers.length > 1 ? powers : roundNumbers(low, high, ticks);
  return { at: (value) => exponents.at(Math.log10(value)), ticks: round.filter((it) => it > 0) };
}
