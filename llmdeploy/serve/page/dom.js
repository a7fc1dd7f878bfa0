// Helpers for finding and creating DOM elements.

export function byId(id) {
  return document.getElementById(id);
}

// A child that is a string becomes a text node, so it is never parsed as HTML.
export function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}
