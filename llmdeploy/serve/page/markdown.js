// Markdown to DOM nodes. Text only ever becomes text nodes, so a model cannot write HTML.

export function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

const SPAN = new RegExp([
  /\\(?<escaped>[\\`*_[\]|#~])/,
  /(?<ticks>`+)(?<code>.+?)\k<ticks>/,
  /\*\*(?<strong>\S.*?)\*\*(?!\*)/,
  /~~(?<del>\S.*?)~~/,
  /(?<![\w*])(?<star>[*_])(?<em>[^\s*_].*?)(?<!\s)\k<star>(?![\w*])/,
  /!?\[(?<label>[^\]\n]*)\]\((?<url>[^\s)]+)\)/,
].map((part) => part.source).join("|"), "g");

function inline(text) {
  const nodes = [];
  let at = 0;
  for (const { 0: whole, index, groups } of text.matchAll(SPAN)) {
    nodes.push(text.slice(at, index));
    at = index + whole.length;
    const tag = ["strong", "del", "em"].find((name) => groups[name]);
    if (tag) nodes.push(element(tag, {}, ...inline(groups[tag])));
    else if (groups.code) nodes.push(element("code", {}, groups.code));
    // An image is a link too: loading it would tell its host what the model put in the address.
    else if (/^https?:\/\//i.test(groups.url ?? "")) {
      nodes.push(element("a", { href: groups.url, target: "_blank", rel: "noreferrer" }, groups.label || groups.url));
    } else nodes.push(groups.escaped ?? whole);
  }
  return [...nodes, text.slice(at)];
}

const FENCE = /^\s*(`{3,}|~{3,})/, HEADING = /^(#{1,6}) +(.*)/, QUOTE = /^> ?/;
const ITEM = /^ {0,3}(?:[-*+]|(\d{1,9})[.)]) +/, RULE = /^ {0,3}([-*_])(?: *\1){2,} *$/;
const TABLE_RULE = /^(?=.*\|)(?=.*-)[ |:-]+$/;

function takeWhile(lines, wanted) {
  const end = lines.findIndex((line) => !wanted(line));
  return lines.splice(0, end < 0 ? lines.length : end);
}

function list(lines, depth) {
  const number = lines[0].match(ITEM)[1];
  const node = number ? element("ol", { start: +number }) : element("ul");
  for (let item; (item = lines[0]?.match(ITEM)) && !item[1] === !number;) {
    const own = [lines.shift().slice(item[0].length), ...takeWhile(lines, (line) => /^(\s*$|  )/.test(line))];
    const indent = new RegExp(`^ {0,${item[0].length}}`);
    node.append(element("li", {}, ...blocks(own.map((line) => line.replace(indent, "")), depth + 1)));
  }
  return node;
}

function row(tag, line) {
  const cells = line.trim().replace(/^\||\|$/g, "").split(/(?<!\\)\|/);
  return element("tr", {}, ...cells.map((cell) => element(tag, {}, ...inline(cell.trim()))));
}

function blocks(lines, depth) {
  const nodes = [];
  while (lines.length) {
    const line = lines[0], fence = line.match(FENCE), heading = line.match(HEADING);
    if (!line.trim()) lines.shift();
    else if (fence) {
      lines.shift();
      const code = takeWhile(lines, (each) => !each.trim().startsWith(fence[1]));
      lines.shift();
      nodes.push(element("pre", {}, element("code", {}, code.join("\n"))));
    } else if (heading || RULE.test(line)) {
      lines.shift();
      nodes.push(heading ? element(`h${Math.min(6, heading[1].length + 1)}`, {}, ...inline(heading[2])) : element("hr"));
    } else if (QUOTE.test(line) && depth < 16) {
      const quoted = takeWhile(lines, (each) => QUOTE.test(each)).map((each) => each.replace(QUOTE, ""));
      nodes.push(element("blockquote", {}, ...blocks(quoted, depth + 1)));
    } else if (ITEM.test(line) && depth < 16) nodes.push(list(lines, depth));
    else if (line.includes("|") && TABLE_RULE.test(lines[1] ?? "")) {
      const [head, , ...body] = takeWhile(lines, (each) => each.includes("|"));
      nodes.push(element("table", {}, row("th", head), ...body.map((each) => row("td", each))));
    } else {
      const goesOn = (each) => each.trim() && ![FENCE, HEADING, QUOTE, ITEM].some((start) => start.test(each));
      nodes.push(element("p", {}, ...inline([lines.shift(), ...takeWhile(lines, goesOn)].join("\n"))));
    }
  }
  return nodes;
}

export const markdown = (text) => blocks(text.split(/\r?\n/), 0);
