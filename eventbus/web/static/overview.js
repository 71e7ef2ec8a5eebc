// What the page shows without the token: the summary, the actors, queues, schedules and partitions.

import { charts } from "./charts.js";
import { deadCounts, showDeadLetters } from "./dead.js";
import { badge, button, byId, counted, duration, h, moment, moreText, muted, number, update } from "./dom.js";

// Each state's words, tone and rank. Rows of a higher rank come first.
const STATES = {
  stalled: ["stalled", "bad", 3],
  refused: ["refused", "bad", 3],
  down: ["not ready", "bad", 3],
  restarting: ["restarting", "warn", 2],
  starting: ["starting", "warn", 2],
  breaker: ["breaker open", "warn", 1],
  paused: ["paused", "warn", 1],
};
// These counters come first, in this order. Those of `TROUBLES` are coloured.
const COUNTERS = ["published", "pending", "received", "forwarded", "acked", "in_flight"];
const TROUBLES = /^(failed|dead|stuck|restarts|overflowed|store_full|dropped_.*)$/;
const MORE_ROWS = 200;

const shown = new Map(); // How many rows each list shows, once the operator has asked for more.
let latest;

byId("find").oninput = () => latest && showOverview(latest);

export function showOverview(overview) {
  latest = overview;
  const wanted = byId("find").value.trim().toLowerCase();
  const matches = (name) => name.toLowerCase().includes(wanted);
  update(byId("name"), overview.name);
  update(byId("summary"), summary(overview));
  update(byId("cause"), overview.message);
  byId("cause").hidden = overview.ready && overview.live;
  update(byId("charts"), charts(overview));
  update(byId("tree"), tree(overview.tree, "", matches) ?? h("p", { class: "muted" }, "No actors to show."));
  update(byId("queues"), queues(overview.queues, matches));
  for (const [name, draw] of Object.entries({ schedules, partitions })) {
    const entries = Object.entries(overview[name]);
    byId(name).parentElement.hidden = !entries.length;
    update(byId(name), draw(entries.filter(([key]) => matches(key))));
  }
}

export const verdict = ({ live, ready }) => (!live ? "Needs a restart" : ready ? "Ready" : "Not ready");

function summary(overview) {
  const dead = [...deadCounts(overview).values()].reduce((sum, count) => sum + (count ?? 0), 0);
  return [
    badge(verdict(overview), overview.ready && overview.live ? "good" : "bad"),
    ["stalled", "refused", "breaker", "paused"].map((state) => {
      const count = overview.tree.filter((actor) => actor.state === state).length;
      return count > 0 && badge(`${number(count)} ${STATES[state][0]}`, STATES[state][1]);
    }),
    // This changes too often for a screen reader to announce.
    dead > 0 && h("a", { href: "#dead-title", class: "badge bad", "aria-live": "off" }, counted(dead, "dead letter")),
  ];
}

/** The first rows of a list, and a button for more if there are more. */
function firstOf(rows, list, usual) {
  const count = shown.get(list) ?? usual;
  const rest = rows.length - count;
  const more = () => {
    shown.set(list, count + MORE_ROWS);
    showOverview(latest);
  };
  const text = moreText(rest, MORE_ROWS);
  return [rows.slice(0, count), rest > 0 && button(text, more, { class: "link more", "data-key": "more" })];
}

const rank = (actor) => actor.children.reduce((most, child) => Math.max(most, rank(child)), STATES[actor.state]?.[2] ?? 0);

const hasTroubles = (actor) => Object.keys(actor.counters).some((counter) => TROUBLES.test(counter));

// A leaf with no state, such as a subscription's workers, is shown among its parent's counters.
const isNote = (actor) => !actor.state && !actor.children.length;

function tree(actors, parent, matches) {
  const holds = (actor) => matches(actor.label) || actor.children.some(holds);
  const chosen = actors.filter(holds).sort((a, b) => rank(b) - rank(a) || hasTroubles(b) - hasTroubles(a));
  if (!chosen.length) return null;
  const [rows, more] = firstOf(chosen, `actors/${parent}`, parent ? 4 : 14);
  return [
    h("ul", {}, rows.map((actor) => h("li", { "data-key": actor.label },
      actorRow(actor),
      tree(actor.children.filter((child) => !isNote(child)), actor.label, matches(actor.label) ? () => true : matches)))),
    more,
  ];
}

