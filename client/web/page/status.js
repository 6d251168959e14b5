// One poll of the server's status, which the masthead and the views share.

import { get, pause } from "./api.js";
import { reload } from "./route.js";

const POLL_MS = 1000;
const changes = new EventTarget();
let latest = null;
let polling = null;

/** Calls `listener({ status })` or `listener({ failure })` now, and after each poll. */
export function onStatus(listener, signal) {
  changes.addEventListener("change", () => listener(latest), { signal });
  if (latest) listener(latest);
}

/** Starts over, as a new token requires. A token that is refused is not tried again. */
export async function pollStatus() {
  polling?.abort();
  const { signal } = (polling = new AbortController());
  latest = null;
  do {
    const news = await get("status", {}, signal).then(
      (status) => ({ status }),
      (failure) => ({ failure }),
    );
    if (signal.aborted) return;
    if (news.failure?.isRefusal && latest) reload(); // The token has been revoked.
    latest = news;
    changes.dispatchEvent(new Event("change"));
  } while (!latest.failure?.isRefusal && (await pause(POLL_MS, signal)));
}
