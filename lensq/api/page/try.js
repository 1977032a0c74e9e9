// One image and one prompt, as a job.

import { answer, problem } from "./answer.js";
import { blob, call, create, json } from "./api.js";
import { button, complain, fill, h, number, show } from "./dom.js";

const MOST_BYTES = 47 * 2 ** 20; // in base64, what fits a request
const WAIT_SECONDS = 3;
const FORMS = {
  text: ["Free text"],
  labels: ["A label", "Labels, one on each line", "yes\nno"],
  schema: ["JSON", "JSON Schema", '{"type": "object", "properties": {"total": {"type": "number"}}}'],
};

const select = (options) => h("select", options.map(([value, words]) => h("option", { value }, words)));

export function tryView(signal) {
  const preview = h("span.preview", h("strong", "Drop an image or a PDF"), h("span.muted", "or paste, or choose one"));
  const picker = h("input", { type: "file", ariaLabel: "Image", onchange: () => take(picker.files[0]) });
  const prompt = h("textarea", { rows: 3, value: "Describe this image.", required: true });
  const form = select(Object.entries(FORMS).map(([value, [words]]) => [value, words]));
  const [spec, specName] = [h("textarea.code", { rows: 4, spellcheck: false }), h("span")];
  const specField = h("label", { hidden: true }, specName, spec);
  const detail = select([["auto", "Full"], ["low", "Low, quicker"]]);
  const model = select([]);
  const ask = h("button.primary", "Ask");
  const result = h("div.panel.result", { hidden: true, ariaLive: "polite" });
  let file;

  form.onchange = () => {
    [, specName.textContent = "", spec.placeholder = ""] = FORMS[form.value];
    spec.required = !(specField.hidden = form.value === "text");
  };

  async function take(given) {
    if (!given) return;
    if (given.size > MOST_BYTES) return complain(new Error("That file is too large for this page; use lensq run."));
    complain();
    file = given;
    const name = h("span.muted", file.name);
    fill(preview, name);
    const picture = await blob("thumbnails?side=1024", { method: "POST", body: file, signal }).then(
      (jpeg) => show(h("img", { alt: "" }), jpeg),
      (error) => h("span.error", error.message));
    if (file === given) fill(preview, picture, name);
  }

  async function request() {
    if (!file) throw new Error("Choose an image first.");
    const image = { type: "image_url", image_url: { url: await dataUrl(file), detail: detail.value } };
    const messages = [{ role: "user", content: [image, { type: "text", text: prompt.value }] }];
    const body = { model: model.value || null, messages };
    if (form.value === "labels") body.labels = spec.value.split("\n").map((x) => x.trim()).filter(Boolean);
    if (form.value === "schema") body.response_format = { type: "json_schema", json_schema: { schema: parsed(spec.value) } };
    return body;
  }

  async function onsubmit(event) {
    event.preventDefault();
    [ask.disabled, result.hidden] = [true, false];
    fill(result, h("p.muted", "Sending…"));
    await request().then((body) => run(body, result, signal)).catch((error) => fill(result, h("p.error", error.message)));
    ask.disabled = false;
    result.scrollIntoView({ block: "nearest" });
  }

  const takeFrom = (source) => (event) => {
    if (!event[source].files.length) return;
    event.preventDefault();
    take(event[source].files[0]);
  };
  addEventListener("dragover", (event) => event.preventDefault(), { signal });
  addEventListener("drop", takeFrom("dataTransfer"), { signal });
  addEventListener("paste", takeFrom("clipboardData"), { signal });
  json("models", { signal }).then(({ data }) => fill(model, data.map(({ id }) => h("option", id))), complain);

  return [h("h1", "Try a prompt"), h("div.try",
    h("label.drop", picker, preview),
    h("div",
      h("form.panel", { onsubmit },
        h("label", "Prompt", prompt),
        h("div.pair", h("label", "Answer", form), h("label", "Detail", detail)),
        specField, h("label", "Model", model), ask),
      result))];
}

async function run(body, result, signal) {
  const started = performance.now();
  let job = await create("jobs", body, signal);
  const cancel = () => call(`jobs/${job.id}/cancel`, { method: "POST" });
  const abandon = () => cancel().catch(() => {}); // nobody would see the answer
  const status = h("p.muted", "Asking…");
  fill(result, h("div.heading", status, button("", "Cancel", cancel)));
  signal.addEventListener("abort", abandon);
  while (["queued", "running"].includes(job.status)) {
    job = await json(`jobs/${job.id}`, { headers: { Prefer: `wait=${WAIT_SECONDS}` }, signal });
    status.textContent = job.status === "queued" ? "Waiting for a worker…" : "The model is answering…";
  }
  signal.removeEventListener("abort", abandon);
  if (!job.result) return fill(result, job.error ? problem(job.error) : h("p.muted", "Cancelled."));
  const { prompt_tokens, completion_tokens } = job.result.usage;
  fill(result, answer(job.result, Boolean(body.response_format)), h("p.facts",
    h("span", `${((performance.now() - started) / 1000).toFixed(1)} s`),
    h("span", `${number(prompt_tokens)} tokens in, ${number(completion_tokens)} out`)));
}

function parsed(schema) {
  try {
    return JSON.parse(schema);
  } catch (error) {
    throw new Error(`The schema is not JSON: ${error.message}`);
  }
}

function dataUrl(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(reader.error);
    reader.readAsDataURL(file);
  });
}
