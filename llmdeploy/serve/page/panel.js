// The plan beside the chat: backend, memory, and measured speed against the prediction.
import { element } from "./markdown.js";

export const $ = (id) => document.getElementById(id);
const PARTS = ["weights", "cache", "scratch", "reserve"];
const size = (n) => (n >= 2 ** 30 ? `${(n / 2 ** 30).toFixed(1)} GiB` : `${Math.round(n / 2 ** 20)} MiB`);
const speed = (n) => (n ? n.toLocaleString("en", { maximumFractionDigits: n < 100 ? 1 : 0 }) : "–");

function pool(name, memory) {
  const used = PARTS.filter((part) => memory[part]);
  const total = used.reduce((sum, part) => sum + memory[part], 0);
  const shares = used.map((part) => {
    const share = element("span", { className: part });
    share.style.width = `${(100 * memory[part]) / memory.capacity}%`;
    return share;
  });
  const legend = used.map((part) => element("span", {}, element("i", { className: part }), `${part} ${size(memory[part])}`));
  return element("section", {},
    element("p", {}, element("strong", {}, name), ` ${size(total)} of ${size(memory.capacity)}`),
    element("div", { className: "bar" }, ...shares),
    element("div", { className: "legend" }, ...legend));
}

export function showPlan({ name, backend, notices, memory, predicted, images }) {
  $("attach").hidden = !images;
  document.title = $("name").textContent = name;
  $("backend").textContent = backend;
  $("notices").textContent = notices.join(" ");
  $("predicted-prefill").textContent = speed(predicted.prefill_tps);
  $("predicted-decode").textContent = speed(predicted.decode_tps);
  $("bottleneck").textContent =
    `Predicted for one stream and a prompt of ${predicted.prompt} tokens. Decoding is bound by ${predicted.bottleneck}.`;
  $("memory").replaceChildren(...Object.entries(memory).map((entry) => pool(...entry)));
}

export function showSpeed(timings) {
  $("prefill").textContent = speed(timings.prompt_per_second);
  $("decode").textContent = speed(timings.predicted_per_second);
}
