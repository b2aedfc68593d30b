"""The dashboard's queries, put to a real Prometheus that scrapes real servers."""

import json
import math
import os
import re
import shutil
import socket
import subprocess
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import urlencode

import pytest

from tests.checkpoints import random_tokens
from tests.servers import Server, thread_server, wait_until

DASHBOARD = json.loads((Path(__file__).parent.parent / "docs/grafana.json").read_text())
VARIABLES = {variable["name"]: variable for variable in DASHBOARD["templating"]["list"]}
TARGETS = {
    f"{panel['title']}: {target['legendFormat']}": target
    for panel in DASHBOARD["panels"]
    for target in panel["targets"]
}
SHARES = ["MFU and bandwidth share: MFU", "MFU and bandwidth share: bandwidth"]
WITH_PEAKS, WITHOUT_PEAKS = "maker/Model-0.5B", "plain"
PEAK_FLOPS, PEAK_BANDWIDTH = 1e12, 1e11
NAMES = re.compile(r"(?:vllm:|http_)\w+|\w+(?==)|(?<=by \()\w+")  # metrics, labels that select, and labels that group


class Prometheus(Server):
    def ask(self, route, **parameters):
        status, reply = self.call(f"/api/v1/{route}?{urlencode(parameters)}")
        assert status == 200, reply
        return reply["data"]

    def series(self, expression, model=WITH_PEAKS):
        """The labels and the value of each, with the variables filled in as Grafana does it."""
        query = expression.replace("$model", model).replace("$__rate_interval", "30m")
        return [(each["metric"], float(each["value"][1])) for each in self.ask("query", query=query)["result"]]

    def value(self, name):
        [(_, value)] = self.series(TARGETS[name]["expr"])
        return value

    def can_draw(self, target, model=WITH_PEAKS):
        """There are numbers, and the labels that the legend names."""
        series, named = self.series(target["expr"], model), set(re.findall(r"{{(\w+)}}", target["legendFormat"]))
        return bool(series) and all(math.isfinite(value) and named <= set(labels) for labels, value in series)

    def options(self, query):
        metric, label = re.fullmatch(r"label_values\((.+), (\w+)\)", query).groups()
        return self.ask(f"label/{label}/values", **{"match[]": metric})


def program(name):
    if not (path := shutil.which(name)):
        give_up = pytest.fail if os.environ.get("REQUIRE_PROMETHEUS") else pytest.skip
        give_up(f"needs {name} on PATH; Debian's package `prometheus` has it")
    return path


@contextmanager
def scraping(servers, folder):
    job = {"job_name": "monoserve", "static_configs": [{"targets": [s.url.removeprefix("http://") for s in servers]}]}
    config, log = folder / "prometheus.yml", folder / "log"
    config.write_text(json.dumps({"global": {"scrape_interval": "500ms"}, "scrape_configs": [job]}))
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    line = [program("prometheus"), f"--config.file={config}", f"--web.listen-address={address}"]
    line.append(f"--storage.tsdb.path={folder / 'data'}")  # Debian's default is one folder for every run
    with log.open("w") as output, subprocess.Popen(line, stderr=output) as process:
        try:
            wait_until(lambda: "ready to receive web requests" in log.read_text() or process.poll() is not None)
            assert process.poll() is None, log.read_text()
            yield Prometheus(f"http://{address}")
        finally:
            process.kill()


def send_traffic(server):
    """Two prompts of 40 tokens, of which the second finds 32 cached."""
    for _ in range(2):
        server.post("/v1/completions", {"prompt": random_tokens(40), "max_tokens": 8, "ignore_eos": True})


@pytest.fixture(scope="module")
def prometheus(tiny, tmp_path_factory):
    with (
        thread_server(tiny, served_model_name=[WITH_PEAKS]) as first,
        thread_server(tiny, served_model_name=[WITHOUT_PEAKS]) as second,
        scraping([first, second], tmp_path_factory.mktemp("prometheus")) as prometheus,
    ):
        metrics = first.model.engine.meter.metrics
        metrics.peak_flops, metrics.peak_bandwidth = PEAK_FLOPS, PEAK_BANDWIDTH
        wait_until(lambda: len(prometheus.series("up == 1")) == 2)  # a rate needs a sample from before the traffic
        assert [value for _, value in prometheus.series("vllm:generation_tokens_total")] == [0, 0]
        send_traffic(first)
        send_traffic(second)
        scraped = "vllm:request_params_n_count == 2 and vllm:event_loop_lag_seconds_count > 0"
        wait_until(lambda: len(prometheus.series(scraped)) == 2)
        wait_until(lambda: len(prometheus.series("rate(http_requests_total[30m])")) == 2)  # it begins with the traffic
        yield prometheus


