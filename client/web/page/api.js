// Requests to the gateway, each with the visitor's own token.

import { queryString, reload } from "./route.js";

const TOKEN = "shardkeep_token";
const DOWNLOAD_COOKIE_SECONDS = 30;
const REFRESH_MS = { least: 2000, most: 30_000 };
// A listing that is slow to make is refreshed less often, by this multiple of its cost.
const REFRESH_PER_COST = 20;

export class Failure extends Error {
  /** `status` is 0 if the gateway itself did not answer. */
  constructor(status, message) {
    super(message);
    this.status = status;
    this.isOutage = status === 0 || status >= 502;
    this.isRefusal = status === 401 || status === 403;
  }
}

export const token = () => sessionStorage.getItem(TOKEN);

export function setToken(value) {
  if (value) sessionStorage.setItem(TOKEN, value);
  else sessionStorage.removeItem(TOKEN);
}

/** A link cannot carry a header, so the token goes in a brief cookie for that one path. */
export function authorizeDownload(link) {
  if (!token()) return;
  document.cookie = [
    `${TOKEN}=${encodeURIComponent(token())}`,
    `Path=${link.pathname}`,
    `Max-Age=${DOWNLOAD_COOKIE_SECONDS}`,
    "SameSite=Strict",
    ...(location.protocol === "https:" ? ["Secure"] : []),
  ].join("; ");
}

function messageIn(body, status) {
  try {
    return JSON.parse(body).error;
  } catch {
    return `The answer had the status ${status}.`; // A proxy's, perhaps.
  }
}

async function getText(path, query, signal) {
  const headers = token() ? { Authorization: `Bearer ${token()}` } : {};
  let response, body;
  try {
    response = await fetch(`/-/api/${path}${queryString(query)}`, { headers, signal });
    body = await response.text();
  } catch {
    signal?.throwIfAborted();
    throw new Failure(0, `No answer from ${location.host}.`);
  }
  if (!response.ok) throw new Failure(response.status, messageIn(body, response.status));
  return body;
}

export const get = async (path, query, signal) => JSON.parse(await getText(path, query, signal));

/** Waits that long, and then until the page is visible. Returns whether `signal` still holds. */
export async function pause(ms, signal) {
  await new Promise((resume) => setTimeout(resume, ms));
  while (document.hidden) {
    await new Promise((resume) =>
      document.addEventListener("visibilitychange", resume, { once: true }),
    );
  }
  return !signal.aborted;
}

/** Calls `update` with the answer before it returns, and later whenever the answer changes. */
export async function watch(path, query, signal, update) {
  let shown, cost;
  async function refresh() {
    const start = performance.now();
    const text = await getText(path, query, signal);
    cost = performance.now() - start;
    if (text !== shown) update(JSON.parse((shown = text)));
  }
  async function keepFresh() {
    const { least, most } = REFRESH_MS;
    while (await pause(Math.min(most, Math.max(least, cost * REFRESH_PER_COST)), signal)) {
      await refresh().catch((failure) => failure.isRefusal && reload());
    }
  }
  await refresh();
  keepFresh();
}
