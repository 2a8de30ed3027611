"""The console in a real browser, and what that browser lets other pages do to the server."""

import base64
import http.server
import json
import re
import socket
import subprocess
import threading
import time

import pytest
from playwright.sync_api import expect

from support.browser import chromium, visit
from support.provider import embedded
from support.server import columns, ok, servers
from support.waiting import eventually

MARKUP = "<img src=x onerror=alert(1)><b>bold</b>"
ADMIN, READER = "the-token-with-all-rights", "the-token-for-one-table"
LETTERS = columns(
    topic="string",
    partition="int32",
    offset="int64",
    timestamp="timestamp",
    key="binary",
    value="binary",
    reason="string",
)


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    directory = tmp_path_factory.mktemp("console")
    with servers(directory / "data", directory) as make:
        yield make().start()


def card(page, table):
    return page.get_by_role("article", name=table, exact=True)


def levels(page, table):
    return card(page, table).locator(".pipeline b")


def run_sql(page, sql):
    page.get_by_role("textbox", name="SQL").fill(sql)
    page.keyboard.press("Control+Enter")
    return page.locator("#sql")


def test_the_command_on_the_empty_page_writes_a_row_and_an_outage_passes(browser, server):
    with visit(browser, server.url, failures=[503, "net::ERR_"]) as page:
        expect(page.locator("#command")).to_contain_text(f"curl '{server.url}/")
        command = page.locator("#command").inner_text()
        subprocess.run(command, shell=True, check=True, capture_output=True, timeout=60)
        assert server.sql("SELECT * FROM users") == [{"id": 1, "name": "Ada"}]
        expect(card(page, "users")).to_be_visible()
        expect(page.locator("#empty")).to_be_hidden()

        server.kill()
        expect(page.locator("#outage")).to_contain_text("does not answer")
        server.listen = server.address
        server.start()
        expect(page.locator("#connection")).to_have_text("live")
        expect(page.locator("#outage")).to_be_hidden()
        ok(server.call("DELETE", "tables/users"))
        expect(card(page, "users")).to_have_count(0)


def test_the_pipeline_and_the_index_follow_writes_and_maintenance(browser, shared):
    shared.create("flow", freshness="1h", indexes=[{"column": "v", "type": "btree"}])
    with visit(browser, shared.url) as page:
        flow = card(page, "flow")
        expect(flow.locator(".indexes li > *")).to_have_text(
            ["v", "btree index", "", "no rows yet"]
        )
        shared.upsert({key: "a" for key in range(1200)}, "flow")
        expect(levels(page, "flow")).to_have_text(["1,200", "0", "0"])
        expect(flow.locator(".lag p")).to_have_text(re.compile(r"^[1-9].* of 1h freshness$"))

        shared.sync("flow")
        expect(levels(page, "flow")).to_have_text(["0", "0", "1,200"])
        expect(flow.locator(".lag b")).to_have_text("0 s")
        version = shared.optimize("flow")
        expect(flow.locator(".base small")).to_have_text(f"version {version} · 1 fragment")
        expect(flow.locator(".share")).to_have_text("100% of 1,200 rows")


def test_an_embedded_column_shows_its_waiting_and_refused_rows(browser, serve, provider):
    server = serve(config=provider.config())
    server.create(columns=[*columns(id="int64", v="string"), embedded()])
    provider.refused = {"c"}
    with visit(browser, server.url) as page:
        line = card(page, "t").locator(".indexes li > *")
        with provider.holding():
            server.upsert({1: "a", 2: "b", 3: "c"})
            server.sync()
            expect(line).to_have_text(["e", "3 rows to embed"])
        expect(line).to_have_text(["e", "0 rows to embed, 1 refused"])


def test_every_chart_gets_points_above_zero(browser, shared):
    shared.create("charted", freshness="1m")
    with visit(browser, shared.url) as page:

        def lines_that_rise():
            shared.upsert({1: "a"}, "charted")
            lines = card(page, "charted").locator(".line")
            paths = lines.evaluate_all("lines => lines.map(line => line.getAttribute('d'))")
            return [any(float(y) < 100 for y in re.findall(r" ([\d.]+)", d)) for d in paths]

        # The second line is Kafka's.
        eventually(lambda: lines_that_rise() == [True, False, True, True, True])


