"""The console in a real browser, and what that browser lets other pages do to the server."""

import base64
import http.server
import json
import re
import socket
import subprocess
import threading
import time
from pathlib import Path

import pytest
from playwright.sync_api import expect

from support.browser import chromium, go, open_table, run_sql, visit
from support.install import install
from support.provider import embedded
from support.server import columns, ok, servers
from support.waiting import eventually

MARKUP = "<img src=x onerror=alert(1)><b>bold</b>"
ADMIN, READER = "the-token-with-all-rights", "the-token-for-one-table"
PHONE = {"width": 360, "height": 640}
LONG_TEXT = "twenty-three characters" * 20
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


def listed(page):
    return page.locator("#table-list a")


def levels(page):
    return page.locator(".pipeline b")


def cells(part):
    return part.locator("td.value")


def assert_fits(page):
    assert page.evaluate("document.documentElement.scrollWidth") == page.viewport_size["width"]


def connect(page, token):
    page.get_by_label("Token", exact=True).fill(token)
    with page.expect_navigation():
        page.keyboard.press("Enter")


def test_the_binary_has_every_file_as_it_is(shared):
    files = list((Path(__file__).parents[1] / "server" / "console").iterdir())
    assert files
    for file in files:
        answer = shared.request("GET", "/" if file.suffix == ".html" else f"/console/{file.name}")
        assert answer.content == file.read_bytes(), file.name
        assert "unsafe" not in answer.headers["content-security-policy"]


def test_the_command_on_the_empty_page_writes_a_row_and_an_outage_passes(browser, server):
    install("curl")
    with visit(browser, server.url, failures=[503, "net::ERR_"]) as page:
        expect(page.locator("#command")).to_contain_text(f"curl '{server.url}/")
        command = page.locator("#command").inner_text()
        subprocess.run(command, shell=True, check=True, capture_output=True, timeout=60)
        assert server.sql("SELECT * FROM users") == [{"id": 1, "name": "Ada"}]
        expect(listed(page)).to_have_text(["users"])
        expect(page.locator("#health")).to_have_text("healthy")
        expect(page.locator("#empty")).to_be_hidden()

        server.kill()
        expect(page.locator("#outage")).to_contain_text("does not answer")
        expect(page.locator("#health")).to_be_empty()
        server.listen = server.address
        server.start()
        expect(page.locator("#health")).to_have_text("healthy")
        expect(page.locator("#outage")).to_be_hidden()
        ok(server.call("DELETE", "tables/users"))
        expect(listed(page)).to_have_count(0)


def test_the_pipeline_and_the_index_follow_writes_and_maintenance(browser, shared):
    shared.create("flow", freshness="1h", indexes=[{"column": "v", "type": "btree"}])
    with visit(browser, shared.url) as page:
        flow = open_table(page, "flow")
        expect(flow.locator(".indexes li > *")).to_have_text(
            ["v", "btree index", "", "no rows yet"]
        )
        shared.upsert({key: "a" for key in range(1200)}, "flow")
        expect(levels(page)).to_have_text(["1,200", "0", "0"])
        expect(flow.locator(".lag p")).to_have_text(re.compile(r"^[1-9].* of 1h freshness$"))

        shared.sync("flow")
        expect(levels(page)).to_have_text(["0", "0", "1,200"])
        expect(flow.locator(".lag b")).to_have_text("0 s")
        version = shared.optimize("flow")
        expect(flow.locator(".base small")).to_have_text(f"version {version} · 1 fragment")
        expect(flow.locator(".share")).to_have_text("100% of 1,200 rows")


def test_an_embedded_column_shows_its_waiting_and_refused_rows(browser, serve, provider):
    server = serve(config=provider.config())
    server.create(columns=[*columns(id="int64", v="string"), embedded()])
    provider.refused = {"c"}
    with visit(browser, server.url) as page:
        line = open_table(page, "t").locator(".embeddings li > *")
        with provider.holding():
            server.upsert({1: "a", 2: "b", 3: "c"})
            server.sync()
            expect(line).to_have_text(["e", "3 rows to embed"])
        expect(line).to_have_text(["e", "0 rows to embed, 1 refused"])


