import { element, markdown } from "./markdown.js";
import { $, showPlan, showSpeed } from "./panel.js";

let messages = [], running = null;

async function call(path, options = {}) {
  const headers = { "Content-Type": "application/json", Authorization: `Bearer ${$("key").value}` };
  const response = await fetch(path, { headers, ...options });
  $("unlock").hidden = response.status !== 401;
  if (!response.ok) throw new Error((await response.json()).error.message);
  return response;
}

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "", chunk; !(chunk = await reader.read()).done;) {
    const lines = (rest + chunk.value).split("\n");
    rest = lines.pop();
    for (const line of lines) if (line.startsWith("data: {")) yield JSON.parse(line.slice(6));
  }
}

function following(change) {
  const log = $("conversation"), atEnd = log.scrollHeight - log.scrollTop - log.clientHeight < 40;
  change();
  if (atEnd) log.scrollTop = log.scrollHeight;
}

async function answer(asked, signal) {
  const reply = { role: "assistant", content: "", reasoning_content: "" };
  const thought = element("div"), text = element("div"), note = element("p", { className: "quiet" }, "…");
  const folded = element("details", { hidden: true }, element("summary", {}, "Reasoning"), thought);
  following(() => $("conversation").append(element("article", { className: "assistant" }, folded, text, note)));
  let frame = 0, ending = "";
  const draw = () => following(() => {
    frame = 0;
    folded.hidden = !reply.reasoning_content;
    thought.textContent = reply.reasoning_content;
    text.replaceChildren(...markdown(reply.content));
    note.textContent = ending;
  });
  try {
    const body = JSON.stringify({ messages: asked, stream: true, timings_per_token: true });
    for await (const event of events(await call("v1/chat/completions", { method: "POST", body, signal }))) {
      if (event.error) throw new Error(event.error.message);
      const [{ delta, finish_reason }] = event.choices;
      reply.content += delta.content ?? "";
      reply.reasoning_content += delta.reasoning_content ?? "";
      if (finish_reason === "length") ending = "Cut off: the context is full.";
      showSpeed(event.timings);
      frame ||= requestAnimationFrame(draw);
    }
  } catch (error) {
    ending = signal.aborted ? "Stopped." : error.message;
    if (!signal.aborted) note.className = "error";
  }
  draw();
  return note.className === "error" ? null : reply;
}

function setRunning(controller) {
  running = controller;
  $("send").hidden = Boolean(running);
  $("stop").hidden = !running;
}

$("composer").onsubmit = async (event) => {
  event.preventDefault();
  const text = $("message").value.trim(), images = [...$("attached").children], before = messages;
  if (running || !(text || images.length)) return;
  const parts = images.map(({ src }) => ({ type: "image_url", image_url: { url: src } }));
  const content = [...parts, { type: "text", text }];
  $("message").value = "";
  $("attached").replaceChildren();
  const shown = images.map(({ src, alt }) => element("img", { src, alt }));
  const question = element("article", { className: "user" }, ...shown, text);
  $("conversation").append(question);
  question.scrollIntoView();
  setRunning(new AbortController());
  const asked = [...before, { role: "user", content }];
  const reply = await answer(asked, running.signal);
  setRunning(null);
  if (!reply) $("message").value ||= text;
  else if (messages === before) messages = [...asked, reply];
};
$("message").onkeydown = (event) => {
  if (event.key === "Enter" && !event.shiftKey && !event.isComposing) {
    event.preventDefault();
    $("composer").requestSubmit();
  }
};
function attach(files) {
  if ($("attach").hidden) return;
  for (const file of files) {
    const image = element("img", { alt: file.name, title: "Click to remove", onclick: () => image.remove() });
    const reader = Object.assign(new FileReader(), { onload: () => (image.src = reader.result) });
    reader.readAsDataURL(file);
    $("attached").append(image);
  }
}
$("attach").onclick = () => $("files").click();
$("files").onchange = () => {
  attach($("files").files);
  $("files").value = "";
};
$("message").onpaste = (event) => attach(event.clipboardData.files);
$("stop").onclick = () => running?.abort();
$("clear").onclick = () => {
  running?.abort();
  messages = [];
  $("conversation").replaceChildren();
};

async function loadPlan() {
  try {
    showPlan(await (await call("plan")).json());
  } catch (error) {
    $("notices").textContent = error.message;
  }
}
$("unlock").onsubmit = (event) => {
  event.preventDefault();
  loadPlan();
};
loadPlan();
