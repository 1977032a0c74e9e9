// One batch: how it stands, and its rows.

import { create, json, poll } from "./api.js";
import { button, complain, fill, h, number, redraw } from "./dom.js";
import { Rows } from "./rows.js";
import { badge, isOpen, progress, titleOf, waits } from "./progress.js";

export function batchView(id, signal) {
  const [head, actions, summary] = [h("h1"), h("div.actions"), h("div")];
  const [tabs, shown] = [h("div.tabs"), h("div")];
  const lists = { output: new Rows(id, "output", signal), errors: new Rows(id, "errors", signal) };
  let batch, chosen;

  async function cancel() {
    if (!confirm("Cancel this batch? Rows that are done are kept.")) return;
    batch = await json(`batches/${id}/cancel`, { method: "POST", signal });
    await draw();
  }

  async function retry() {
    location.hash = `#/${(await create(`batches/${id}/retry`, {}, signal)).id}`;
  }

  function tab(kind, words) {
    const element = h("button", { type: "button" });
    element.onclick = () => ((chosen = kind), draw().catch(complain));
    tabs.append(element);
    return (counts, current) => {
      element.ariaPressed = kind === current;
      redraw(element, counts[kind], () => [`${words} `, h("span.count", number(counts[kind]))]);
    };
  }
  const drawTabs = [tab("output", "Answered"), tab("errors", "Failed")];

  async function draw() {
    const { completed, failed } = batch.request_counts;
    const counts = { output: completed, errors: failed };
    const kind = chosen ?? (failed && !completed && !isOpen(batch) ? "errors" : "output");
    redraw(head, [batch.status, waits(batch)], () => [h("span", titleOf(batch)), badge(batch)]);
    redraw(actions, batch.status, () => [
      isOpen(batch) && batch.status !== "cancelling" && button("", "Cancel", cancel),
      !isOpen(batch) && failed > 0 && button("", "Retry failed rows", retry),
    ]);
    redraw(summary, batch, () => [progress(batch), notes(batch)]);
    drawTabs.forEach((each) => each(counts, kind));
    if (shown.firstChild !== lists[kind].element) fill(shown, lists[kind].element);
    view.hidden = false;
    await lists[kind].update(counts[kind], isOpen(batch));
  }

  const view = h("div", { hidden: true },
    h("div.heading", head, actions), h("div.panel", summary), tabs, shown);
  poll(signal, async () => {
    batch = await json(`batches/${id}`, { signal });
    await draw();
    return !isOpen(batch);
  });
  return view;
}

function notes(batch) {
  const { usage, skipped } = batch;
  return [
    h("p.facts",
      batch.model && h("span", batch.model),
      usage && h("span", `${number(usage.input_tokens)} tokens in, ${number(usage.output_tokens)} out`),
      skipped && h("span", `${number(skipped.count)} hidden, system or deleted files skipped`),
      batch.output_url && h("span", `Answers go to ${batch.output_url}`),
      h("code.when", batch.id)),
    waits(batch) && h("p.note", "No worker is running this model. One may still be loading; if not, start ",
      h("code", "lensq worker"), "."),
    batch.errors?.data.map((error) => h("p.error", error.message)),
  ];
}