def test_a_hidden_tab_stops_polling(browser, shared):
    hide = """(value) => {
        Object.defineProperty(document, "hidden", { value, configurable: true });
        document.dispatchEvent(new Event("visibilitychange"));
    }"""
    record = """() => {
        window.calls = [];
        window.fetch = (path) => new Promise(() => calls.push(path));
    }"""
    with visit(browser, shared.url) as page:
        page.clock.install()
        page.clock.pause_at(time.time() + 3600)
        page.reload()
        expect(page.locator("#connection")).to_have_text("live")
        page.evaluate(hide, True)
        page.evaluate(record)
        page.clock.run_for(60_000)
        assert page.evaluate("calls") == []
        page.evaluate(hide, False)
        assert page.evaluate("calls") == ["/api/v1/tables"]


def test_rates_and_quantiles_are_those_of_the_interval(browser, shared):
    def reading(seconds, rows, acks, offset):
        buckets = zip(["0.1", "0.5", "+Inf"], acks, strict=True)
        name = "memwal_ack_duration_seconds_bucket"
        lines = [f'{name}{{table="t",le="{bound}"}} {count}' for bound, count in buckets]
        return {
            "timeMs": seconds * 1000,
            "text": "\n".join([f'memwal_accepted_rows_total{{table="t"}} {rows}', *lines]),
            "partitions": [{"topic": "a", "partition": 0, "table": "t", "offset": offset}],
        }

    script = """async (readings) => {
        const { activity, parseCounters } = await import("/console/metrics.js");
        const parse = (each) => ({ ...each, counters: parseCounters(each.text) });
        return activity("t", ...readings.map(parse));
    }"""
    first, second = reading(0, 10, [900, 900, 900], 5), reading(2, 50, [900, 980, 1000], 11)
    with visit(browser, shared.url) as page:
        figures = page.evaluate(script, [first, second])
        assert figures == pytest.approx({"http": 20, "kafka": 3, "p50": 0.35, "p99": 0.5})
        restarted = page.evaluate(script, [second, reading(4, 1, [1, 1, 1], 11)])
        assert restarted == {"http": None, "kafka": 0, "p50": None, "p99": None}


def test_markup_stays_text(browser, shared):
    table, indexes = "Odd-name.1", [{"column": MARKUP, "type": "btree"}]
    shared.create(table, columns=columns(id="int64", **{MARKUP: "string"}), indexes=indexes)
    shared.write([{"id": 1, MARKUP: MARKUP}], table)
    assert shared.post([{"id": MARKUP}], table).status_code == 422
    shared.create(f"{table}_dead_letters", columns=LETTERS, key=[])
    values = [MARKUP.encode(), b"\x00\xff" + "é".encode() + b"x" * 600]
    letters = [
        {"topic": MARKUP, "partition": 0, "offset": offset, "reason": MARKUP}
        | {"value": base64.b64encode(value).decode()}
        for offset, value in enumerate(values)
    ]
    shared.write(letters, f"{table}_dead_letters")

    with visit(browser, shared.url, failures=[400]) as page:
        odd = card(page, table)
        expect(odd.locator(".indexes code")).to_have_text(MARKUP)
        odd.get_by_text("2 dead letters").click()
        newer = ["null", MARKUP, "0", "1", MARKUP, "null", "␀\ufffdé" + "x" * 496 + "…"]
        older = ["null", MARKUP, "0", "0", MARKUP, "null", MARKUP]
        expect(odd.locator("td")).to_have_text(newer + older)
        expect(card(page, f"{table}_dead_letters")).to_have_count(0)
        expect(page.locator("#errors tr", has_text=table).first).to_contain_text(MARKUP)

        odd.get_by_role("button", name="Query").click()
        expect(page.locator("#sql th")).to_have_text(["id", MARKUP])
        expect(page.locator("#sql td")).to_have_text(["1", MARKUP])
        expect(page.locator("main img")).to_have_count(0)
        expect(run_sql(page, f'SELECT "{MARKUP}"').get_by_role("alert")).to_contain_text(MARKUP)
        expect(page.locator("main img")).to_have_count(0)


