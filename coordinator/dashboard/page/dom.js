// DOM helpers. Strings always become text nodes and never markup, because devices supply some of them.
// html_page.py concatenates the scripts with this one first, so they share one scope and this directive.
"use strict";

function createElement(tag, className, ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  node.append(...children);
  return node;
}

function createSvgElement(tag, attributes, ...children) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

function query(selector) {
  return document.querySelector(selector);
}

/** Replaces the children only if they differ, which preserves text selection and avoids screen reader updates. */
function updateChildren(parent, ...children) {
  const next = parent.cloneNode(false);
  next.append(...children);
  if (!next.isEqualNode(parent)) parent.replaceChildren(...next.childNodes);
}

/** Sets the note under the heading of the card `id`, and returns the card's body. */
function updateCard(id, note) {
  updateChildren(query(`#${id} .note`), note);
  return query(`#${id} .body`);
}

function createEmptyMessage(text) {
  return createElement("p", "empty", text);
}

/** Returns a legend for `entries`, each of which has a `color` and a `name`. */
function createLegend(entries) {
  return createElement("ul", "legend", ...entries.map(({ color, name }) => createElement("li", `key ${color}`, name)));
}
