// Turns numbers, times and names into text.

// Controls, and the invisible marks that could hide or reorder the text around them.
const UNPRINTABLE = /[\p{Cc}\p{Bidi_Control}\u200b\u2028\u2029\ufeff]/gu;
const BYTE_UNITS = ["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"];
const TIME_UNITS = [
  [86400, "d"],
  [3600, "h"],
  [60, "min"],
  [1, "s"],
];
const DECIMAL = /^[+-]?(\d+(\.\d*)?|\.\d+)(e[+-]?\d+)?$/i;
const NOT_FINITE = /^[+-]?(nan|inf|infinity)$/i;
const grouped = new Intl.NumberFormat("en-US");

export function printable(text) {
  return text.replace(UNPRINTABLE, (it) => `\\u${it.charCodeAt(0).toString(16).padStart(4, "0")}`);
}

export const pythonLiteral = (text) => printable(JSON.stringify(text));

export function shellWord(text) {
  return /^[\w./:-]+$/.test(text) ? text : `'${text.replaceAll("'", "'\\''")}'`;
}

export const integer = (value) => grouped.format(value);

export const count = (value, noun, plural = `${noun}s`) =>
  `${integer(value)} ${value === 1 ? noun : plural}`;

export function bytes(value) {
  let unit = 0;
  for (; value >= 1023.95; unit++) value /= 1024;
  return `${value.toFixed(unit ? 1 : 0)} ${BYTE_UNITS[unit]}`;
}

/** Also takes null, and the strings in which the gateway sends numbers that are not finite. */
export function number(value) {
  if (typeof value !== "number") return value ?? "–";
  const size = Math.abs(value);
  if (Number.isInteger(value) && size < 1e12) return integer(value + 0);
  const rounded = Number(value.toPrecision(5));
  return size < 1e-4 || size >= 1e6 ? rounded.toExponential() : String(rounded);
}

/** A label's number: NaN if it is not finite, and null if the label is other text. */
export function numberIn(label) {
  if (!DECIMAL.test(label)) return NOT_FINITE.test(label) ? NaN : null;
  return Number.isFinite(Number(label)) ? Number(label) : NaN;
}

/** Rounds a long fraction, and leaves any other label as it is. */
export function labelValue(label) {
  return /\.\d{6}/.test(label) && numberIn(label) ? number(Number(label)) : label;
}

export function duration(seconds) {
  const [size, unit] = TIME_UNITS.find(([size]) => seconds >= 2 * size) ?? TIME_UNITS.at(-1);
  return `${Math.floor(seconds / size)} ${unit}`;
}

export function ago(time) {
  const seconds = (Date.now() - Date.parse(time)) / 1000;
  return seconds < 120 ? "just now" : `${duration(seconds)} ago`;
}

export const shape = (sizes) => `[${sizes.join(", ")}]`;

export const type = (entry) => (entry.dtype ? `${entry.dtype} ${shape(entry.shape)}` : entry.kind);

export const runOf = (name) => name.slice(0, Math.max(0, name.lastIndexOf("/")));

export const leafOf = (name) => name.slice(name.lastIndexOf("/") + 1);

/** Joins the first few items: "a, b and 7 more". */
export function some(items, most) {
  const shown = items.slice(0, most);
  if (items.length > most) shown.push(`${integer(items.length - most)} more`);
  return shown.length < 2 ? shown.join("") : `${shown.slice(0, -1).join(", ")} and ${shown.at(-1)}`;
}

/** A test for text that holds every word of `filter`, in either case. `*` separates words too. */
export function matcher(filter) {
  const words = filter
    .toLowerCase()
    .split(/[\s*]+/)
    .filter(Boolean);
  return (text) => words.every((word) => text.toLowerCase().includes(word));
}
