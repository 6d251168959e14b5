// Says what went wrong, and what to do about it.

import { token } from "./api.js";
import { h } from "./dom.js";
import { href, reload } from "./route.js";
import { tokenForm } from "./token.js";
import { button, notice } from "./widgets.js";

export function outageAdvice(failure) {
  return failure.status === 0
    ? [
        "The gateway is not answering",
        "Check your connection, and that “shardkeep web” is running.",
      ]
    : [
        "The server is not answering",
        "Check that “shardkeep-server” is running, and read its log.",
      ];
}

/** Takes the place of a whole view. */
export function failureNotice(failure) {
  const detail = h("p.detail", failure.message);
  if (failure.isOutage) {
    const [title, advice] = outageAdvice(failure);
    return notice(title, h("p", advice, " This page keeps trying."), detail);
  }
  const toRuns = h("p", h("a", { href: href("") }, "See all runs"));
  switch (failure.status) {
    case 401:
      return notice(
        token() ? "The server does not know this token" : "This store needs a token",
        h("p", "Its operator makes one with ", h("code", "shardkeep-server token"), "."),
        tokenForm(),
      );
    case 403:
      return notice(
        "This token may not read that",
        detail,
        h("p", "Use a token that has the right to read this project."),
        tokenForm(),
        toRuns,
      );
    case 404:
      return notice("Not found", detail, toRuns);
    default:
      return notice("That did not work", detail, button("Try again", reload), toRuns);
  }
}
