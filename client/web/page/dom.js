// Builds nodes. Every string becomes text, so nothing from the store is ever parsed as markup.

import { printable } from "./format.js";

const isPresent = (value) => value !== null && value !== undefined && value !== false;

function nodes(children) {
  const present = children.flat(Infinity).filter(isPresent);
  return present.map((child) => (child instanceof Node ? child : printable(String(child))));
}

function build(element, classes, content) {
  const attributes = content[0]?.constructor === Object ? content.shift() : {};
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element.addEventListener(name.slice("on".length), value);
    else if (isPresent(value)) element.setAttribute(name, value);
  }
  if (classes.length) element.classList.add(...classes);
  element.append(...nodes(content));
  return element;
}

/** `h("a.quiet", { href, onclick }, "text", [more])`. Null and false are left out. */
export function h(selector, ...content) {
  const [tag, ...classes] = selector.split(".");
  return build(document.createElement(tag), classes, content);
}

export function svg(selector, ...content) {
  const [tag, ...classes] = selector.split(".");
  return build(document.createElementNS("http://www.w3.org/2000/svg", tag), classes, content);
}

/** Sets the properties that the style sheets read as `var(--name)`. */
export function withVariables(element, variables) {
  for (const [name, value] of Object.entries(variables)) {
    element.style.setProperty(`--${name}`, value);
  }
  return element;
}

const identity = (control) => control.getAttribute("href") ?? control.textContent;

/** Replaces the children. If one of them had the focus, its successor gets it. */
export function fill(element, ...children) {
  const focused = element.contains(document.activeElement) && document.activeElement;
  element.replaceChildren(...nodes(children));
  if (!focused || focused === document.activeElement) return;
  const successor = focused.isConnected
    ? focused
    : [...element.querySelectorAll("a, button")].find((it) => identity(it) === identity(focused));
  (successor ?? element.closest("[tabindex]"))?.focus({ preventScroll: true });
}

/** Leaves equal text alone, so that it stays selected and is not announced again. */
export function setText(element, text) {
  if (element.textContent !== printable(text)) element.textContent = printable(text);
}

/** Calls `draw` once the element has a size, and whenever that changes. */
export const onSize = (element, draw) => new ResizeObserver(() => draw()).observe(element);