@pytest.mark.parametrize("name", TARGETS)
def test_a_query_has_data_for_the_chosen_model_alone(prometheus, name):
    assert prometheus.can_draw(TARGETS[name])
    assert prometheus.series(TARGETS[name]["expr"], "absent") == []


@pytest.mark.parametrize("name", TARGETS)
def test_a_misspelt_metric_or_label_would_be_noticed(prometheus, name):
    expression = TARGETS[name]["expr"]
    mistakes = [f"{expression[: found.end()]}x{expression[found.end() :]}" for found in NAMES.finditer(expression)]
    assert len(mistakes) >= 2
    assert [mistake for mistake in mistakes if prometheus.can_draw(TARGETS[name] | {"expr": mistake})] == []


def test_the_model_variable_lists_the_models(prometheus):
    query = VARIABLES["model"]["query"]
    assert prometheus.options(query) == [WITH_PEAKS, WITHOUT_PEAKS]
    assert prometheus.options(query.replace(",", "x,")) == prometheus.options(query.replace(")", "x)")) == []


def test_without_peaks_the_shares_are_empty_and_all_else_is_drawn(prometheus):
    assert [name for name, target in TARGETS.items() if not prometheus.can_draw(target, WITHOUT_PEAKS)] == SHARES
    assert [prometheus.series(TARGETS[name]["expr"], WITHOUT_PEAKS) for name in SHARES] == [[], []]


def test_the_ratios_have_the_values_of_the_traffic(prometheus):
    assert prometheus.value("Prefix hit rate: of prompt tokens") == pytest.approx(32 / 80)
    assert prometheus.value("Prompt length: mean") == pytest.approx(40)
    assert prometheus.value("Output length: mean") == pytest.approx(8)
    # A rate changes from one query to the next, so each share is divided by its rate within one.
    mfu, bandwidth = (TARGETS[name]["expr"] for name in SHARES)
    flops = TARGETS["Arithmetic: FLOP/s"]["expr"]
    traffic = " + ".join(TARGETS[f"Memory traffic: {name}"]["expr"] for name in ("read", "written"))
    assert prometheus.series(f"({flops}) / ({mfu})") == [({}, pytest.approx(PEAK_FLOPS))]
    assert prometheus.series(f"({traffic}) / ({bandwidth})") == [({}, pytest.approx(PEAK_BANDWIDTH))]


def test_the_panels_fit_together_and_use_the_chosen_data_source():
    panels = DASHBOARD["panels"]
    assert {name: variable["type"] for name, variable in VARIABLES.items()} == {
        "datasource": "datasource",
        "model": "query",
    }
    assert {each["datasource"]["uid"] for each in [*panels, VARIABLES["model"]]} == {"${datasource}"}
    assert len({panel["id"] for panel in panels}) == len(panels)
    references = [(panel["id"], target["refId"]) for panel in panels for target in panel["targets"]]
    assert len(references) == len(set(references)) == len(TARGETS)
    places = [panel["gridPos"] for panel in panels]
    cells = [(at["x"] + x, at["y"] + y) for at in places for x in range(at["w"]) for y in range(at["h"])]
    assert len(cells) == len(set(cells))
    assert max(x for x, _ in cells) < 24


def test_promtool_objects_only_to_the_colon(tiny):
    promtool = program("promtool")
    with thread_server(tiny) as server:
        send_traffic(server)
        with server.open("/metrics") as response:
            scrape = response.read().decode()
    result = subprocess.run([promtool, "check", "metrics"], input=scrape, capture_output=True, text=True)
    names = re.findall(r"^# TYPE (vllm:\w+)", scrape, re.MULTILINE)
    assert names
    expected = [f"{name} metric names should not contain ':'" for name in names]
    assert sorted((result.stdout + result.stderr).splitlines()) == sorted(expected)
