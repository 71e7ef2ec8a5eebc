// Asks the process for its overview every two seconds, and says so while it does not answer.

import { followOverview } from "./dead.js";
import { badge, byId, moment, update } from "./dom.js";
import { showOverview, verdict } from "./overview.js";

const INTERVAL = 2000;
const TIMEOUT = 8000;

let answered = null;

async function read() {
  const response = await fetch("overview", { signal: AbortSignal.timeout(TIMEOUT) });
  if (!response.ok) throw new Error(`HTTP ${response.status}`);
  return response.json();
}

/** Returns whether the first reading of the queues has just begun, and so is worth a quick return. */
async function refresh() {
  const overview = await read().catch(() => null);
  document.body.classList.toggle("away", !overview);
  byId("away").hidden = Boolean(overview);
  if (overview) {
    answered = new Date(Date.now() - 1000 * overview.age);
    document.title = `${verdict(overview)} · ${overview.name ?? "eventbus"}`;
    update(byId("updated"), `Updated ${moment(answered)}`);
    showOverview(overview);
    followOverview(overview);
  } else {
    document.title = `No answer · ${byId("name").textContent || "eventbus"}`;
    update(byId("summary"), badge("No answer", "bad"));
    update(byId("away"), "The process does not answer. This page keeps trying.",
      answered && ` What it shows is from ${moment(answered)}.`);
  }
  return overview && !overview.queues.rows && !overview.queues.error && overview.queues.waited < 1;
}

// A page that nobody sees asks nothing, and so costs the broker nothing.
for (;;) {
  if (document.hidden) {
    await new Promise((resolve) => document.addEventListener("visibilitychange", resolve, { once: true }));
  }
  const soon = await refresh().catch(reportError);
  await new Promise((resolve) => setTimeout(resolve, soon ? INTERVAL / 8 : INTERVAL));
}
