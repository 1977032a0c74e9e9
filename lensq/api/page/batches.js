// The caller's batches, newest first, a page at a time.

import { json, poll } from "./api.js";
import { button, h, redraw } from "./dom.js";
import { badge, progress, titleOf } from "./progress.js";

export function batchesView(signal) {
  const list = h("div.batches");
  const pager = h("div.pager");
  const cursors = []; // the last id of each newer page
  let entries = new Map();

  async function load() {
    const after = cursors.at(-1);
    const page = await json(after ? `batches?after=${after}` : "batches", { signal });
    if (after !== cursors.at(-1)) return;
    const entryFor = ({ id }) => entries.get(id) ?? h("a.panel.entry", { href: `#/${id}` });
    entries = new Map(page.data.map((batch) => [batch.id, entryFor(batch)]));
    for (const batch of page.data) {
      redraw(entries.get(batch.id), batch, () => [
        h("div.title", h("strong", titleOf(batch)), badge(batch)),
        progress(batch),
      ]);
    }
    redraw(list, [...entries.keys()], () => (entries.size ? [...entries.values()] : empty()));
    redraw(pager, [after, page.last_id, page.has_more], () => [
      after && button("", "Newer", () => (cursors.pop(), load())),
      page.has_more && button("", "Older", () => (cursors.push(page.last_id), load())),
    ]);
  }

  poll(signal, load);
  return [h("h1", "Batches"), list, pager];
}

function empty() {
  const url = new URL(".", location).href.replace(/\/$/, "");
  return h("div.panel.empty",
    h("h2", "No batches yet"),
    h("p", h("a", { href: "#/try" }, "Try a prompt"), " on one image, or send a whole folder:"),
    h("pre", `lensq run photos/ --url ${url} -o answers.csv`));
}
