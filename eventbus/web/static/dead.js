// Dead letters, grouped by error. They are read only when the operator asks, never on a timer.

import { badge, button, byId, counted, h, moment, moreText, muted, number, update } from "./dom.js";

const MAX_LETTERS = 500;
const MORE_ROWS = 50;
const MAX_TEXT = 20000;

let token = null; // It stays in this variable, and is sent only in a header.
let counts = new Map();
let requests = 0; // Only the answer to the last request is shown.
let moving = false;

/** How many dead letters each group has, or null where its broker cannot tell. */
export function deadCounts({ queues, dead_in_memory }) {
  const found = new Map((queues.rows ?? []).map(({ name, dead }) => [name, dead]));
  for (const [name, count] of dead_in_memory) found.set(name, Math.max(found.get(name) ?? 0, count));
  return found;
}

/** Follow the overview, which has the groups and their counts. */
export function followOverview(overview) {
  const hadGroups = counts.size > 0;
  counts = deadCounts(overview);
  byId("dead-off").hidden = overview.has_token;
  byId("unlock").hidden = !overview.has_token || token !== null;
  if (!hadGroups && counts.size > 0) {
    listGroups("");
    if (token !== null) load();
  } else if (document.activeElement !== byId("group")) {
    listGroups(byId("group").value);
  }
}

/** Go to the dead letters of one group. */
export function showDeadLetters(group) {
  listGroups(group);
  for (const id of ["reason", "since", "error"]) byId(id).value = "";
  byId("dead").scrollIntoView();
  byId(byId("unlock").hidden ? "dead-title" : "token").focus();
  if (token !== null) load();
}

function listGroups(chosen) {
  const names = [...counts.keys()].sort((a, b) => counts.get(b) - counts.get(a));
  if (token === null && !counts.get(chosen)) chosen = "";
  chosen ||= names[0] ?? "$outbox"; // Every bus has that one.
  update(byId("group"), [...new Set([...names, chosen])].map((name) =>
    h("option", { value: name }, name, counts.get(name) != null && ` (${number(counts.get(name))})`)));
  byId("group").value = chosen;
}

function setToken(value) {
  token = value;
  requests += 1;
  byId("token").value = "";
  byId("unlock").hidden = token !== null;
  byId("filters").hidden = byId("lock").hidden = token === null;
  byId("letters").replaceChildren();
  byId(token === null ? "token" : "dead-title").focus();
  say("");
}

function say(text, tone = "") {
  byId("outcome").textContent = text;
  byId("outcome").className = tone;
}

async function call(group, rest, body) {
  const response = await fetch(`dead/${encodeURIComponent(group)}${rest}`, {
    method: body ? "POST" : "GET",
    headers: { Authorization: `Bearer ${token}`, "Content-Type": "application/json" },
    body: JSON.stringify(body),
  }).catch(() => {
    throw new Error(`The process does not answer.${body ? " Refresh to see what was done." : ""}`);
  });
  if (response.status === 401) {
    setToken(null);
    say("That token is wrong.", "bad");
    throw new Error("That token is wrong.");
  }
  const answer = await response.text().then((text) => JSON.parse(text, keepDigits)).catch(() => ({}));
  if (!response.ok) throw new Error(answer.error ?? `The answer was HTTP ${response.status}.`);
  return answer;
}

/** JavaScript would round a long integer, and so show an event that is not the real one. */
function keepDigits(_, value, context) {
  const rounded = Number.isInteger(value) && !Number.isSafeInteger(value);
  return rounded && JSON.rawJSON ? JSON.rawJSON(context.source) : value;
}

