// Renders Markdown as DOM nodes. Text only ever becomes text nodes, so a model cannot write HTML.
import { element } from "./dom.js";

const INLINE_SYNTAX = new RegExp(
  [
    /\\(?<escaped>[\\`*_[\]|#~])/,
    /(?<ticks>`+)(?<code>.+?)\k<ticks>/,
    /\*\*(?<strong>\S.*?)\*\*(?!\*)/,
    /~~(?<del>\S.*?)~~/,
    /(?<![\w*])(?<star>[*_])(?<em>[^\s*_].*?)(?<!\s)\k<star>(?![\w*])/,
    /!?\[(?<label>[^\]\n]*)\]\((?<url>[^\s)]+)\)/,
  ]
    .map((pattern) => pattern.source)
    .join("|"),
  "g",
);
const WEB_URL = /^https?:\/\//i;

const FENCE = /^\s*(`{3,}|~{3,})/;
const HEADING = /^(#{1,6}) +(.*)/;
const QUOTE = /^> ?/;
const LIST_ITEM = /^ {0,3}(?:[-*+]|(\d{1,9})[.)]) +/; // It captures an ordered item's number.
const LIST_ITEM_CONTINUATION = /^(\s*$|  )/;
const HORIZONTAL_RULE = /^ {0,3}([-*_])(?: *\1){2,} *$/;
const TABLE_DIVIDER = /^(?=.*\|)(?=.*-)[ |:-]+$/;
const MAX_NESTING = 16; // Quotes and lists that are nested deeper stay text.

export function renderMarkdown(text) {
  return renderBlocks(text.split(/\r?\n/), 0);
}

function renderInline(text) {
  const nodes = [];
  let position = 0;
  for (const match of text.matchAll(INLINE_SYNTAX)) {
    nodes.push(text.slice(position, match.index), renderSpan(match));
    position = match.index + match[0].length;
  }
  return [...nodes, text.slice(position)];
}

function renderSpan(match) {
  const { groups } = match;
  const tag = ["strong", "del", "em"].find((name) => groups[name]);
  if (tag) return element(tag, {}, ...renderInline(groups[tag]));
  if (groups.code) return element("code", {}, groups.code);
  // An image becomes a link too. Loading it would tell its host what the model put in the URL.
  if (WEB_URL.test(groups.url ?? "")) {
    const properties = { href: groups.url, target: "_blank", rel: "noreferrer" };
    return element("a", properties, groups.label || groups.url);
  }
  return groups.escaped ?? match[0];
}

function renderBlocks(lines, depth) {
  const nodes = [];
  while (lines.length) {
    if (lines[0].trim()) nodes.push(takeBlock(lines, depth));
    else lines.shift();
  }
  return nodes;
}

// Each function named take... removes the lines that it uses from the start of `lines`.

function takeWhile(lines, predicate) {
  const end = lines.findIndex((line) => !predicate(line));
  return lines.splice(0, end < 0 ? lines.length : end);
}

function takeBlock(lines, depth) {
  const line = lines[0];
  const canNest = depth < MAX_NESTING;
  if (FENCE.test(line)) return takeCodeBlock(lines);
  if (HEADING.test(line)) return takeHeading(lines);
  if (HORIZONTAL_RULE.test(line)) {
    lines.shift();
    return element("hr");
  }
  if (canNest && QUOTE.test(line)) return takeQuote(lines, depth);
  if (canNest && LIST_ITEM.test(line)) return takeList(lines, depth);
  if (line.includes("|") && TABLE_DIVIDER.test(lines[1] ?? "")) return takeTable(lines);
  return takeParagraph(lines);
}

function takeCodeBlock(lines) {
  const [, fence] = lines.shift().match(FENCE);
  const code = takeWhile(lines, (line) => !line.trim().startsWith(fence));
  lines.shift();
  return element("pre", {}, element("code", {}, code.join("\n")));
}

function takeHeading(lines) {
  const [, hashes, title] = lines.shift().match(HEADING);
  const level = Math.min(6, hashes.length + 1); // The page's own title is the only h1.
  return element(`h${level}`, {}, ...renderInline(title));
}

function takeQuote(lines, depth) {
  const quoted = takeWhile(lines, (line) => QUOTE.test(line));
  const content = quoted.map((line) => line.replace(QUOTE, ""));
  return element("blockquote", {}, ...renderBlocks(content, depth + 1));
}

function takeList(lines, depth) {
  const [, firstNumber] = lines[0].match(LIST_ITEM);
  const isOrdered = Boolean(firstNumber);
  const list = isOrdered ? element("ol", { start: Number(firstNumber) }) : element("ul");
  while (lines.length && LIST_ITEM.test(lines[0])) {
    const [bullet, number] = lines[0].match(LIST_ITEM);
    if (Boolean(number) !== isOrdered) break;
    const firstLine = lines.shift().slice(bullet.length);
    const furtherLines = takeWhile(lines, (line) => LIST_ITEM_CONTINUATION.test(line));
    const indent = new RegExp(`^ {0,${bullet.length}}`);
    const content = [firstLine, ...furtherLines].map((line) => line.replace(indent, ""));
    list.append(element("li", {}, ...renderBlocks(content, depth + 1)));
  }
  return list;
}

function takeTable(lines) {
  const [header, , ...rows] = takeWhile(lines, (line) => line.includes("|"));
  return element("table", {}, renderRow("th", header), ...rows.map((row) => renderRow("td", row)));
}

function renderRow(cellTag, line) {
  const withoutOuterBars = line.trim().replace(/^\||\|$/g, "");
  const texts = withoutOuterBars.split(/(?<!\\)\|/);
  const cells = texts.map((text) => element(cellTag, {}, ...renderInline(text.trim())));
  return element("tr", {}, ...cells);
}

function takeParagraph(lines) {
  const startsBlock = (line) => [FENCE, HEADING, QUOTE, LIST_ITEM].some((start) => start.test(line));
  const firstLine = lines.shift();
  const furtherLines = takeWhile(lines, (line) => line.trim() && !startsBlock(line));
  return element("p", {}, ...renderInline([firstLine, ...furtherLines].join("\n")));
}
