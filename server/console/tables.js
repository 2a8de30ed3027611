// A card for each table, and the grids of text that the whole page uses.
// What comes from the server enters the page through `textContent` only.

import { query, quoted } from "./api.js";
import { Chart } from "./charts.js";
import {
  activity,
  formatBytes,
  formatCount,
  formatCountOf,
  formatRate,
  formatSeconds,
  parseSeconds,
} from "./metrics.js";

/**
 * @typedef {import("./metrics.js").Reading} Reading
 * @typedef {{name: string, definition: any, status: any}} Table As `/api/v1/tables` lists it.
 * @typedef {[text: string, className?: string]} Cell
 */

const LETTERS_SUFFIX = "_dead_letters";
const LETTERS_SHOWN = 20;
const LETTER_BYTES_SHOWN = 500;
const LETTERS_REFRESH_MS = 5000;

/** @type {Map<string, Card>} */
const cards = new Map();
/** @type {WeakMap<Element, string>} */
const drawn = new WeakMap();

/**
 * @param {string} tag
 * @param {string} [text]
 * @param {string} [className]
 * @returns {HTMLElement}
 */
function element(tag, text = "", className = "") {
  return Object.assign(document.createElement(tag), { textContent: text, className });
}

/**
 * Hides the element if there is no text. Unchanged text is left alone, so that it stays selected
 * and a screen reader does not repeat it.
 * @param {HTMLElement} target
 * @param {string | null} text
 */
export function say(target, text) {
  if (target.textContent !== (text ?? "")) target.textContent = text;
  target.hidden = !text;
}

/**
 * Hides the holder if there are no rows.
 * @param {HTMLElement} holder
 * @param {string[]} headings
 * @param {Cell[][]} rows
 */
export function fillGrid(holder, headings, rows) {
  holder.hidden = rows.length === 0;
  redraw(holder, [headings, rows], () => {
    const grid = element("table");
    const head = grid.createTHead().insertRow();
    const body = grid.createTBody();
    headings.forEach((heading, column) => {
      const isNumeric = rows.some((cells) => cells[column]?.[1] === "number");
      head.append(element("th", heading, isNumeric ? "number" : ""));
    });
    for (const cells of rows) {
      body.insertRow().append(...cells.map((cell) => element("td", ...cell)));
    }
    return [grid];
  });
}

/**
 * Builds the children again only if their data has changed, for the same reasons as `say`.
 * @param {Element} holder
 * @param {unknown} data
 * @param {() => Element[]} build
 */
function redraw(holder, data, build) {
  const text = JSON.stringify(data);
  if (drawn.get(holder) !== text) holder.replaceChildren(...build());
  drawn.set(holder, text);
}

/**
 * @param {Table[]} tables
 * @param {Reading | null} before Null after a pause.
 * @param {Reading} now
 * @param {(sql: string) => void} runSql
 */
export function showTables(tables, before, now, runSql) {
  const names = new Set(tables.map((table) => table.name));
  const letters = new Map(tables.filter(holdsLetters).map((table) => [table.name, table]));
  // Dead letters get a card of their own only if their table has none, or they are in trouble.
  const shown = tables.filter(({ name, status }) => {
    const isFolded = letters.has(name) && names.has(name.slice(0, -LETTERS_SUFFIX.length));
    return !isFolded || status.state !== "running" || status.last_error;
  });
  for (const [name, card] of cards) {
    if (shown.some((table) => table.name === name)) continue;
    card.root.remove();
    cards.delete(name);
  }
  const holder = document.querySelector("#cards");
  shown.forEach((table, index) => {
    if (!cards.has(table.name)) {
      cards.set(table.name, new Card(table.name, runSql));
      holder.insertBefore(cards.get(table.name).root, holder.children[index] ?? null);
    }
    const card = cards.get(table.name);
    card.showStatus(table);
    card.showCharts(table, before, now);
    card.letters.show(letters.get(table.name + LETTERS_SUFFIX) ?? letters.get(table.name));
  });
}

/**
 * @param {Table} table
 * @returns {boolean} False also for a table that only happens to have such a name.
 */
function holdsLetters({ name, definition }) {
  const has = (wanted) => definition?.columns.some((column) => column.name === wanted);
  return name.endsWith(LETTERS_SUFFIX) && ["offset", "value", "reason"].every(has);
}

class Card {
  rate = new Chart("Rows per second", ["HTTP", "Kafka"], formatRate);
  latency = new Chart("Acknowledgement", ["p50", "p99"], formatSeconds);
  lag = new Chart("Lag", ["now"], formatSeconds);

