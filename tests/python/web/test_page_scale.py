"""The page's document stays small, however much there is to show."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from playwright.sync_api import expect

import shardkeep

pytest_plugins = ["page_fixtures"]

MOST_NODES = 2000


@pytest.fixture
def server(own_server):
    return own_server


@pytest.mark.slow
def test_ten_thousand_checkpoints(visitor, store):
    store.save("long/step-1", {"x": 1}, labels={"loss": 2})
    with ThreadPoolExecutor(64) as pool:  # Commits that come together share a sync.
        list(pool.map(lambda it: store.copy("long/step-1", f"long/copy{it}."), range(9999)))
    rows = visitor.open("run", name="long").rows("Checkpoints")
    expect(visitor.fact("Checkpoints")).to_have_text("10,000")
    expect(visitor.page.get_by_role("slider")).to_have_attribute("aria-valuemax", "10000")
    assert visitor.node_count() < MOST_NODES

    visitor.find("button", "Last page").click()
    visitor.page.reload()
    expect(visitor.main).to_contain_text("9,951–10,000 of 10,000")  # noqa: RUF001
    expect(rows.last).to_contain_text("step-1")
    visitor.page.get_by_role("searchbox").fill("copy7777")
    expect(rows.get_by_role("link")).to_have_text(["copy7777."])


def test_a_hundred_thousand_keys(visitor, store):
    store.save("wide/a", {"x": 1})
    store.save("wide/b", {"experts": {f"e{i}": np.ones(1, "f") for i in range(100_000)}})
    tree = visitor.open("checkpoint", name="wide/b").find("tree", "Keys")
    tree.get_by_role("treeitem").click()
    visitor.press("End", "Enter")
    last = tree.get_by_role("treeitem", selected=True)
    expect(last).to_contain_text("e99999")
    expect(last).to_be_in_viewport()
    tree.evaluate("it => it.scrollTo(0, it.scrollHeight / 2)")
    expect(tree.get_by_text("e50005")).to_be_visible()
    visitor.find("searchbox", "Filter keys").fill("e7777")
    expect(tree.get_by_role("treeitem")).to_have_count(12)
    visitor.find("searchbox", "Filter keys").fill("")

    visitor.find("tab", "Statistics").click()
    visitor.find("button", "Check every tensor").click()
    expect(visitor.main).to_contain_text("in 100,000 tensors")
    visitor.find("tab", "Compare").click()
    expect(visitor.page.get_by_label("Checkpoint to compare with")).to_have_value("wide/a")
    visitor.find("button", "Compare").click()
    expect(visitor.main).to_contain_text("100,000 added")
    assert visitor.node_count() < MOST_NODES


def test_a_job_of_thousands_of_ranks(visitor, store):
    with ThreadPoolExecutor() as pool:
        save = pool.submit(store.save, "big/a", {"x": 1}, rank=0, world_size=4096, job_id="job")
        expect(visitor.open("activity").main).to_contain_text("1, 2, 3, 4 and 4,091 more are late")
        assert visitor.node_count() < MOST_NODES
        visitor.find("button", "Last page").click()
        expect(visitor.main.get_by_role("listitem").last).to_have_text("rank 0ready")
        store.abort(store.status().operations[0].id)
        assert isinstance(save.exception(), shardkeep.AbortedError)
