// What the model said: text, the fields of its JSON, or each label's probability.

import { h } from "./dom.js";
import { bar } from "./progress.js";

const MOST_LABELS = 6;
const LOW_COVERAGE = 0.5;
const WHY_CUT_OFF = {
  max_tokens: "Cut off at max_tokens",
  context: "Cut off: the context had no room left",
  repetition: "Cut off: the model kept repeating itself",
};

export function answer(completion, isJson) {
  return completion.choices.map((choice) => [
    choice.message.reasoning_content && reasoning(choice.message.reasoning_content),
    choice.labels ? labels(choice.labels) : text(choice.message.content, isJson),
    (choice.label_coverage ?? 1) < LOW_COVERAGE && lowCoverage(choice.label_coverage),
    choice.finish_reason === "length" && h("p.cut", WHY_CUT_OFF[choice.length_reason] ?? "Cut off"),
  ]);
}

export const problem = (error) => [h("p.error", error.message), h("code.muted", error.code)];

const reasoning = (content) =>
  h("details.reasoning", h("summary", "Reasoning"), h("p.asked", { dir: "auto" }, content.trim()));

const lowCoverage = (share) => h("p.note",
  `These labels hold under ${Math.floor(100 * share) + 1}% of the model's probability. They may not fit the question or the picture.`);

function text(content, isJson) {
  const fields = isJson ? fieldsOf(content) : [];
  if (!fields.length) return h("p.said", { dir: "auto" }, content.trim() || h("i.muted", "Nothing"));
  return h("dl.said", fields.map(([name, value]) => [
    h("dt", name),
    h("dd", { dir: "auto" }, typeof value === "string" ? value : JSON.stringify(value)),
  ]));
}

/** None if it is no object, or has a number that JavaScript would round. */
function fieldsOf(content) {
  try {
    const value = JSON.parse(content, (_, x) => {
      if (Number.isInteger(x) && !Number.isSafeInteger(x)) throw new RangeError();
      return x;
    });
    return Object.getPrototypeOf(value) === Object.prototype ? Object.entries(value) : [];
  } catch {
    return [];
  }
}

function labels(shares) {
  const likeliest = Object.entries(shares).sort((a, b) => b[1] - a[1]).slice(0, MOST_LABELS);
  return h("div.said.labels", likeliest.map(([label, share]) => [
    h("span", label),
    bar(["busy", share]),
    h("span.muted", `${(100 * share).toFixed(1)}%`),
  ]));
}