async function load(outcome = "", tone = "") {
  const request = ++requests;
  const group = byId("group").value;
  const since = byId("since").value && new Date(Date.now() - 1000 * byId("since").value).toISOString();
  const given = { reason: byId("reason").value, error: byId("error").value, since };
  const filters = Object.fromEntries(Object.entries(given).filter(([, value]) => value));
  byId("letters").replaceChildren(h("p", { class: "muted" }, "Reading…"));
  say(outcome, tone);
  try {
    const answer = await call(group, `?${new URLSearchParams({ limit: MAX_LETTERS + 1, ...filters })}`);
    if (request === requests) byId("letters").replaceChildren(listing(group, filters, answer.dead_letters));
  } catch (error) {
    if (request !== requests) return;
    byId("letters").replaceChildren(h("p", { class: "cause bad", role: "alert" }, error.message));
  }
}

function listing(group, filters, found) {
  const filtered = Object.keys(filters).length > 0;
  if (!found.length) {
    return h("p", { class: "muted" }, `${group} has no dead letters${filtered ? " that match" : ""}.`);
  }
  const letters = found.slice(0, MAX_LETTERS);
  const partial = found.length > MAX_LETTERS;
  const errors = byError(letters);
  const of = !partial ? "" : filtered || !counts.get(group) ? " of more" : ` of ${number(counts.get(group))}`;
  const all = filtered ? "all that match" : "all";
  const everything = {
    group, body: filtered ? filters : { all: true },
    what: filtered ? "all matching dead letters" : "all dead letters",
    detail: `That includes any that are not shown here.${filtered ? ` The filter is ${JSON.stringify(filters)}.` : ""}`,
  };
  return h("div", {},
    h("div", { class: "heading" },
      h("p", {}, partial ? `The oldest ${number(letters.length)}${of}` : counted(letters.length, "dead letter"),
        `, with ${counted(errors.length, "kind")} of error.`, partial && muted(" Filter to see the others.")),
      actions(everything, ` ${all}`)),
    paged(errors, (alike) => errorRow(group, alike, partial), 20));
}

/** Letters are alike if their errors were raised at one line, and differ only in numbers, ids and quoted values. */
function byError(letters) {
  const kinds = new Map();
  for (const letter of letters) {
    const shape = letter.error.slice(0, 300).replace(/\B'[^']*'|"[^"]*"/g, "''").replace(/[\w-]+/g,
      (word) => (/\d/.test(word) ? "0" : word));
    const line = letter.traceback?.match(/^ +File .*/gm)?.at(-1);
    const key = `${letter.reason} ${line} ${shape}`;
    if (!kinds.has(key)) kinds.set(key, []);
    kinds.get(key).push(letter);
  }
  return [...kinds.values()].sort((a, b) => b.length - a.length);
}

/** The text with which all of these letters' errors begin. */
function commonStart(letters) {
  const start = [...letters[0].error.split("\n")[0]].slice(0, 200); // Whole characters.
  while (!letters.every(({ error }) => error.startsWith(start.join("")))) start.pop();
  return start.join("");
}

/** A request that chooses letters by id. The filters spare a letter that has the same id and another error. */
function choose(group, letters) {
  const ids = letters.map(({ id }) => id).filter((id) => id != null);
  const body = { ids, reason: letters[0].reason, error: commonStart(letters) || undefined };
  const left = ids.length < letters.length ? " Those with no id are left." : "";
  const detail = `The error is “${letters[0].error.slice(0, 200)}”${letters.length > 1 ? ", or like it" : ""}.${left}`;
  return ids.length ? { group, body, what: counted(ids.length, "dead letter"), detail } : null;
}

function errorRow(group, letters, partial) {
  const [{ reason, error }] = letters;
  const varied = letters.some((letter) => letter.error !== error);
  const narrow = () => {
    byId("reason").value = reason;
    byId("error").value = commonStart(letters);
    byId("error").focus();
    load();
  };
  return h("div", { class: "error" },
    disclosure(
      [h("b", { class: "count" }, number(letters.length)), badge(reason, "bad"),
        h("span", { class: "text" }, h("code", {}, error.slice(0, 300)), varied && muted(" and the like")),
        muted(partial ? `first at ${moment(letters[0].dead_at)}` : `last at ${moment(letters.at(-1).dead_at)}`)],
      () => [
        h("div", { class: "heading" },
          actions(choose(group, letters), letters.length > 1 ? ` these ${number(letters.length)}` : ""),
          partial && button("Filter by this error", narrow, { class: "link" })),
        paged(letters, (letter) => letterRow(group, letter, letter === letters[0]), 3),
      ]));
}

