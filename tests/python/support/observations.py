"""Reads the log and the metrics of a server that was started with the flags WATCHED."""

import contextlib
import http.client
import json

from prometheus_client.parser import text_string_to_metric_families

WATCHED = "--metrics-listen", "127.0.0.1:0", "--log-json"


def events(server, event=None):
    lines = [json.loads(line) for line in server.log.read_text().splitlines()]
    return [line for line in lines if event in (None, line["event"])]


def http_status(port, path):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("GET", path)
        return connection.getresponse().status


def scrape(server):
    """Each sample by its name, without the prefix, and its labels' values."""
    port = events(server, "serving metrics")[-1]["port"]
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("GET", "/metrics")
        text = connection.getresponse().read().decode()
    return {
        " ".join([sample.name.removeprefix("shardkeep_"), *sample.labels.values()]): sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
        if sample.name.startswith("shardkeep_")
    }
