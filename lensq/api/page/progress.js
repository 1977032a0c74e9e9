// A batch's title, status and progress, in the list and on its own.

import { duration, h, number } from "./dom.js";

export const isOpen = (batch) => ["validating", "in_progress", "cancelling"].includes(batch.status);
export const waits = (batch) => batch.status === "in_progress" && batch.workers === 0;

export function titleOf(batch) {
  const name = batch.metadata.name ?? batch.input_url;
  return batch.retry_of ? `Retry of ${name ?? batch.retry_of}` : (name ?? batch.id);
}

export function badge(batch) {
  const { completed, failed } = batch.request_counts;
  if (waits(batch)) return h("span.badge.warn", "Waiting for a worker");
  if (batch.status === "completed" && failed && !completed) return h("span.badge.bad", "All failed");
  const [tone, words] = {
    validating: ["busy", "Reading its input"],
    in_progress: ["busy", "Running"],
    cancelling: ["warn", "Cancelling"],
    completed: ["good", "Completed"],
    failed: ["bad", "Failed"],
    cancelled: ["plain", "Cancelled"],
    expired: ["warn", "Expired"],
  }[batch.status] ?? ["plain", batch.status];
  return h(`span.badge.${tone}`, words);
}

/** Each part is a tone and its share of the whole. */
export function bar(...parts) {
  return h("div.bar", { ariaHidden: true }, parts.map(([tone, share]) => {
    const part = h(`span.${tone}`);
    part.style.width = `${100 * share || 0}%`;
    return part;
  }));
}

export function progress(batch) {
  const { total, completed, failed, cut_off } = batch.request_counts;
  const moving = batch.rows_per_second && !waits(batch);
  const started = new Date(1000 * batch.created_at);
  return [
    batch.metadata.prompt && h("p.prompt", { dir: "auto" }, batch.metadata.prompt),
    bar([isOpen(batch) ? "busy" : "good", completed / total], ["bad", failed / total]),
    h("p.facts",
      h("span", `${number(completed + failed)} of ${number(total)} rows`),
      failed > 0 && h("span.error", `${number(failed)} failed`),
      cut_off > 0 && h("span", `${number(cut_off)} cut off`),
      moving && h("span", `${batch.rows_per_second} rows/s, ${duration(batch.seconds_left)} left`),
      h("span.when", started.toLocaleString([], { dateStyle: "medium", timeStyle: "short" }))),
  ];
}
