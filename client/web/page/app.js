// Shows the view that the address names.
//
// A view is `async ({ server, signal }) => nodes`. `signal` aborts when the visitor moves on, which
// ends the view's polls and cancels its work on the gateway.

import { activityView } from "./activity.js";
import { Failure, get, pause } from "./api.js";
import { checkpointView } from "./checkpoint.js";
import { fill } from "./dom.js";
import { failureNotice } from "./failure.js";
import { printable } from "./format.js";
import { startMasthead, updateMasthead } from "./masthead.js";
import { currentView, parameter } from "./route.js";
import { runView } from "./run.js";
import { runsView } from "./runs.js";
import { pollStatus } from "./status.js";
import { refreshTimes, spinner } from "./widgets.js";

const RETRY_MS = 1000;
const CLOCK_MS = 30_000;
const VIEWS = new Map([
  ["", runsView],
  ["run", runView],
  ["checkpoint", checkpointView],
  ["activity", activityView],
]);

const main = document.querySelector("main");
let server = null;
let showing = null;

async function buildView(signal) {
  server ??= (await get("about", {}, signal)).server;
  updateMasthead(server);
  const view = VIEWS.get(currentView());
  if (!view) throw new Failure(404, "This page has no such address.");
  return view({ server, signal });
}

async function show() {
  showing?.abort();
  const { signal } = (showing = new AbortController());
  document.title = printable([parameter("name"), "Shardkeep"].filter(Boolean).join(" · "));
  fill(main, spinner("Loading…"));
  let failure;
  do {
    failure = null;
    const content = await buildView(signal).catch((error) => failureNotice((failure = error)));
    if (signal.aborted) return;
    document.body.classList.toggle("failed", failure !== null);
    fill(main, content);
  } while (failure?.isOutage && (await pause(RETRY_MS, signal)));
}

addEventListener("hashchange", () => {
  main.focus({ preventScroll: true });
  show();
});
setInterval(refreshTimes, CLOCK_MS);
startMasthead();
pollStatus();
show();
