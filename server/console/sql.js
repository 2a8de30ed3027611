// The SQL box.

import { query } from "./api.js";
import { formatCountOf, formatSeconds } from "./metrics.js";
import { fillGrid, say, valueCell } from "./tables.js";

const MAX_ROWS = 500;
const MAX_CELL_CHARACTERS = 1000;

const form = document.querySelector("#sql form");
const [input, cancel, outcome, problem, grid] = [
  "textarea",
  ".cancel",
  ".outcome",
  ".problem",
  ".grid",
].map((selector) => form.querySelector(selector));

/** @type {AbortController | undefined} */
let running;

/** @param {string} sql */
export function runSql(sql) {
  input.value = sql;
  input.focus();
  form.requestSubmit();
}

/** @returns {Promise<void>} */
async function run() {
  running?.abort();
  const own = (running = new AbortController());
  const startMs = performance.now();
  cancel.hidden = false;
  outcome.textContent = "Running…";
  say(problem, null);
  const answer = await query(input.value, MAX_ROWS, own.signal).catch((error) => ({ error }));
  if (running !== own) return;

  const { rows = [], isCut, error } = answer;
  cancel.hidden = true;
  const headings = rows[0]?.map(([name]) => name) ?? [];
  fillGrid(grid, headings, rows.map(cells));
  if (own.signal.aborted) {
    outcome.textContent = "Cancelled";
  } else if (error) {
    outcome.textContent = "";
    say(problem, error.message);
  } else {
    const count = formatCountOf(rows.length, "row");
    const time = formatSeconds((performance.now() - startMs) / 1000);
    outcome.textContent = isCut ? `Stopped after ${count}; memwal sql reads all` : `${count} in ${time}`;
  }
}

/**
 * @param {import("./api.js").Row} row
 * @returns {import("./tables.js").Cell[]}
 */
function cells(row) {
  return row.map(([, json]) => {
    const [text, className] = valueCell(json);
    const isLong = text.length > MAX_CELL_CHARACTERS;
    return [isLong ? `${text.slice(0, MAX_CELL_CHARACTERS)}…` : text, className];
  });
}

form.onsubmit = (event) => {
  event.preventDefault();
  run();
};
input.onkeydown = (event) => {
  if (event.key !== "Enter" || !(event.ctrlKey || event.metaKey)) return;
  event.preventDefault();
  form.requestSubmit();
};
cancel.onclick = () => {
  running.abort();
  input.focus();
};
