"""The dashboard and the alert rules, under promtool and against the metrics of a real server."""

import json
import re
import subprocess
from pathlib import Path

import pytest
import yaml

from support.disk import Disk
from support.server import servers
from support.waiting import eventually

DEPLOY = Path(__file__).parents[2] / "deploy"
DASHBOARD = json.loads((DEPLOY / "grafana-dashboard.json").read_text())
TARGETS = [target for panel in DASHBOARD["panels"] for target in panel["targets"]]
[GROUP] = yaml.safe_load((DEPLOY / "alerts.yaml").read_text())["groups"]


def promtool(*arguments, input=None):
    options = {"capture_output": True, "text": True, "timeout": 120}
    result = subprocess.run(["promtool", *arguments], input=input, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout + result.stderr


@pytest.fixture(scope="module")
def exposition(broker, shim, tmp_path_factory):
    """The metrics of a server that has met a bad row, a dead letter and a failed flush."""
    home, topic = tmp_path_factory.mktemp("monitored"), broker.topic()
    disk = Disk(shim, home / "disk")
    with servers(home / "data", home) as new_server:
        server = new_server(config=topic.source(table="records"), env=disk.env).start()
        topic.send([{"id": 1}, b"not JSON"])
        server.drained(2)
        server.create(freshness="200ms", indexes=[{"column": "v", "type": "btree"}])
        with disk.during("full", "_gen_"):
            server.write([{"id": 1, "v": "a"}, {"id": "one"}], on_error="skip")
            eventually(lambda: server.status().get("last_error"))
            assert server.call("POST", "tables/t/sync").status_code == 503
        server.optimize()
        return server.request("GET", "/metrics").text


def test_every_alert_is_valid_and_fires_when_it_should():
    assert f"{len(GROUP['rules'])} rules found" in promtool(
        "check", "rules", DEPLOY / "alerts.yaml"
    )
    assert "SUCCESS" in promtool("test", "rules", DEPLOY / "alerts.test.yaml")
    tests = yaml.safe_load((DEPLOY / "alerts.test.yaml").read_text())["tests"]
    cases = [case for test in tests for case in test["alert_rule_test"]]
    fired = {case["alertname"] for case in cases if "exp_alerts" in case}
    assert fired == {rule["alert"] for rule in GROUP["rules"]}


def test_every_query_of_the_dashboard_parses(tmp_path):
    queries = [target["expr"].replace("$__rate_interval", "1m") for target in TARGETS]
    rules = [{"record": f"query{index}", "expr": query} for index, query in enumerate(queries)]
    (tmp_path / "rules.yaml").write_text(json.dumps({"groups": [{"name": "all", "rules": rules}]}))
    assert f"{len(rules)} rules found" in promtool("check", "rules", tmp_path / "rules.yaml")


def test_the_metrics_follow_the_conventions(exposition):
    assert promtool("check", "metrics", input=exposition) == ""


def unknown_names(query, caption, exposition):
    """The selectors that match no series, and the labels that no matching series has."""
    unknown, labels = set(), {"instance"}
    for metric, matchers in re.findall(r"(memwal_\w+)(\{.*?\})?", query.replace("$table", "t")):
        lines = re.findall(rf"^{metric}[{{ ].*", exposition, re.M)
        series = [dict(re.findall(r'(\w+)="([^"]*)"', line)) for line in lines]
        for label, pattern in re.findall(r'(\w+)=~?"([^"]*)"', matchers):
            series = [each for each in series if re.fullmatch(pattern, each.get(label, ""))]
        labels.update(*series)
        if not series:
            unknown.add(metric + matchers)
    grouped = re.findall(r"\w+", " ".join(re.findall(r"\b(?:by|on) \((.*?)\)", query)))
    shown = re.findall(r"\{\{ ?(?:\$labels\.)?(\w+)", caption)
    return unknown | ({*grouped, *shown} - labels)


def test_every_metric_and_label_that_is_named_exists(exposition):
    uses = [(target["expr"], target["legendFormat"]) for target in TARGETS]
    uses += [(rule["expr"], rule["annotations"]["summary"]) for rule in GROUP["rules"]]
    uses += [(variable["query"], "") for variable in DASHBOARD["templating"]["list"]]
    assert {name for use in uses for name in unknown_names(*use, exposition)} == set()
    wrong = 'sum by (shard) (memwal_table_rows) + memwal_table_rows{level="log"}'
    expected = {"shard", "source", 'memwal_table_rows{level="log"}'}
    assert unknown_names(wrong, "{{source}}", exposition) == expected
