"""The operators' pages, the chart's schema, the alerts and the dashboard agree with the code."""

import json
import re
import tomllib
from pathlib import Path

from prometheus_client import CollectorRegistry

from fitserve.api.metrics.fit import SERIES
from fitserve.api.metrics.traffic import Traffic
from fitserve.config.keys import KEYS, PER_MODEL

ROOT = Path(__file__).parents[1]
CHART = ROOT / "charts/fitserve"
OPERATING = (ROOT / "docs/operating.md").read_text()
ALERTS = (CHART / "files/alerts.yaml").read_text()
SCHEMA = json.loads((CHART / "values.schema.json").read_text())
SET_BY_THE_CHART = {"model", "host", "port", "state_dir", "termination_log", "drain_seconds", "api_key"}


def metrics():
    """Each one's name, type, labels after `model`, and meaning."""
    for series in SERIES:
        kind = "counter" if series.name.endswith("_total") else "gauge"
        yield series.name, kind, series.labels, series.meaning
    for metric in vars(Traffic(CollectorRegistry())).values():
        for family in metric.describe() if hasattr(metric, "describe") else ():
            name = family.name.removeprefix("fitserve_") + "_total" * (family.type == "counter")
            yield name, family.type, metric._labelnames[1:], family.documentation


def metric_table():
    lines = ["| `fitserve_…` | Type | Other labels | Meaning |", "| --- | --- | --- | --- |"]
    for name, kind, labels, meaning in metrics():
        lines.append(f"| `{name}` | {kind} | {', '.join(f'`{label}`' for label in labels)} | {meaning} |")
    return "\n".join(lines)


def test_the_manual_lists_every_metric():
    assert f"\n\n{metric_table()}\n\n" in OPERATING, f"put this in docs/operating.md:\n{metric_table()}"


def test_alerts_and_dashboard_use_metrics_that_exist():
    text = ALERTS + (CHART / "files/dashboard.json").read_text() + (CHART / "templates/autoscaler.yaml").read_text()
    used = {re.sub("_(bucket|sum|count)$", "", name) for name in re.findall(r"\bfitserve_(\w+)", text)}
    assert used
    assert used <= {name for name, *_ in metrics()}


def test_each_alert_links_to_its_runbook_entry():
    alerts = re.findall(r"- alert: (\w+)", ALERTS)
    assert re.findall(r"docs/operating\.md#(\w+)", ALERTS) == [alert.lower() for alert in alerts]
    assert re.findall(r"^### (Fitserve\w+)$", OPERATING, re.MULTILINE) == alerts


def test_the_chart_accepts_every_key_that_it_does_not_set():
    per_model, server = (set(SCHEMA["definitions"][name]["enum"]) for name in ("modelKey", "serverKey"))
    assert per_model == set(PER_MODEL) - SET_BY_THE_CHART, "update charts/fitserve/values.schema.json"
    assert server - {"models"} == set(KEYS) - per_model - SET_BY_THE_CHART, "update charts/fitserve/values.schema.json"


def test_the_manual_names_every_value_of_the_chart():
    page = (ROOT / "docs/deploying.md").read_text()
    assert [name for name in SCHEMA["properties"] if not re.search(rf"`{name}[`.]", page)] == ["global"]


def test_the_chart_deploys_this_version():
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert f"\nappVersion: {version}\n" in (CHART / "Chart.yaml").read_text()
