// The panel beside the chat. It shows the backend, the memory, and measured and predicted speeds.
import { byId, element } from "./dom.js";

// Each is a field of a memory pool in /plan, and also the CSS class that gives its colour.
const MEMORY_PARTS = ["weights", "cache", "scratch", "reserve"];
const MIB = 2 ** 20;
const GIB = 2 ** 30;

function formatBytes(bytes) {
  return bytes >= GIB ? `${(bytes / GIB).toFixed(1)} GiB` : `${Math.round(bytes / MIB)} MiB`;
}

function formatSpeed(tokensPerSecond) {
  if (!tokensPerSecond) return "–";
  const maximumFractionDigits = tokensPerSecond < 100 ? 1 : 0;
  return tokensPerSecond.toLocaleString("en", { maximumFractionDigits });
}

function renderMemoryPool(name, pool) {
  const parts = MEMORY_PARTS.filter((part) => pool[part]);
  const total = parts.reduce((sum, part) => sum + pool[part], 0);
  const segments = parts.map((part) => {
    const segment = element("span", { className: part });
    segment.style.width = `${(100 * pool[part]) / pool.capacity}%`;
    return segment;
  });
  const legend = parts.map((part) => {
    const swatch = element("i", { className: part });
    return element("span", {}, swatch, `${part} ${formatBytes(pool[part])}`);
  });
  const usage = ` ${formatBytes(total)} of ${formatBytes(pool.capacity)}`;
  return element(
    "section",
    {},
    element("p", {}, element("strong", {}, name), usage),
    element("div", { className: "bar" }, ...segments),
    element("div", { className: "legend" }, ...legend),
  );
}

// The argument is the response of /plan.
export function showPlan({ name, backend, notices, memory, predicted, images }) {
  document.title = name;
  byId("name").textContent = name;
  byId("attach").hidden = !images;
  byId("backend").textContent = backend;
  byId("notices").textContent = notices.join(" ");
  byId("predicted-prefill").textContent = formatSpeed(predicted.prefill_tps);
  byId("predicted-decode").textContent = formatSpeed(predicted.decode_tps);
  byId("bottleneck").textContent =
    `Predicted for one stream and a prompt of ${predicted.prompt} tokens. ` +
    `Decoding is bound by ${predicted.bottleneck}.`;
  const pools = Object.entries(memory).map(([poolName, pool]) => renderMemoryPool(poolName, pool));
  byId("memory").replaceChildren(...pools);
}

export function showMeasuredSpeed(timings) {
  byId("prefill").textContent = formatSpeed(timings.prompt_per_second);
  byId("decode").textContent = formatSpeed(timings.predicted_per_second);
}
