// Polls the server, and shows what is not about one table.

import { get, switchToken, token } from "./api.js";
import { formatCount, parseCounters } from "./metrics.js";
import { runSql } from "./sql.js";
import { fillGrid, say, showTables, timeCell } from "./tables.js";

const POLL_MS = 1000;
const [METRICS, SOURCES, ERRORS] = ["/metrics", "/api/v1/sources", "/api/v1/errors"];

/**
 * The status with which a path was refused. It is not asked for again: the answer would be the
 * same, and a merger would list each refusal among its errors.
 * @type {Map<string, number>}
 */
const refusals = new Map();
/** @type {import("./metrics.js").Reading | null} */
let lastReading = null;

/** @type {(selector: string) => any} */
const find = (selector) => document.querySelector(selector);

/**
 * @param {string} path
 * @returns {Promise<string | null>} Null if the page has to do without it.
 */
async function getOptional(path) {
  if (refusals.has(path)) return null;
  return get(path).catch((error) => {
    if (error.status === 403 || error.status === 409) refusals.set(path, error.status);
    return null;
  });
}

/** @returns {Promise<void>} */
async function refresh() {
  const { tables } = JSON.parse(await get("/api/v1/tables"));
  // Rates need the time of the counters, not that of the slowest answer.
  const [[metrics, timeMs], sourcesText, errorsText] = await Promise.all([
    getOptional(METRICS).then((text) => [text, performance.now()]),
    getOptional(SOURCES),
    getOptional(ERRORS),
  ]);
  const sources = JSON.parse(sourcesText)?.sources ?? [];
  const reading = {
    timeMs,
    counters: metrics === null ? null : parseCounters(metrics),
    partitions: sources.flatMap((source) => source.partitions),
  };
  showTables(tables, lastReading, reading, runSql);
  lastReading = reading;
  showSources(sources);
  showErrors(JSON.parse(errorsText)?.errors);
  showLimits(tables.length === 0);
  find("#content").hidden = false;
}

/** @param {any[]} sources */
function showSources(sources) {
  find("#sources").hidden = find("#sources-link").hidden = sources.length === 0;
  const headings = ["Source", "State", "Tables", "Partitions", "Lag in records", "Last error"];
  const rows = sources.map(({ name, state, partitions, lag, last_error }) => [
    [name],
    [state, { running: "good", stopped: "bad" }[state] ?? "warning"],
    [[...new Set(partitions.map((partition) => partition.table))].join(", ")],
    [formatCount(partitions.length), "number"],
    [lag === null ? "–" : formatCount(lag), "number"],
    [last_error ?? ""],
  ]);
  fillGrid(find("#sources .grid"), headings, rows);
}

/** @param {{time: string, table: ?string, message: string}[] | undefined} errors */
function showErrors(errors) {
  const rows = errors?.map(({ time, table, message }) => [timeCell(time), [table ?? ""], [message]]);
  fillGrid(find("#errors .grid"), ["Time", "Table", "Message"], rows ?? []);
  say(find("#errors p"), errors?.length ? null : errors ? "None." : "They could not be read.");
}

/**
 * Says what this server or token leaves out, and how to fill a page without tables.
 * @param {boolean} isEmpty
 */
function showLimits(isEmpty) {
  const isMerger = refusals.get(SOURCES) === 409;
  const isLimited = refusals.get(METRICS) === 403;
  const notes = [
    isMerger && "This server is a merger. Writes, SQL and Kafka sources are on a writer.",
    isLimited && "Rates, latencies and Kafka sources need a token that may read all tables.",
  ];
  say(find("#notice"), notes.filter(Boolean).join(" "));

  const header = token() ? ` -H "Authorization: Bearer $MEMWAL_TOKEN"` : "";
  const url = `${location.origin}/api/v1/tables/users/rows?key=id`;
  const command = `curl '${url}'${header} -d '{"id": 1, "name": "Ada"}'`;
  const hint = token() ? "With a token that may write it, this" : "This";
  find("#empty").hidden = !isEmpty;
  say(find("#empty h3"), isLimited ? "No tables for this token" : "No tables yet");
  say(find("#empty-hint"), isMerger ? null : `${hint} creates a table with its first row:`);
  say(find("#command"), isMerger ? null : command);
}

/**
 * @param {"live" | "offline" | "locked"} state
 * @param {string | null} [problem]
 */
function showConnection(state, problem = null) {
  say(find("#connection"), state);
  say(find("#outage"), problem);
  find("#connection").dataset.state = document.body.dataset.connection = state;
}

/** @returns {void} */
function askForToken() {
  showConnection("locked");
  find("#content").hidden = find("#notice").hidden = find("nav").hidden = true;
  find("#login").hidden = false;
  find("#refused").hidden = !token();
  find("#token").focus();
}

/** @returns {Promise<void>} */
async function poll() {
  for (;;) {
    while (document.hidden) {
      lastReading = null;
      await new Promise((wake) => document.addEventListener("visibilitychange", wake, { once: true }));
    }
    try {
      await refresh();
      showConnection("live");
    } catch (error) {
      if (error.status === 401) return askForToken();
      // The server that comes back may have another role, or other tokens.
      refusals.clear();
      lastReading = null;
      showConnection("offline", `${error.message} The console keeps trying.`);
    }
    await new Promise((wake) => setTimeout(wake, POLL_MS));
  }
}

find("#login").onsubmit = (event) => {
  event.preventDefault();
  switchToken(find("#token").value.trim());
};
find("#forget").onclick = () => switchToken(null);
find("#forget").hidden = !token();
poll();
