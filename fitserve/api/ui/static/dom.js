// Builds and updates elements. Strings only ever become text nodes and attribute values.

const LONG_PART = 16; // characters; a shorter part, such as Q4_K_M, stays whole

/** `el("p.quiet", {title: "x"}, "text", child, [more])`. Children that are false, null or "" are left out. */
export function el(selector, ...contents) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  if (classes.length) element.className = classes.join(" ");
  if (contents[0]?.constructor === Object) {
    for (const [name, value] of Object.entries(contents.shift())) setAttribute(element, name, value);
  }
  element.append(...present(contents));
  return element;
}

/** Makes `parent` hold `children` by changing only what differs, so focus and selected text outlast a poll. */
export function show(parent, ...children) {
  const wanted = present(children).map((child) => (child instanceof Node ? child : new Text(child)));
  wanted.forEach((child, index) => {
    const current = parent.childNodes[index];
    if (!current) parent.append(child);
    else if (current.nodeName !== child.nodeName) current.replaceWith(child);
    else if (!current.isEqualNode(child)) update(current, child);
  });
  while (parent.childNodes.length > wanted.length) parent.lastChild.remove();
}

/** The server's messages put names and commands between backticks. */
export function withCode(text) {
  return text.split(/`([^`]+)`/).map((part, index) => (index % 2 ? el("code", part) : part));
}

/** The first click of a double click has already acted. Returns whether this is the second. */
export function dropSecondClick(event) {
  if (event.detail > 1) event.preventDefault();
  return event.defaultPrevented;
}

export function button(selector, label, act) {
  const element = el(selector, { type: "button" }, label);
  element.addEventListener("click", (event) => dropSecondClick(event) || act());
  return element;
}

/** A name with places to wrap after its parts. Browsers know only the hyphen, and then cut anywhere. */
export function wrappable(name) {
  const parts = name.split(/(?<=[/:-])/).flatMap((part) => (part.length > LONG_PART ? part.split(/(?<=[_.])/) : part));
  return parts.map((part, index) => [index > 0 && el("wbr"), part]);
}

export function table(headings, rows) {
  const heading = el("tr", headings.map((text) => el("th", { scope: "col" }, text)));
  return el("table", el("thead", heading), el("tbody", rows));
}

function update(current, wanted) {
  if (current instanceof Text) {
    current.data = wanted.data;
    return;
  }
  for (const name of current.getAttributeNames()) {
    const setByReader = name === "open";
    if (!setByReader && !wanted.hasAttribute(name)) current.removeAttribute(name);
  }
  for (const { name, value } of wanted.attributes) {
    if (current.getAttribute(name) !== value) setAttribute(current, name, value);
  }
  show(current, [...wanted.childNodes]);
}

function setAttribute(element, name, value) {
  // The security policy forbids the style attribute, but not the style object.
  if (name === "style") element.style.cssText = value;
  else element.setAttribute(name, value);
}

function present(children) {
  return children.flat(Infinity).filter((child) => child !== false && child != null && child !== "");
}