function letterRow(group, letter, open) {
  const { topic, id, attempts, dead_at, error, traceback, data, data_base64, headers } = letter;
  const block = (title, text) => h("div", {}, h("h3", {}, title), h("pre", { tabindex: 0 },
    text.slice(0, MAX_TEXT), text.length > MAX_TEXT && muted(`\n… and ${counted(text.length - MAX_TEXT, "more character")}`)));
  const json = (value) => JSON.stringify(value, null, 2);
  return disclosure(
    [h("span", { class: "text" }, h("b", {}, topic), " ", h("code", { class: "muted" }, id ?? "no id")),
      muted(`${counted(attempts, "attempt")}, ${moment(dead_at)}`)],
    () => [
      h("div", { class: "letter" },
        h("div", {},
          data_base64 == null ? block("Event", json(data)) : block("Event, in base64", data_base64),
          Object.keys(headers).length > 0 && block("Headers", json(headers))),
        block(traceback ? "Traceback" : "Error", traceback || error)),
      actions(choose(group, [letter]), " this one"),
    ], open);
}

/** A `details` element whose content is made when it first opens. */
function disclosure(summary, content, open = false) {
  const details = h("details", { open: open && "" }, h("summary", {}, summary));
  details.addEventListener("toggle", () => details.append(h("div", {}, content())), { once: true });
  return details;
}

function paged(items, draw, count) {
  const rest = items.slice(count);
  const more = button(moreText(rest.length, MORE_ROWS), () => {
    const next = paged(rest, draw, MORE_ROWS);
    more.replaceWith(next);
    next.querySelector("summary").focus();
  }, { class: "link more" });
  return h("div", {}, items.slice(0, count).map(draw), rest.length > 0 && more);
}

function actions(choice, suffix) {
  if (!choice) return muted("Events with no id can be moved only by a filter, or all at once.");
  return h("div", { class: "actions" },
    button(`Replay${suffix}`, () => confirm("replay", choice)),
    button(`Discard${suffix}`, () => confirm("discard", choice), { class: "danger" }));
}

function confirm(action, choice) {
  if (moving) return;
  const replay = action === "replay";
  const effect = replay ? "They go back to this group alone, and its handler runs again."
    : "They are removed for good. This cannot be undone.";
  byId("confirm-title").textContent = `${replay ? "Replay" : "Discard"} ${choice.what} of ${choice.group}?`;
  byId("confirm-text").textContent = `${choice.detail}\n${effect}`;
  Object.assign(byId("confirm-yes"), {
    textContent: replay ? "Replay" : "Discard",
    className: replay ? "primary" : "primary danger",
    onclick: () => move(action, choice),
  });
  byId("confirm").showModal();
}

async function move(action, { group, body }) {
  byId("confirm").close();
  byId("dead-title").focus();
  const verb = action === "replay" ? "Replay" : "Discard";
  say(`${verb}ing…`);
  moving = true;
  const outcome = await call(group, `/${action}`, body).then(
    ({ count }) => [`${verb}ed ${counted(count, "dead letter")} of ${group}.`, "good"],
    (error) => [error.message, "bad"]);
  moving = false;
  if (token !== null) load(...outcome);
}

byId("unlock").onsubmit = (event) => {
  event.preventDefault();
  const typed = byId("token").value.trim();
  if (!/^[ -~]+$/.test(typed)) return say("That token is wrong.", "bad"); // No header can carry it.
  setToken(typed);
  load();
};
byId("filters").onsubmit = (event) => {
  event.preventDefault();
  load();
};
for (const id of ["group", "reason", "since"]) byId(id).onchange = () => load();
byId("lock").onclick = () => setToken(null);
byId("confirm-no").onclick = () => byId("confirm").close();
