// The address holds all that a view shows, as in `#/run?name=llama&filter=prod`.

export function queryString(parameters) {
  const pairs = Object.entries(parameters)
    .filter(([, value]) => value !== null && value !== undefined && value !== "")
    .map(([name, value]) => `${name}=${encodeURIComponent(value)}`);
  return pairs.length ? `?${pairs.join("&")}` : "";
}

export function href(view, parameters = {}) {
  return `#/${view}${queryString(parameters).replaceAll("%2F", "/")}`;
}

export const currentView = () => location.hash.replace(/^#\/?|\?.*/g, "");

const currentParameters = () => new URLSearchParams(location.hash.replace(/^[^?]*/, ""));

export const parameter = (name) => currentParameters().get(name) ?? "";

/** Changes parameters of the address, without a new entry in the history or a new view. */
export function remember(changes) {
  const parameters = { ...Object.fromEntries(currentParameters()), ...changes };
  history.replaceState(null, "", href(currentView(), parameters));
}

/** Builds the current view afresh. */
export const reload = () => dispatchEvent(new HashChangeEvent("hashchange"));