  /**
   * @param {string} name
   * @param {(sql: string) => void} runSql
   */
  constructor(name, runSql) {
    this.root = document.querySelector("#card").content.firstElementChild.cloneNode(true);
    this.root.setAttribute("aria-label", name);
    this.letters = new Letters(this.part(".letters"));
    say(this.part("h3"), name);
    this.part(".charts").append(this.rate.figure, this.latency.figure, this.lag.figure);
    this.part(".query").setAttribute("aria-label", `Query ${name}`);
    this.part(".query").onclick = () => runSql(`SELECT * FROM ${quoted(name)} LIMIT 100`);
  }

  /**
   * @param {string} selector
   * @returns {any}
   */
  part(selector) {
    return this.root.querySelector(selector);
  }

  /** @param {Table} table */
  showStatus({ definition, status }) {
    say(this.part(".state"), status.state);
    this.part(".state").dataset.state = status.state;
    say(this.part(".last-error"), status.last_error);
    say(this.part(".shape"), definition && describe(definition));
    // A table that could not be opened reports zeros, which would read as lost rows.
    this.part(".flow").hidden = this.part(".charts").hidden = !definition;
    const levels = {
      memtable: status.memtable_rows,
      generations: status.generation_rows,
      base: status.base_rows,
    };
    for (const [level, rows] of Object.entries(levels)) {
      say(this.part(`.${level} b`), formatCount(rows));
      say(this.part(`.${level} .unit`), rows === 1 ? "row" : "rows");
      this.part(`.${level}`).classList.toggle("filled", rows > 0);
    }
    say(this.part(".generations small"), `${formatCount(status.generations)} to merge`);
    const fragments = formatCountOf(status.fragments, "fragment");
    say(this.part(".base small"), `version ${status.version} · ${fragments}`);
    const indexes = this.part(".indexes");
    const embeddings = status.embeddings ?? [];
    indexes.hidden = status.indexes.length + embeddings.length === 0;
    redraw(indexes, [status.indexes, embeddings], () => [
      ...status.indexes.map(coverage),
      ...embeddings.map(backlog),
    ]);
    if (definition) this.showLag(status, definition.freshness);
  }

  /**
   * @param {{lag_seconds: number, backlog_bytes: number}} status
   * @param {string} freshness
   */
  showLag({ lag_seconds: lag, backlog_bytes: backlog }, freshness) {
    const share = lag / parseSeconds(freshness);
    say(this.part(".lag b"), formatSeconds(lag));
    say(this.part(".lag .unit"), `${share > 1 ? "over" : "of"} ${freshness} freshness`);
    say(this.part(".lag small"), `${formatBytes(backlog)} backlog`);
    this.part(".lag").classList.toggle("late", share > 1);
    this.part(".lag progress").value = Math.min(share, 1) || 0;
  }

  /**
   * @param {Table} table
   * @param {Reading | null} before
   * @param {Reading} now
   */
  showCharts({ name, definition, status }, before, now) {
    if (!before) [this.rate, this.latency, this.lag].forEach((chart) => chart.interrupt());
    const { http, kafka, p50, p99 } = activity(name, before, now);
    this.rate.add(now.timeMs, [http, kafka]);
    this.latency.add(now.timeMs, [p50, p99]);
    this.lag.add(now.timeMs, [status.lag_seconds], parseSeconds(definition?.freshness ?? ""));
    this.rate.figure.hidden = this.latency.figure.hidden = !now.counters;
  }
}

/**
 * @param {{key: ?string[], columns: unknown[], shards: number}} definition
 * @returns {string}
 */
function describe({ key, columns, shards }) {
  const keyed = key?.length ? `key ${key.join(", ")}` : "append-only";
  return `${keyed} · ${formatCountOf(columns.length, "column")} · ${formatCountOf(shards, "shard")}`;
}

/**
 * @param {{column: string, type: ?string, indexed_rows: number, unindexed_rows: number}} index
 * @returns {HTMLElement}
 */
function coverage({ column, type, indexed_rows: indexed, unindexed_rows: unindexed }) {
  const rows = indexed + unindexed;
  // Rounded down, so that 100% means every row.
  const percent = rows ? Math.floor((100 * indexed) / rows) : 0;
  const bar = Object.assign(element("progress"), { max: 100, value: percent });
  bar.setAttribute("aria-label", `Coverage of the index on ${column}`);
  const share = rows ? `${percent}% of ${formatCountOf(rows, "row")}` : "no rows yet";
  const item = element("li");
  const kind = element("span", `${type ?? "other"} index`, "muted");
  item.append(element("code", column), kind, bar, element("span", share, "muted share"));
  return item;
}

