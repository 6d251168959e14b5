// Small parts that the views share.

import { fill, h, setText, withVariables } from "./dom.js";
import { ago } from "./format.js";
import { parameter, remember } from "./route.js";

const COPIED_MS = 1500;

export const button = (label, onclick) => h("button", { type: "button", onclick }, label);

export const badge = (kind, text) => h(`span.badge.${kind}`, text);

export const spinner = (text) => h("p.spinner", { role: "status" }, text);

export const problem = (failure) => h("p.problem", { role: "alert" }, failure.message);

export const notice = (title, ...content) => h("section.notice", h("h1", title), content);

export const notes = (texts) => texts.map((text) => h("p.note", text));

export function card(title, controls, ...content) {
  const header = h("header", h("h2", title), controls && h("div.controls", controls));
  return h("section.card", { "aria-label": title }, header, content);
}

/** A list of `[term, value]`, without those that have no value. */
export function facts(kind, pairs) {
  const known = pairs.filter(([, value]) => value !== null && value !== false);
  return h(
    `dl.${kind}`,
    known.map(([term, value]) => h("div", h("dt", term), h("dd", value))),
  );
}

export const meter = (fraction) => withVariables(h("span.meter"), { fraction });

export function time(instant) {
  return h("time", { datetime: instant, title: new Date(instant).toLocaleString() }, ago(instant));
}

export function refreshTimes() {
  for (const it of document.querySelectorAll("time")) setText(it, ago(it.dateTime));
}

/** A search box whose text is the address's parameter `name`. */
export function filterBox(label, name, onChange) {
  const input = h("input", {
    type: "search",
    "aria-label": label,
    placeholder: label,
    value: parameter(name),
    spellcheck: "false",
    autocapitalize: "off",
    oninput() {
      remember({ [name]: input.value });
      onChange();
    },
  });
  return input;
}

export function checkbox(label, checked, onchange) {
  return h(
    "label.check",
    h("input", { type: "checkbox", checked: checked && "", onchange }),
    label,
  );
}

export function snippet(label, ...lines) {
  const code = h(
    "code",
    lines.flatMap((line, i) => [i > 0 && new Text("\n"), line]),
  );
  const copy = button("Copy", async () => {
    getSelection().selectAllChildren(code);
    // Browsers offer the clipboard only to pages on HTTPS or loopback.
    const copied = await navigator.clipboard?.writeText(code.textContent).then(
      () => true,
      () => false,
    );
    setText(copy, copied || document.execCommand("copy") ? "Copied" : "Selected");
    setTimeout(() => setText(copy, "Copy"), COPIED_MS);
  });
  return h("div.snippet", { role: "group", "aria-label": label }, h("pre", code), copy);
}

/**
 * A place for the result of slow work. `start(text, work)` shows the nodes that `work(signal)`
 * gives, and cancels the work before it.
 */
export function job(viewSignal) {
  const element = h("div.job", { tabindex: -1 });
  let running = null;
  function cancel() {
    running?.abort();
    fill(element);
  }
  async function start(text, work) {
    cancel();
    running = new AbortController();
    const signal = AbortSignal.any([viewSignal, running.signal]);
    fill(element, h("div.working", spinner(text), button("Cancel", cancel)));
    const result = await work(signal).catch(problem);
    if (!signal.aborted) fill(element, result);
  }
  return { element, start };
}