def test_every_chart_gets_points_above_zero(browser, shared):
    shared.create("charted", freshness="1m")
    with visit(browser, shared.url) as page:
        lines = open_table(page, "charted").locator(".line")

        def lines_that_rise():
            shared.upsert({1: "a"}, "charted")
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
        expect(page.locator("#content")).to_be_visible()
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
    values = [MARKUP.encode(), b"\x00\xff" + "é".encode() + b"x" * 5000]
    letters = [
        {"topic": MARKUP, "partition": 0, "offset": offset, "reason": MARKUP}
        | {"value": base64.b64encode(value).decode()}
        for offset, value in enumerate(values)
    ]
    shared.write(letters, f"{table}_dead_letters")

    with visit(browser, shared.url, failures=[400]) as page:
        expect(listed(page).filter(has_text=table)).to_have_text([table])
        odd = open_table(page, table)
        expect(odd.locator(".indexes code")).to_have_text(MARKUP)
        odd.get_by_role("button", name="Show latest").click()
        start = "␀\ufffdé"
        newer = ["null", MARKUP, start + "x" * 117 + "…", "null", MARKUP, "0", "1"]
        older = ["null", MARKUP, MARKUP, "null", MARKUP, "0", "0"]
        expect(cells(odd)).to_have_text(newer + older)
        odd.get_by_role("button", name="Whole row").first.click()
        expect(odd.locator("dd").nth(2)).to_have_text(start + "x" * 3996 + "…")

        odd.get_by_role("button", name="Preview rows").click()
        expect(odd.locator(".search th")).to_have_text(["", "id", MARKUP])
        expect(cells(odd.locator(".search"))).to_have_text(["1", MARKUP])
        go(page, "Errors")
        expect(page.locator("#errors tr", has_text=table).first).to_contain_text(MARKUP)
        expect(run_sql(page, f'SELECT "{MARKUP}"').get_by_role("alert")).to_contain_text(MARKUP)
        expect(page.locator("main img")).to_have_count(0)


def test_sql_is_exact_and_bounded(browser, shared):
    with visit(browser, shared.url, failures=[400]) as page:
        big, text = str(2**63 - 1), 'a\\"},{:'
        box = run_sql(page, f"""SELECT {big} b, [-{big}] AS "2", '{text}' AS "1", NULL n""")
        expect(box.locator("th")).to_have_text(["", "b", "2", "1", "n"])
        expect(cells(box)).to_have_text([big, f"[-{big}]", text, "null"])

        run_sql(page, "SELECT * FROM generate_series(1, 1000000000000)")
        expect(box.get_by_role("status")).to_contain_text("Stopped after 500 rows")
        assert cells(box).all_inner_texts() == [str(n) for n in range(1, 501)]

        run_sql(page, "SELECT nothing")
        expect(box.get_by_role("alert")).to_contain_text("No field named nothing")
        expect(cells(box)).to_have_count(0)
        run_sql(page, "SELECT 1 WHERE false")
        expect(box.get_by_role("status")).to_contain_text("0 rows in")
        expect(box.get_by_role("alert")).to_have_count(0)


def test_it_asks_for_a_token_and_shows_what_that_may_read(browser, serve):
    config = f'[[tokens]]\nname = "r"\ntoken = "{READER}"\nrights = ["read"]\ntables = ["mine"]'
    server = serve("--token", ADMIN, config=config)
    for table in ("mine", "other"):
        server.write([{"id": 7}], table, key="id", headers={"x-api-key": ADMIN})

    with visit(browser, server.url, failures=[401, 403]) as page:
        connect(page, "a-token-that-nobody-has")
        expect(page.get_by_text("refused that token")).to_be_visible()
        connect(page, READER)
        expect(listed(page)).to_have_text(["mine"])
        expect(page.locator("#notice")).to_contain_text("a token that may read all tables")
        open_table(page, "mine")
        expect(page.locator(".chart:visible .title")).to_have_text(["Lag"])
        expect(cells(run_sql(page, "SELECT * FROM mine"))).to_have_text(["7"])

        page.get_by_role("button", name="Forget token").click()
        expect(page.locator("#login")).to_be_visible()
        stored = page.evaluate("Object.values({ ...sessionStorage, ...localStorage })")
        assert stored == ["SELECT * FROM mine"]
        connect(page, ADMIN)
        expect(page.get_by_role("textbox", name="SQL")).to_have_value("SELECT * FROM mine")
        go(page, "Tables")
        expect(listed(page)).to_have_text(["mine", "other"])
        expect(page.locator("#notice")).to_be_hidden()


