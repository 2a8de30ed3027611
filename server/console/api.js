// Calls to the server, with this tab's token.

/**
 * A row as pairs of column name and JSON text. `JSON.parse` would round 64-bit integers, and move
 * columns whose names are numbers to the front.
 * @typedef {[string, string][]} Row
 */

const TOKEN_KEY = "memwal-token";
const POLL_TIMEOUT_MS = 10_000;
const MAX_ANSWER_CHARACTERS = 4_000_000;

export class ApiError extends Error {
  /**
   * @param {number} status 0 if there was no complete answer.
   * @param {string} message
   */
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

/** @returns {string | null} */
export function token() {
  return sessionStorage.getItem(TOKEN_KEY);
}

/**
 * Reloads the page, so that nothing which the last token could see stays on it.
 * @param {string | null} text
 */
export function switchToken(text) {
  if (text) sessionStorage.setItem(TOKEN_KEY, text);
  else sessionStorage.removeItem(TOKEN_KEY);
  location.reload();
}

/**
 * @param {string} path
 * @param {RequestInit} options
 * @returns {Promise<Response>}
 */
async function call(path, options) {
  const headers = new Headers(options.headers);
  if (token()) headers.set("authorization", `Bearer ${token()}`);
  const response = await fetch(path, { ...options, headers, cache: "no-store" }).catch(() => {
    throw new ApiError(0, "The server does not answer.");
  });
  if (response.ok) return response;
  // A proxy in between may answer with something other than JSON.
  const body = await response.json().catch(() => null);
  const message = body?.error?.message ?? `The server answered ${response.status}.`;
  throw new ApiError(response.status, message);
}

/**
 * @param {string} path
 * @returns {Promise<string>}
 */
export async function get(path) {
  const response = await call(path, { signal: AbortSignal.timeout(POLL_TIMEOUT_MS) });
  return response.text();
}

/**
 * @param {string} name
 * @returns {string} The name as an SQL identifier.
 */
export function quoted(name) {
  return `"${name.replaceAll('"', '""')}"`;
}

/**
 * Hangs up once it has enough, which ends the query on the server.
 * @param {string} sql
 * @param {number} maxRows
 * @param {AbortSignal} [signal]
 * @returns {Promise<{rows: Row[], isCut: boolean}>}
 */
export async function query(sql, maxRows, signal) {
  const headers = { "content-type": "application/json" };
  const body = JSON.stringify({ sql });
  const response = await call("/api/v1/sql", { method: "POST", headers, body, signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  const scanner = new RowScanner();
  while (scanner.rows.length <= maxRows && scanner.text.length < MAX_ANSWER_CHARACTERS) {
    const { done, value } = await reader.read().catch(() => {
      throw new ApiError(0, "The answer broke off: the query failed or ran out of time.");
    });
    if (done) return { rows: scanner.rows, isCut: false };
    scanner.push(value);
  }
  // The rows that are wanted are here, whatever became of the rest.
  reader.cancel().catch(() => {});
  return { rows: scanner.rows.slice(0, maxRows), isCut: true };
}

/** Splits `{"rows": [{...}]}` as it arrives. */
class RowScanner {
  static ROW_DEPTH = 3;

  /** @type {Row[]} */
  rows = [];
  text = "";
  /** @type {Row} */
  #row = [];
  #name = "";
  #start = 0;
  #depth = 0;
  #isInString = false;
  #isEscaped = false;

  /** @param {string} chunk */
  push(chunk) {
    const offset = this.text.length;
    this.text += chunk;
    for (let index = 0; index < chunk.length; index++) {
      const character = chunk[index];
      if (this.#isEscaped) this.#isEscaped = false;
      else if (character === "\\") this.#isEscaped = true;
      else if (character === '"') this.#isInString = !this.#isInString;
      else if (!this.#isInString) this.#punctuate(character, offset + index);
    }
  }

  /**
   * @param {string} character One outside any string.
   * @param {number} at
   */
  #punctuate(character, at) {
    if (this.#depth === RowScanner.ROW_DEPTH && ":,}".includes(character)) {
      const piece = this.text.slice(this.#start, at).trim();
      this.#start = at + 1;
      if (character === ":") this.#name = JSON.parse(piece);
      else if (piece) this.#row.push([this.#name, piece]);
      if (character === "}") this.rows.push(this.#row.splice(0));
    }
    if ("]}".includes(character)) this.#depth--;
    if ("[{".includes(character) && ++this.#depth === RowScanner.ROW_DEPTH) this.#start = at + 1;
  }
}
