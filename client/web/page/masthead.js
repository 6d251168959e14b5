// What surrounds every view: the links, the server's health and the token's dialog.

import { fill, h, setText } from "./dom.js";
import { outageAdvice } from "./failure.js";
import { count } from "./format.js";
import { currentView } from "./route.js";
import { onStatus } from "./status.js";
import { tokenForm } from "./token.js";
import { button } from "./widgets.js";

const byId = (id) => document.getElementById(id);

function alerts({ status, failure }) {
  if (failure?.isOutage) {
    const [title, advice] = outageAdvice(failure);
    return [`${title}, so this may be out of date. ${advice}`];
  }
  return [
    status?.read_only_reason && `The server has stopped writing: ${status.read_only_reason}.`,
    status?.damaged_pieces &&
      `The store has ${count(status.damaged_pieces, "damaged piece")}. Run “shardkeep verify”.`,
  ].filter(Boolean);
}

function showHealth(news) {
  setText(byId("alerts"), alerts(news).join(" "));
  setText(byId("open-count"), String(news.status?.operations.length || ""));
  byId("server").className = news.failure?.isOutage ? "down" : "up";
}

function askForToken() {
  const dialog = byId("token-dialog");
  fill(
    dialog,
    h("h2", "Access token"),
    tokenForm(),
    button("Close", () => dialog.close()),
  );
  dialog.showModal();
}

export function startMasthead() {
  byId("skip").addEventListener("click", () => document.querySelector("main").focus());
  byId("token-button").addEventListener("click", askForToken);
  onStatus(showHealth);
}

export function updateMasthead(server) {
  setText(byId("server"), server);
  const isActivity = currentView() === "activity";
  byId("runs-link").ariaCurrent = String(!isActivity);
  byId("activity-link").ariaCurrent = String(isActivity);
}