def test_a_merger_says_what_it_lacks(browser, serve):
    with visit(browser, serve("--role", "merger").url, failures=[409]) as page:
        expect(page.locator("#notice")).to_contain_text("This server is a merger")
        expect(page.locator("#command")).to_be_hidden()
        expect(run_sql(page, "SELECT 1").get_by_role("alert")).to_contain_text("to a writer")


def test_a_merger_shows_a_table_and_offers_no_reads(browser, serve):
    writer = serve("--role", "writer")
    writer.create(freshness="1s", indexes=[{"column": "v", "type": "fts"}])
    writer.upsert({1: "a"})
    with visit(browser, serve("--role", "merger").url, failures=[409]) as page:
        table = open_table(page, "t")
        expect(levels(page).last).to_have_text("1")
        expect(table.locator(".unsearchable")).to_have_text("A merger does not search.")
        expect(table.get_by_role("button")).to_have_count(0)


def test_a_source_whose_broker_is_silent_shows_its_state(browser, serve):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        brokers = f"127.0.0.1:{silent.getsockname()[1]}"
        server = serve(config=f'[[kafka]]\nbrokers = "{brokers}"\ntopic = "orders"')
        with visit(browser, server.url) as page:
            go(page, "Sources")
            line = page.locator("#sources td:nth-child(-n+2)")
            expect(line).to_have_text(["orders", re.compile("starting|stalled")])


def test_a_stopped_source_shows_at_the_top_and_on_its_table(browser, serve, broker):
    topic = broker.topic()
    server = serve(config=topic.source('on_error = "stop"'))
    server.create("fine")
    topic.send_ids([0])
    server.drained(1)
    topic.send([b"bad", *({"id": key} for key in range(50))])
    with visit(browser, server.url) as page:
        trouble = ["1 table in trouble", "1 source in trouble"]
        expect(page.locator("#health .bad")).to_have_text(trouble)
        expect(page.locator(".top .good")).to_have_count(0)
        expect(listed(page)).to_have_text(["t", "fine"])
        line = [topic.name, "stopped", "t", "1", "51", re.compile("invalid JSON")]
        expect(page.locator("#troubled-sources td")).to_have_text(line)

        table = open_table(page, "t")
        expect(table.locator(".state .bad")).to_have_text("source error")
        expect(table.locator(".problems")).to_contain_text("invalid JSON")
        expect(table.locator(".feeds td")).to_have_text(line)
        page.get_by_role("link", name=trouble[1]).click()
        expect(page.locator("#sources td")).to_have_text(line)

        page.set_viewport_size(PHONE)
        for link in ("Sources", "Errors", "Tables"):
            go(page, link)
            expect(page.locator(".view:visible .prose").first).to_be_in_viewport(ratio=0.99)
            assert_fits(page)
        open_table(page, "t")
        assert_fits(page)


def test_sources_that_cannot_be_read_do_not_pass_for_healthy(browser, server):
    with visit(browser, server.url, failures=[502]) as page:
        expect(page.locator("#health")).to_have_text("healthy")
        page.route("**/api/v1/sources", lambda route: route.fulfill(status=502))
        expect(page.locator("#health")).to_have_text("sources unknown")


def test_failing_merges_show_until_they_pass(browser, serve, disk):
    server = serve(env=disk.env)
    server.create("fine")
    server.create(freshness="200ms")
    with visit(browser, server.url) as page:
        with disk.during("full", "t.lance/_versions"):
            server.upsert({1: "a"})
            expect(page.locator("#health .bad")).to_have_text(["1 table in trouble"])
            expect(listed(page)).to_have_text(["t", "fine"])
            page.get_by_label("Filter tables").fill("no space")
            expect(listed(page)).to_have_text(["t"])
            table = open_table(page, "t")
            expect(table.locator(".state")).to_have_text("failing")
            expect(table.locator(".problems li").first).to_contain_text("No space left")
            expect(page.locator(".good:visible")).to_have_count(0)
        expect(page.locator("#health .good")).to_have_text("healthy")
        expect(table.locator(".problems")).to_be_hidden()


