// Works out how far each rank of a save or load has come, and which are holding it up.

// A rank is late when it is this far behind the median rank, as a fraction of its own work,
const LATE_BY = 0.25;
// or when a save waits for it and for no more than this fraction of the ranks.
const LAST_FEW = 1 / 8;

function progress(operation, rank, joined, isAwaited) {
  const { done_bytes: done = 0, total_bytes: total = 0, connected = false } = joined ?? {};
  const isPlanned = !["joining", "planning"].includes(operation.phase);
  const hasLoaded = done >= total && (total > 0 || !connected);
  const isFinished = operation.phase === "loading" ? hasLoaded : !isAwaited;
  const fraction = total > 0 ? done / total : Number(isPlanned && isFinished);
  let state = operation.phase;
  if (!joined) state = "not joined";
  else if (isFinished) state = isPlanned ? "done" : "ready";
  else if (!connected) state = "disconnected";
  return { rank, done, total, fraction, state, isFinished };
}

/** Every rank of the operation, as `{ rank, done, total, fraction, state, isLate }`. */
export function ranksOf(operation) {
  const joined = new Map(operation.ranks.map((it) => [it.rank, it]));
  const awaited = new Set(operation.waiting_for);
  const numbers = [...new Set([...joined.keys(), ...awaited])].sort((a, b) => a - b);
  const ranks = numbers.map((it) => progress(operation, it, joined.get(it), awaited.has(it)));
  const median = ranks.map((it) => it.fraction).sort((a, b) => a - b)[ranks.length >> 1];
  const fewAreLeft = ranks.length > 1 && awaited.size <= Math.max(1, ranks.length * LAST_FEW);
  const isLate = ({ rank, state, fraction, isFinished }) =>
    !isFinished &&
    (state !== operation.phase || median - fraction > LATE_BY || (fewAreLeft && awaited.has(rank)));
  return ranks.map((it) => ({ ...it, isLate: isLate(it) }));
}