def test_sql_is_exact_and_bounded(browser, shared):
    with visit(browser, shared.url, failures=[400]) as page:
        big, text = str(2**63 - 1), 'a\\"},{:'
        box = run_sql(page, f"""SELECT {big} b, [-{big}] AS "2", '{text}' AS "1", NULL n""")
        expect(box.locator("th")).to_have_text(["b", "2", "1", "n"])
        expect(box.locator("td")).to_have_text([big, f"[-{big}]", text, "null"])

        run_sql(page, "SELECT * FROM generate_series(1, 1000000000000)")
        expect(box.get_by_role("status")).to_contain_text("Stopped after 500 rows")
        assert box.locator("td").all_inner_texts() == [str(n) for n in range(1, 501)]

        run_sql(page, "SELECT nothing")
        expect(box.get_by_role("alert")).to_contain_text("No field named nothing")
        expect(box.locator("td")).to_have_count(0)
        run_sql(page, "SELECT 1 WHERE false")
        expect(box.get_by_role("status")).to_contain_text("0 rows in")
        expect(box.get_by_role("alert")).to_have_count(0)


def test_it_asks_for_a_token_and_shows_what_that_may_read(browser, serve):
    config = f'[[tokens]]\nname = "r"\ntoken = "{READER}"\nrights = ["read"]\ntables = ["mine"]'
    server = serve("--token", ADMIN, config=config)
    for table in ("mine", "other"):
        server.write([{"id": 7}], table, key="id", headers={"x-api-key": ADMIN})

    with visit(browser, server.url, failures=[401, 403]) as page:

        def connect(token):
            page.get_by_label("Token", exact=True).fill(token)
            with page.expect_navigation():
                page.keyboard.press("Enter")

        connect("a-token-that-nobody-has")
        expect(page.get_by_text("refused that token")).to_be_visible()
        connect(READER)
        expect(page.locator("article h3")).to_have_text(["mine"])
        expect(page.locator("#notice")).to_contain_text("a token that may read all tables")
        expect(page.locator(".chart:visible .title")).to_have_text(["Lag"])
        expect(run_sql(page, "SELECT * FROM mine").locator("td")).to_have_text(["7"])

        page.get_by_role("button", name="Forget token").click()
        expect(page.locator("#login")).to_be_visible()
        assert page.evaluate("sessionStorage.length + localStorage.length") == 0
        connect(ADMIN)
        expect(page.locator("article h3")).to_have_text(["mine", "other"])
        expect(page.locator("#notice")).to_be_hidden()


def test_a_merger_says_what_it_lacks(browser, serve):
    with visit(browser, serve("--role", "merger").url, failures=[409]) as page:
        expect(page.locator("#notice")).to_contain_text("This server is a merger")
        expect(page.locator("#command")).to_be_hidden()
        expect(run_sql(page, "SELECT 1").get_by_role("alert")).to_contain_text("to a writer")


def test_a_source_whose_broker_is_silent_shows_its_state(browser, serve):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        brokers = f"127.0.0.1:{silent.getsockname()[1]}"
        server = serve(config=f'[[kafka]]\nbrokers = "{brokers}"\ntopic = "orders"')
        with visit(browser, server.url) as page:
            cells = page.locator("#sources td:nth-child(-n+2)")
            expect(cells).to_have_text(["orders", re.compile("starting|stalled")])


class BlankPage(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.send_header("content-type", "text/html")
        self.end_headers()
        self.wfile.write(b"<!doctype html><form method=post enctype=text/plain><input></form>")


@pytest.fixture
def foreign_page(browser):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), BlankPage) as site:
        threading.Thread(target=site.serve_forever, daemon=True).start()
        with browser.new_page() as page:
            page.goto(f"http://127.0.0.1:{site.server_port}")
            yield page
        site.shutdown()


def test_a_page_from_another_origin_can_neither_read_nor_write(foreign_page, shared):
    shared.create("private")
    shared.upsert({1: "secret"}, "private")
    page, rows = foreign_page, f"{shared.url}/api/v1/tables/private/rows"
    fetch = "([url, options]) => fetch(url, options).then((r) => r.text(), () => 'failed')"
    assert page.evaluate(fetch, [f"{rows}/1", {}]) == "failed"

    write = {"method": "POST", "mode": "no-cors", "body": json.dumps({"id": 2, "v": "fetch"})}
    # The browser hides this answer, so only the table can tell what became of the write.
    page.evaluate(fetch, [rows, write])

    # A plain-text form sends `name=value`, which these two make valid JSON.
    submit = """(url) => {
        Object.assign(document.querySelector("input"), { name: '{"id": 3, "v": "', value: '"}' });
        Object.assign(document.querySelector("form"), { action: url }).submit();
    }"""
    with page.expect_response(rows) as answer:
        page.evaluate(submit, rows)
    assert answer.value.status == 403
    assert shared.rows("private") == {1: "secret"}