def test_a_thousand_tables_come_worst_first_and_are_polled_less_often(browser, server):
    server.create()
    [real] = ok(server.call("GET", "tables"))["tables"]
    tables = [real | {"name": f"t{number:03}"} for number in range(1000)]
    for number, kind in {500: "dead_letters", 700: "behind", 999: "stopped"}.items():
        tables[number]["status"] = real["status"] | {"problems": [{"kind": kind, "message": "m"}]}
    with visit(browser, server.url) as page:
        page.route("**/api/v1/tables", lambda route: route.fulfill(json={"tables": tables}))
        expect(listed(page)).to_have_count(100)
        assert listed(page).all_inner_texts()[:4] == ["t999", "t700", "t500", "t000"]
        expect(page.locator("#health")).to_have_text("3 tables in trouble")
        expect(page.locator("#connection")).to_have_text(re.compile(r"every \d+ s"))
        page.get_by_label("Filter tables").fill("T98")
        expect(listed(page)).to_have_text([f"t98{digit}" for digit in range(10)])
        expect(page.locator("#table-count")).to_have_text("10 of 1,000 tables")

        page.get_by_label("Filter tables").clear()
        page.get_by_role("button", name="Show all 1,000").click()
        expect(listed(page)).to_have_count(1000)
        listed(page).last.click()
        expect(page.locator("#table h1")).to_be_in_viewport()
        page.go_back()
        expect(listed(page).last).to_be_in_viewport()

        pauses = """async (polls) => {
            const { pauseAfter } = await import("/console/poll.js");
            return polls.map((poll) => pauseAfter(...poll));
        }"""
        polls = [[5000, 10], [1_000_000, 10], [5000, 2000], [5000, 60_000]]
        assert page.evaluate(pauses, polls) == [1000, 5000, 8000, 30_000]


def test_a_table_has_a_link_that_survives_a_reload(browser, shared):
    name = "shop$orders"
    shared.create(name, columns=columns(id="int64", at="int32"), sequence="at")
    with visit(browser, shared.url) as page:
        table = open_table(page, name)
        page.reload()
        shape = ["id", "int64", "key", "at", "int32", re.compile("^sequence")]
        expect(table.locator(".columns td")).to_have_text(shape)
        expect(table.locator(".unsearchable")).to_contain_text("nothing to search")
        expect(table.get_by_role("search")).to_be_hidden()
        page.go_back()
        expect(listed(page).filter(has_text=name)).to_be_visible()
        page.goto(f"{shared.url}/#/tables/100%")
        expect(table.locator(".missing")).to_have_text("There is no such table.")


def test_dead_letters_are_paged(browser, serve, broker):
    topic = broker.topic()
    topic.send([{"id": 1}, *(b"bad %d" % number for number in range(1, 46))])
    server = serve(config=topic.source())
    server.drained(46)
    with visit(browser, server.url) as page:
        letters = open_table(page, "t").locator(".letters")
        expect(page.locator("#table .state")).to_have_text("dead letters")
        expect(letters.get_by_role("heading")).to_have_text("45 dead letters")

        def turn(button, first, last):
            letters.get_by_role("button", name=button).click()
            values = [f"bad {number}" for number in range(first, last - 1, -1)]
            expect(letters.locator("td:nth-child(4)")).to_have_text(values)

        turn("Show latest", 45, 26)
        expect(letters.get_by_role("button", name="Newer")).to_be_disabled()
        turn("Older", 25, 6)
        turn("Older", 5, 1)
        expect(letters.locator(".range")).to_have_text("41 to 45")
        expect(letters.get_by_role("button", name="Older")).to_be_disabled()
        turn("Newer", 25, 6)


