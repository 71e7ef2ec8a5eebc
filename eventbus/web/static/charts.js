// The three charts: rate, failures and depth. A point has its `age` in seconds, and its values.

import { duration, h, muted, number, svg } from "./dom.js";

const WIDTH = 600;
const HEIGHT = 100;
const LONGEST_GAP = 65; // Seconds. Across a longer one nothing was measured, so no line is drawn.

export function charts({ rates, depths }) {
  const oldest = Math.max(rates[0]?.age ?? 0, depths[0]?.age ?? 0);
  const span = 60 * ([1, 2, 5].find((minutes) => oldest <= 60 * minutes + 5) ?? 10);
  return [
    chart("Rate", "events a second", span, [
      { points: rates, field: "acked", label: "handled", tone: "accent" },
      { points: rates, field: "published", label: "published", tone: "second" },
    ]),
    chart("Failures", "a second", span, [
      { points: rates, field: "failed", label: "failed attempts", tone: "warn" },
      { points: rates, field: "dead", label: "given up", tone: "bad second" },
    ]),
    chart("Depth", "events in all queues", span, [
      { points: depths, field: "waiting", label: "waiting", tone: "accent" },
      { points: depths, field: "retrying", label: "retrying", tone: "warn second" },
      { points: rates, field: "in_flight", label: "in flight", tone: "second" },
    ]),
  ];
}

function chart(title, unit, span, all) {
  const series = all.filter(({ points, field }, at) => at === 0 || points.some((point) => field in point));
  const most = Math.max(0, ...series.flatMap(({ points, field }) => points.map((point) => point[field] ?? 0)));
  const top = roundUp(most);
  const window = span === 60 ? "1 min" : duration(span);
  const description = `${title} over the last ${window}: at most ${number(most)} ${unit}`;
  return h("section", { class: "chart", "aria-label": title },
    h("h2", {}, title, " ", muted(unit)),
    h("p", { class: "legend" }, series.map(({ points, field, label, tone }) =>
      h("span", { class: tone }, h("b", {}, current(points, field)), " ", label))),
    h("div", { class: "plot" },
      h("div", { class: "scale", "aria-hidden": "true" }, muted(number(top)), muted("0")),
      svg("svg", {
        viewBox: `0 0 ${WIDTH} ${HEIGHT}`, preserveAspectRatio: "none",
        role: "img", "aria-label": description,
      },
        svg("path", { class: "grid", d: [0, HEIGHT / 2, HEIGHT].map((y) => `M0 ${y}H${WIDTH}`).join("") }),
        series.map(({ points, field, tone }, at) => {
          const lines = stretches(points.filter((point) => field in point)).map((stretch) =>
            stretch.map((point) => [
              (WIDTH * Math.max(1 - point.age / span, 0)).toFixed(1),
              (HEIGHT * (1 - point[field] / top)).toFixed(1),
            ]));
          const area = (line) => `M${line[0][0]} ${HEIGHT}L${line.join("L")}V${HEIGHT}Z`;
          return svg("g", { class: tone },
            at === 0 && svg("path", { class: "area", d: lines.map(area).join("") }),
            svg("path", { class: "line", d: lines.map((line) => `M${line.join("L")}h0`).join("") }));
        })),
      h("div", { class: "times", "aria-hidden": "true" }, muted(`${window} ago`), muted("now"))));
}

function current(points, field) {
  const last = points.at(-1);
  return last?.age <= LONGEST_GAP && field in last ? number(last[field]) : "?";
}

/** The least of 1, 2, 5, 10, 20 and so on that is not below the value. */
function roundUp(value) {
  const power = 10 ** Math.floor(Math.log10(Math.max(value, 1)));
  return [1, 2, 5, 10].map((step) => step * power).find((bound) => bound >= value);
}

function stretches(points) {
  const found = [];
  points.forEach((point, at) => {
    if (at === 0 || points[at - 1].age - point.age > LONGEST_GAP) found.push([]);
    found.at(-1).push(point);
  });
  return found;
}
