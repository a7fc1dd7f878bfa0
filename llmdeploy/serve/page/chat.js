// The chat page: it sends the conversation to /v1/chat/completions and shows the streamed answer.
import { byId, element } from "./dom.js";
import { renderMarkdown } from "./markdown.js";
import { showMeasuredSpeed, showPlan } from "./plan_panel.js";

const EVENT_PREFIX = "data: ";
const NEAR_BOTTOM_PIXELS = 40;

let chatHistory = []; // the conversation's messages, in OpenAI's form
let activeRequest = null; // the AbortController of the answer that is streaming

// Works like `fetch`, but sends the API key, and shows the form for the key if that is refused.
async function fetchApi(path, options = {}) {
  const headers = {
    "Content-Type": "application/json",
    Authorization: `Bearer ${byId("key").value}`,
  };
  const response = await fetch(path, { headers, ...options });
  byId("unlock").hidden = response.status !== 401;
  if (!response.ok) throw new Error((await response.json()).error.message);
  return response;
}

// Yields the JSON of each server-sent event.
async function* readEvents(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let partialLine = "";
  while (true) {
    const { done, value } = await reader.read();
    if (done) return;
    const lines = (partialLine + value).split("\n");
    partialLine = lines.pop();
    for (const line of lines) {
      if (line.startsWith(`${EVENT_PREFIX}{`)) yield JSON.parse(line.slice(EVENT_PREFIX.length));
    }
  }
}

// Runs `update`, and keeps the end of the conversation in view unless the user has scrolled up.
function withAutoScroll(update) {
  const conversation = byId("conversation");
  const hiddenBelow = conversation.scrollHeight - conversation.scrollTop - conversation.clientHeight;
  update();
  if (hiddenBelow < NEAR_BOTTOM_PIXELS) conversation.scrollTop = conversation.scrollHeight;
}

// Adds the elements of an answer to the conversation, and returns them.
function appendAnswerView() {
  const reasoning = element("div");
  const details = element("details", { hidden: true }, element("summary", {}, "Reasoning"), reasoning);
  const content = element("div");
  const status = element("p", { className: "quiet" }, "…");
  const article = element("article", { className: "assistant" }, details, content, status);
  withAutoScroll(() => byId("conversation").append(article));
  return { details, reasoning, content, status };
}

// Shows the answer to `messages` as it arrives. Returns it, or null if the request failed.
async function streamAnswer(messages, signal) {
  const answer = { role: "assistant", content: "", reasoning_content: "" };
  const view = appendAnswerView();
  let statusText = "";
  let failed = false;
  let isDrawScheduled = false;

  function draw() {
    isDrawScheduled = false;
    withAutoScroll(() => {
      view.details.hidden = !answer.reasoning_content;
      view.reasoning.textContent = answer.reasoning_content;
      view.content.replaceChildren(...renderMarkdown(answer.content));
      view.status.textContent = statusText;
    });
  }

  try {
    const body = JSON.stringify({ messages, stream: true, timings_per_token: true });
    const response = await fetchApi("v1/chat/completions", { method: "POST", body, signal });
    for await (const event of readEvents(response)) {
      if (event.error) throw new Error(event.error.message);
      const [{ delta, finish_reason }] = event.choices;
      answer.content += delta.content ?? "";
      answer.reasoning_content += delta.reasoning_content ?? "";
      if (finish_reason === "length") statusText = "Cut off: the context is full.";
      showMeasuredSpeed(event.timings);
      if (!isDrawScheduled) {
        isDrawScheduled = true;
        requestAnimationFrame(draw);
      }
    }
  } catch (error) {
    failed = !signal.aborted;
    statusText = failed ? error.message : "Stopped.";
  }
  if (failed) view.status.className = "error";
  draw();
  return failed ? null : answer;
}

function setActiveRequest(controller) {
  activeRequest = controller;
  byId("send").hidden = Boolean(controller);
  byId("stop").hidden = !controller;
}

function showUserMessage(text, images) {
  const copies = images.map(({ src, alt }) => element("img", { src, alt }));
  const article = element("article", { className: "user" }, ...copies, text);
  byId("conversation").append(article);
  article.scrollIntoView();
}

async function sendMessage() {
  const input = byId("message");
  const text = input.value.trim();
  const images = [...byId("attached").children];
  if (activeRequest || !(text || images.length)) return;
  input.value = "";
  byId("attached").replaceChildren();
  showUserMessage(text, images);

  const imageParts = images.map(({ src }) => ({ type: "image_url", image_url: { url: src } }));
  const content = [...imageParts, { type: "text", text }];
  const chatHistoryBefore = chatHistory;
  const messages = [...chatHistory, { role: "user", content }];
  setActiveRequest(new AbortController());
  const answer = await streamAnswer(messages, activeRequest.signal);
  setActiveRequest(null);

  const wasCleared = chatHistory !== chatHistoryBefore;
  if (!answer) input.value ||= text; // The user can then send the message again.
  else if (!wasCleared) chatHistory = [...messages, answer];
}

function attachImages(files) {
  const takesImages = !byId("attach").hidden;
  if (!takesImages) return;
  for (const file of files) {
    const image = element("img", { alt: file.name, title: "Click to remove" });
    image.onclick = () => image.remove();
    const reader = new FileReader();
    reader.onload = () => {
      image.src = reader.result;
    };
    reader.readAsDataURL(file);
    byId("attached").append(image);
  }
}

async function loadPlan() {
  try {
    const response = await fetchApi("plan");
    showPlan(await response.json());
  } catch (error) {
    byId("notices").textContent = error.message;
  }
}

byId("composer").onsubmit = (event) => {
  event.preventDefault();
  sendMessage();
};
byId("message").onkeydown = (event) => {
  if (event.key === "Enter" && !event.shiftKey && !event.isComposing) {
    event.preventDefault();
    byId("composer").requestSubmit();
  }
};
byId("message").onpaste = (event) => attachImages(event.clipboardData.files);
byId("attach").onclick = () => byId("files").click();
byId("files").onchange = () => {
  attachImages(byId("files").files);
  byId("files").value = "";
};
byId("stop").onclick = () => activeRequest?.abort();
byId("clear").onclick = () => {
  activeRequest?.abort();
  chatHistory = [];
  byId("conversation").replaceChildren();
};
byId("unlock").onsubmit = (event) => {
  event.preventDefault();
  loadPlan();
};
loadPlan();