def test_a_table_is_searched_by_words_and_by_meaning(browser, serve, provider):
    server = serve(config=provider.config())
    shape = [*columns(id="int64", v="string", b="binary"), embedded()]
    server.create(columns=shape, indexes=[{"column": "v", "type": "fts"}])
    big = 2**63 - 1
    server.write([{"id": big, "v": "red shoes", "b": "aGk="}, {"id": 2, "v": "blue coat"}])
    server.sync()
    eventually(lambda: server.sql("SELECT count(e) AS n FROM t") == [{"n": 2}])
    with visit(browser, server.url) as page:
        box = open_table(page, "t").locator(".search")
        expect(page.locator(".columns td").last).to_have_text("embeds v with local")

        def search(method, text):
            box.get_by_label("Search by").select_option(method)
            box.get_by_label("Search for").fill(text)
            box.get_by_role("button", name="Search").click()

        search("words in v", "shoes")
        expect(box.locator("th")).to_have_text(["", "_score", "id", "v", "b", "e"])
        assert cells(box).all_inner_texts()[1:4] == [str(big), "red shoes", "hi"]
        search("meaning of v (e)", "blue coat")
        expect(box.locator("td:nth-child(4)")).to_have_text(["blue coat", "red shoes"])
        search("words in v", "absent")
        expect(box.get_by_role("status")).to_contain_text("0 rows")


def test_a_row_takes_one_line_until_it_is_opened(browser, shared):
    shared.create("wide", columns=columns(id="int64", v="string", e="vector(384)"))
    vector = [number / 4 for number in range(384)]
    rows = [{"v": "a"}, {"v": LONG_TEXT, "e": vector}, {"v": "two\nlines"}]
    shared.write([row | {"id": key} for key, row in enumerate(rows)], "wide")
    with visit(browser, shared.url) as page:
        box = run_sql(page, "SELECT * FROM wide ORDER BY id")
        lines = box.locator("tbody tr")
        expect(lines).to_have_count(3)
        for size in (page.viewport_size, PHONE):
            page.set_viewport_size(size)
            assert max(line.bounding_box()["height"] for line in lines.all()) < 40
            lines.nth(1).get_by_role("button").click()
            _, text, numbers = box.locator("dd").all_inner_texts()
            assert (text, json.loads(numbers)) == (LONG_TEXT, vector)
            assert_fits(page)
            lines.nth(1).get_by_role("button").click()
            expect(lines).to_have_count(3)


def test_binary_shows_as_text_and_a_string_is_never_decoded(browser, shared):
    shared.create("bytes", columns=columns(id="int64", b="binary", v="string"))
    rows = [{"id": 1, "b": "aGk=", "v": "aGk="}, {"id": 2, "b": "AP8=", "v": "AP8="}]
    shared.write(rows, "bytes")
    with visit(browser, shared.url) as page:
        box = run_sql(page, "SELECT b AS v, v AS b FROM bytes ORDER BY id; -- swapped")
        expect(cells(box)).to_have_text(["hi", "aGk=", "base64:AP8=", "AP8="])
        run_sql(page, "SELECT * FROM bytes x JOIN bytes y ON x.id = y.id WHERE x.id = 1")
        expect(cells(box)).to_have_text(["1", "hi", "aGk="] * 2)


def test_a_draft_outlasts_everything_and_a_phone_sees_the_outage(browser, server):
    name, draft = "long_" * 25, "SELECT 'not finished"
    server.create(name)
    with visit(browser, server.url, failures=[503, "net::ERR_"], viewport=PHONE) as page:
        box = page.get_by_role("textbox", name="SQL")
        go(page, "SQL")
        box.fill(draft)
        table = open_table(page, name)
        table.get_by_role("button", name="Preview rows").click()
        expect(table.locator(".search .outcome")).to_contain_text("0 rows")
        assert page.evaluate("scrollY") > 0
        server.kill()
        expect(page.locator("#outage")).to_be_in_viewport(ratio=1)
        for link in ("Tables", "Sources", "Errors", "SQL"):
            assert_fits(page)
            go(page, link)
        expect(box).to_have_value(draft)

        server.listen = server.address
        server.start()
        page.reload()
        expect(box).to_have_value(draft)
        new_tab = page.context.new_page()
        new_tab.goto(page.url)
        expect(new_tab.get_by_role("textbox", name="SQL")).to_have_value(draft)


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
