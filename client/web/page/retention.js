// A run's retention rules in words, and what they will remove next.

import { h } from "./dom.js";
import { count, duration, integer, leafOf, some } from "./format.js";

const NAMES_SHOWN = 3;

function rulesInWords(rules) {
  const best = rules.best_is_highest ? "highest" : "lowest";
  return [
    rules.keep_last && `the last ${integer(rules.keep_last)}`,
    rules.keep_every_steps && `one every ${count(rules.keep_every_steps, "step")}`,
    rules.keep_best && `the best ${integer(rules.keep_best)} by ${best} ${rules.best_label}`,
    rules.keep_unscored && `those with no ${rules.best_label} yet`,
    rules.keep_within_seconds && `those younger than ${duration(rules.keep_within_seconds)}`,
  ].filter(Boolean);
}

export function retentionSummary({ retention, next_removed: removed }) {
  const rules = rulesInWords(retention);
  if (rules.length === 0) return h("p.quiet", "No rules, so every checkpoint is kept.");
  const names = some(removed.map(leafOf), NAMES_SHOWN);
  return [
    h("p.quiet", `Keeps ${rules.join(", ")}, and all that are pinned or tagged.`),
    h("p", "The next commit removes ", names ? h("strong.removed", names) : "nothing", "."),
  ];
}