function actorRow(actor) {
  const [words, tone] = STATES[actor.state] ?? [null, rank(actor) ? "warn" : "good"];
  const [, kind, name] = actor.label.match(/^(\S*) ?(.*)$/s);
  const place = (counter) => (COUNTERS.includes(counter) ? COUNTERS.indexOf(counter) : COUNTERS.length);
  const counters = Object.entries(actor.counters).sort(([a], [b]) => place(a) - place(b));
  return h("div", { class: `actor ${tone}` },
    h("div", { class: "title" },
      name ? [muted(kind), h("b", {}, name.replace(/^(['"])(.*)\1$/s, "$2"))] : h("b", {}, kind),
      words ? badge(words, tone) : muted(actor.message)),
    words && words !== actor.message && h("div", { class: "cause" }, actor.message),
    h("div", { class: "counters" },
      counters.map(([counter, count]) => h("span", { class: TROUBLES.test(counter) && "bad" },
        h("b", {}, number(count)), ` ${counter.replaceAll("_", " ")}`)),
      actor.children.filter(isNote).map((note) => h("span", {}, `${note.label.toLowerCase()}: ${note.message}`))));
}

/** A table whose first column names each row. On a phone, each cell shows its own heading. */
function table(headings, rows) {
  return h("table", {},
    h("thead", {}, h("tr", {}, headings.map((heading) => h("th", { scope: "col" }, heading)))),
    h("tbody", {}, rows.map(([key, first, ...cells]) => h("tr", { "data-key": key },
      h("th", { scope: "row" }, first),
      cells.map((cell, at) => h("td", { "data-heading": headings[at + 1] }, cell))))));
}

function queues({ rows: all, error, age, waited }, matches) {
  const trouble = error ?? (waited > 5 && `No answer from the broker for ${duration(waited)}.`);
  const stale = all && (trouble || age > 10) && ` These figures are ${duration(age)} old.`;
  const note = (trouble || stale) && h("p", { class: trouble ? "cause bad" : "muted", "data-key": "note" }, trouble, stale);
  if (!all?.length) return note || h("p", { class: "muted" }, all ? "This bus has no groups or queues." : "Reading…");
  const backlog = (queue) => (queue.waiting ?? 0) + (queue.retrying ?? 0) + (queue.dead ?? 0);
  const chosen = all.filter((queue) => matches(queue.name)).sort((a, b) => backlog(b) - backlog(a));
  const [rows, more] = firstOf(chosen, "queues", 12);
  const count = (value) => (value ? number(value) : muted(number(value)));
  return [note, table(["Queue", "Waiting", "Oldest", "Retrying", "Dead", "Consumers"], rows.map((queue) => [
    queue.name,
    [queue.name, h("small", {}, queue.patterns?.join(", "))],
    count(queue.waiting),
    queue.oldest == null ? muted("–") : duration(queue.oldest),
    count(queue.retrying),
    queue.dead ? button(number(queue.dead), () => showDeadLetters(queue.name), {
      class: "link bad", "aria-label": `Show ${counted(queue.dead, "dead letter")} of ${queue.name}`,
    }) : count(queue.dead),
    queue.consumers === 0 && queue.waiting ? badge("none", "warn") : count(queue.consumers),
  ])), more];
}

function schedules(entries) {
  const [rows, more] = firstOf(entries.sort(([, a], [, b]) => a.ready - b.ready), "schedules", 8);
  return [table(["Schedule", "Last", "Next"], rows.map(([name, { ready, message, last, next }]) => [
    name, [name, !ready && h("div", { class: "cause bad" }, message)], moment(last), moment(next),
  ])), more];
}

function partitions(entries) {
  const [rows, more] = firstOf(entries, "partitions", 8);
  return [rows.map(([name, { count, held, members, member }]) => {
    const others = Object.entries(members).filter(([other]) => other !== member);
    const elsewhere = new Set(others.flatMap(([, numbers]) => numbers));
    const all = Array.from({ length: count }, (_, at) => at);
    const owner = (at) => (held.includes(at) ? "here" : elsewhere.has(at) ? "elsewhere" : "unowned");
    const unowned = all.filter((at) => owner(at) === "unowned");
    const line = (kind, who, numbers) => h("li", {}, h("i", { class: kind }), h("span", {}, who), muted(ranges(numbers)));
    return h("div", { class: "partitions", "data-key": name },
      h("div", { class: "title" }, h("b", {}, name), muted(`${held.length} of ${count} in this process`)),
      h("div", { class: "cells", "aria-hidden": "true" }, all.map((at) => h("i", { class: owner(at), title: at }))),
      h("ul", {},
        line("here", [member, " (this process)"], held),
        others.map(([other, numbers]) => line("elsewhere", other, numbers)),
        unowned.length > 0 && line("unowned", "no known owner", unowned)));
  }), more];
}

/** Such as "0–3, 7". */
function ranges(numbers) {
  const runs = [];
  for (const one of [...numbers].sort((a, b) => a - b)) {
    if (runs.at(-1)?.[1] === one - 1) runs.at(-1)[1] = one;
    else runs.push([one, one]);
  }
  return runs.map(([from, to]) => (from === to ? from : `${from}–${to}`)).join(", ") || "none";
}