/**
 * @param {{column: string, waiting_rows: ?number, refused_rows: ?number}} embedding
 * @returns {HTMLElement}
 */
function backlog({ column, waiting_rows: waiting, refused_rows: refused }) {
  const notes = [waiting === null ? "embedded by the merger" : `${formatCountOf(waiting, "row")} to embed`];
  if (refused) notes.push(`${formatCount(refused)} refused`);
  const item = element("li");
  item.append(element("code", column), element("span", notes.join(", "), "muted"));
  return item;
}

/** The latest dead letters of a table. Finding them scans them all, so it waits until asked. */
class Letters {
  #readCount = -1;
  #nextReadMs = 0;

  /** @param {HTMLDetailsElement} root */
  constructor(root) {
    this.root = root;
    root.ontoggle = () => {
      this.#readCount = -1;
      if (this.#nextReadMs !== Infinity) this.#nextReadMs = 0;
      this.show(this.table);
    };
  }

  /** @param {Table | undefined} table */
  async show(table) {
    this.table = table;
    const { memtable_rows = 0, generation_rows = 0, base_rows = 0 } = table?.status ?? {};
    const count = memtable_rows + generation_rows + base_rows;
    this.root.hidden = count === 0;
    say(this.root.querySelector("summary"), formatCountOf(count, "dead letter"));
    const isDue = count !== this.#readCount && performance.now() >= this.#nextReadMs;
    if (this.root.hidden || !this.root.open || !isDue) return;
    this.#readCount = count;
    this.#nextReadMs = Infinity;
    try {
      const { rows } = await query(latestLetters(table.name), LETTERS_SHOWN);
      const headings = ["Time", "Topic", "Partition", "Offset", "Reason", "Key", "Value"];
      fillGrid(this.root.querySelector(".grid"), headings, rows.map(letterCells));
      say(this.root.querySelector(".problem"), null);
    } catch (error) {
      say(this.root.querySelector(".problem"), error.message);
    }
    this.#nextReadMs = performance.now() + LETTERS_REFRESH_MS;
  }
}

/**
 * @param {string} table
 * @returns {string}
 */
function latestLetters(table) {
  // One byte more than is shown tells whether there are more.
  const start = (column) => `substr(encode("${column}", 'hex'), 1, ${2 * LETTER_BYTES_SHOWN + 2})`;
  return `SELECT "timestamp", topic, "partition", "offset", reason, ${start("key")}, ${start("value")}
    FROM ${quoted(table)}
    ORDER BY "timestamp" DESC NULLS LAST, "offset" DESC LIMIT ${LETTERS_SHOWN}`;
}

/**
 * @param {import("./api.js").Row} row
 * @returns {Cell[]}
 */
function letterCells(row) {
  const [time, topic, partition, offset, reason, key, value] = row.map(([, json]) => json);
  return [
    timeCell(JSON.parse(time)),
    ...[topic, partition, offset, reason].map(valueCell),
    ...[key, value].map((json) => (json === "null" ? valueCell(json) : bytesCell(JSON.parse(json)))),
  ];
}

/**
 * @param {string} hex
 * @returns {Cell} The bytes as UTF-8, with visible signs for control characters.
 */
function bytesCell(hex) {
  const bytes = Uint8Array.from(hex.match(/../g) ?? [], (pair) => parseInt(pair, 16));
  const text = new TextDecoder().decode(bytes.subarray(0, LETTER_BYTES_SHOWN));
  const sign = (control) => String.fromCharCode(0x2400 + control.charCodeAt(0));
  const more = bytes.length > LETTER_BYTES_SHOWN ? "…" : "";
  return [text.replace(/[\0-\x08\x0b-\x1f]/g, sign) + more, "bytes"];
}

/**
 * @param {string | null} time In RFC 3339.
 * @returns {Cell}
 */
export function timeCell(time) {
  return time ? [new Date(time).toLocaleString(), "time"] : valueCell("null");
}

/**
 * @param {string} json
 * @returns {Cell}
 */
export function valueCell(json) {
  if (json === "null") return [json, "null"];
  if (json.startsWith('"')) return [JSON.parse(json)];
  return [json, /^[-\d]/.test(json) ? "number" : ""];
}
