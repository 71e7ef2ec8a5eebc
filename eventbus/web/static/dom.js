// Making and updating elements, and wording numbers. All text goes into text nodes, never into HTML.

export const byId = (id) => document.getElementById(id);

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element[name] = value;
    else if (value != null && value !== false) element.setAttribute(name, value);
  }
  element.append(...children.flat(Infinity).filter(Boolean));
  return element;
}

/** An HTML element. A child is an element, a string, a list of those, or falsy for none. */
export const h = (tag, attributes, ...children) =>
  fill(document.createElement(tag), attributes, children);

/** An SVG element, as for `h`. */
export const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

/** Give an element these children by changing what differs, so focus and selections survive. */
export function update(element, ...children) {
  const focused = document.activeElement;
  patch(element, h("div", {}, children));
  if (document.activeElement !== focused) focused.focus({ preventScroll: true }); // Its row has moved.
}

/** A child with a `data-key` is matched by that, and any other by its place. */
function patch(element, wanted) {
  const children = [...wanted.childNodes];
  const keyed = new Map([...element.children].map((old) => [old.dataset.key, old]));
  children.forEach((child, at) => {
    const key = child.dataset?.key;
    const same = key && keyed.get(key);
    keyed.delete(key);
    if (same && same !== element.childNodes[at]) element.insertBefore(same, element.childNodes[at]);
    const old = element.childNodes[at];
    if (old?.nodeName !== child.nodeName || old.dataset?.key !== key) {
      element.insertBefore(child, old ?? null);
    } else if (old.nodeType === Node.TEXT_NODE) {
      if (old.data !== child.data) old.data = child.data;
    } else {
      for (const name of old.getAttributeNames()) {
        if (!child.hasAttribute(name)) old.removeAttribute(name);
      }
      for (const { name, value } of child.attributes) {
        if (old.getAttribute(name) !== value) old.setAttribute(name, value);
      }
      old.onclick = child.onclick;
      patch(old, child);
    }
  });
  while (element.childNodes.length > children.length) element.lastChild.remove();
}

export const button = (text, onclick, attributes = {}) =>
  h("button", { type: "button", onclick, ...attributes }, text);

export const muted = (...children) => h("span", { class: "muted" }, children);

/** A word on a coloured ground. `tone` is "good", "warn" or "bad". */
export const badge = (text, tone) => h("span", { class: `badge ${tone}` }, text);

const WHOLE = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });
const FINE = new Intl.NumberFormat("en", { maximumFractionDigits: 1 });

export const number = (value) => (value == null ? "–" : (value < 10 ? FINE : WHOLE).format(value));

export const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;

export const moreText = (rest, step) => (rest > step ? `Show ${step} more of ${number(rest)}` : `Show ${rest} more`);

export function duration(seconds) {
  if (seconds == null) return "–";
  const units = [[86400, "d"], [3600, "h"], [60, "min"]];
  const [size, unit] = units.find(([size]) => seconds >= 2 * size) ?? [1, "s"];
  return `${WHOLE.format(seconds / size)} ${unit}`;
}

/** A moment in the browser's zone, with its date unless that is today. */
export function moment(value) {
  if (value == null) return "–";
  const date = new Date(typeof value === "number" ? value * 1000 : value);
  const today = date.toDateString() === new Date().toDateString();
  return date.toLocaleString([], { timeStyle: "medium", dateStyle: today ? undefined : "medium" });
}
