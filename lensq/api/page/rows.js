// A batch's answered or failed rows, each beside its image. It reads only what it shows.

import { answer, problem } from "./answer.js";
import { blob, call, json } from "./api.js";
import { button, fill, h, number, redraw, show } from "./dom.js";

const SCREENFUL = 48;
const MOST_PARTS = 64;
const LOADS_AT_ONCE = 3; // so that polling keeps some of the browser's six connections

export class Rows {
  constructor(id, kind, signal) {
    Object.assign(this, { id, kind, signal, cursor: 0, wanted: SCREENFUL, unshown: [] });
    [this.grid, this.foot] = [h("div.rows"), h("div.pager")];
    this.element = h("div", this.grid, this.foot);
    this.turn = Promise.resolve();
    [this.inView, this.loads] = [new Set(), 0];
    this.watcher = new IntersectionObserver((seen) => this.saw(seen), { rootMargin: "400px" });
    signal.addEventListener("abort", () => this.watcher.disconnect());
  }

  /** `total` is how many rows there are by now. Calls take turns, since they share the cursor. */
  update(total, isOpen) {
    const run = () => this.catchUp(total, isOpen);
    return (this.turn = this.turn.then(run, run));
  }

  async catchUp(total, isOpen) {
    const shown = () => this.grid.childElementCount;
    // A part has from one row to thousands, so more are asked for only while they prove small.
    for (let parts = 1; shown() < Math.min(this.wanted, total); parts = Math.min(4 * parts, MOST_PARTS)) {
      if (!this.unshown.length && !(await this.read(parts))) break;
      const lines = this.unshown.splice(0, this.wanted - shown());
      this.grid.append(...lines.map((line) => this.card(JSON.parse(line))));
    }
    this.more = () => this.update(total, isOpen);
    const none = this.kind === "output" ? "No answers" : "No failed rows";
    redraw(this.foot, [shown() < total && shown(), !total, isOpen], () => [
      !total && h("p.muted", `${none}${isOpen ? " yet" : ""}.`),
      shown() < total && button("", `Show more than ${number(shown())}`, () => {
        this.wanted += SCREENFUL;
        return this.more();
      }),
    ]);
  }

  async read(parts) {
    const path = `batches/${this.id}/${this.kind}?after=${this.cursor}&parts=${parts}`;
    const response = await call(path, { signal: this.signal });
    this.unshown = (await response.text()).split("\n").filter(Boolean);
    this.cursor = response.headers.get("Lensq-Next");
    return this.unshown.length;
  }

  card(row) {
    const frame = h("button.frame", { type: "button", ariaLabel: `Open ${nameOf(row)}` });
    frame.onclick = () => this.enlarge(row);
    frame.load = () => this.draw(frame, row, 384, 0);
    this.watcher.observe(frame);
    return h("article.panel.row", frame, h("div.words", caption(row), outcome(row)));
  }

  saw(seen) {
    for (const { target, isIntersecting } of seen) this.inView[isIntersecting ? "add" : "delete"](target);
    for (const frame of this.inView) {
      if (this.loads === LOADS_AT_ONCE || this.signal.aborted) return;
      this.inView.delete(frame);
      this.watcher.unobserve(frame);
      this.loads += 1;
      frame.load().then(() => ((this.loads -= 1), this.saw([])));
    }
  }

  pathOf = (row) => `batches/${this.id}/rows/${row.chunk}/${row.line}`;

  async draw(frame, row, side, image) {
    const path = `${this.pathOf(row)}/thumbnail?page=${row.page ?? 1}&side=${side}&image=${image}`;
    try {
      fill(frame, show(h("img", { alt: "" }), await blob(path, { signal: this.signal })));
    } catch (error) {
      fill(frame, h("span.muted", { title: error.message }, "No picture"));
    }
  }

  async enlarge(row) {
    const [pictures, asked] = [h("div.pictures"), h("div")];
    const dialog = h("dialog", { onclose: () => dialog.remove() },
      h("div.enlarged", pictures, h("div.words",
        h("div.heading", caption(row), button("", "Close", () => dialog.close())), asked, outcome(row))));
    dialog.onclick = (event) => event.target === dialog && dialog.close();
    this.element.append(dialog);
    dialog.showModal();
    const found = await json(this.pathOf(row), { signal: this.signal }).catch(() => ({}));
    fill(asked, found.text && h("p.asked", { dir: "auto" }, found.text));
    for (let image = 0; image < found.images && dialog.open; image++) {
      await this.draw(pictures.appendChild(h("div.frame")), row, 1600, image);
    }
  }
}

const nameOf = (row) => row.input ?? row.custom_id ?? `Line ${row.line}`;

/** The file's own name first, since a long folder would push it out of sight. */
function caption(row) {
  const name = nameOf(row);
  const cut = name.replace(/\/+$/, "").lastIndexOf("/") + 1;
  return h("p.name", { title: name },
    h("strong", name.slice(cut)),
    row.page && h("span.page", `page ${row.page}`),
    h("span.muted", name.slice(0, cut)));
}

function outcome(row) {
  const error = row.error ?? row.response.body.error;
  return error ? problem(error) : answer(row.response.body, row.is_json);
}
