// Tabs, of which the address names the open one. A panel is built when it is first opened.

import { fill, h } from "./dom.js";
import { parameter, remember } from "./route.js";

/** A tab is `{ id, title, build }`. */
export function tabs(all) {
  const panels = all.map(({ id }) =>
    h("div", { role: "tabpanel", id: `${id}-panel`, "aria-labelledby": `${id}-tab` }),
  );
  const buttons = all.map(({ id, title }, index) =>
    h(
      "button",
      {
        type: "button",
        role: "tab",
        id: `${id}-tab`,
        "aria-controls": `${id}-panel`,
        onclick: () => choose(index),
        onkeydown: (event) => move(event, index),
      },
      title,
    ),
  );

  function open(index) {
    buttons.forEach((button, i) => {
      button.ariaSelected = String(i === index);
      button.tabIndex = i === index ? 0 : -1;
      panels[i].hidden = i !== index;
    });
    if (!panels[index].hasChildNodes()) fill(panels[index], all[index].build());
  }

  function choose(index) {
    remember({ tab: index > 0 ? all[index].id : null });
    open(index);
    buttons[index].focus();
  }

  function move(event, index) {
    const target = { ArrowLeft: index - 1, ArrowRight: index + 1, Home: 0, End: -1 }[event.key];
    if (target === undefined || event.altKey || event.metaKey) return;
    event.preventDefault();
    choose((target + all.length) % all.length);
  }

  open(
    Math.max(
      0,
      all.findIndex((it) => it.id === parameter("tab")),
    ),
  );
  return h("section.card", h("div", { role: "tablist" }, buttons), panels);
}
