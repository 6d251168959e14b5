// The form that takes a token.

import { setToken, token } from "./api.js";
import { h } from "./dom.js";
import { reload } from "./route.js";
import { pollStatus } from "./status.js";
import { button } from "./widgets.js";

function use(value) {
  setToken(value);
  document.querySelector("#token-dialog").close();
  pollStatus();
  reload();
}

export function tokenForm() {
  const input = h("input", {
    type: "password",
    "aria-label": "Access token",
    placeholder: "sk-…",
    autocomplete: "off",
    required: "",
    pattern: "\\s*[!-~]+\\s*",
    title: "A token has only ASCII letters, digits and punctuation.",
  });
  function onsubmit(event) {
    event.preventDefault();
    use(input.value.trim());
  }
  return h(
    "form.token",
    { onsubmit },
    h(
      "div.controls",
      input,
      h("button.primary", "Use token"),
      token() && button("Forget token", () => use(null)),
    ),
    h("p.quiet", "It stays in this tab, and goes only to this gateway."),
  );
}
