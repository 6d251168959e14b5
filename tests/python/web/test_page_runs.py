"""The page's views of runs, and of the saves and loads that are under way."""

import math
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from playwright.sync_api import expect

import shardkeep
from interruptions import held_while_sending, interruptible
from proxy import Proxy

pytest_plugins = ["page_fixtures"]

LOSSES = {100: 2.5, 200: 1.25, 300: math.nan, 400: 0.75, 500: 0.875}


@pytest.fixture
def server(own_server):
    """On a shared server, what earlier tests loaded would become these checkpoints' parents."""
    return own_server


@pytest.fixture
def trained(store, run):
    """A run of 8 KiB checkpoints, half of each frozen."""
    frozen = torch.rand(1024)
    for step, loss in LOSSES.items():
        labels = {"loss": loss, "accuracy": step / 1000, "note": "warm"}
        store.save(f"{run}/step-{step}", {"frozen": frozen, "w": torch.rand(1024)}, labels=labels)
    return run


def plot(visitor):
    return visitor.find("slider", "Checkpoint in the plot")


def expect_reading(visitor, text):
    expect(plot(visitor)).to_have_attribute("aria-valuetext", text)


def test_runs_are_listed_filtered_and_opened(visitor, store, trained):
    store.save(f"{trained}/eval/step-7", {"x": 1})
    store.save("other/step-1", {"x": 1})
    visitor.open().find("searchbox", "Filter runs").fill(trained.upper())
    expect(visitor.rows("Runs")).to_contain_text([f"{trained}/eval1step-7", f"{trained}5step-500"])
    expect(visitor.rows("Runs")).to_have_count(2)
    expect(visitor.fact("Checkpoints")).to_have_text("7")

    visitor.find("link", trained).click()
    expect(visitor.page).to_have_title(f"{trained} · Shardkeep")
    expect(visitor.fact("Their size")).to_have_text("40.0 KiB")
    expect(visitor.fact("New bytes")).to_have_text("24.0 KiB")
    visitor.page.go_back()
    expect(visitor.find("searchbox", "Filter runs")).to_have_value(trained.upper())


def test_the_timeline_has_sizes_labels_tags_and_pins(visitor, store, trained):
    store.tag(f"{trained}/step-400", "prod")
    store.pin(f"{trained}/step-100")
    rows = visitor.open("run", name=trained).rows("Checkpoints")
    expect(rows.locator("td:first-child")).to_have_text(
        ["step-500latest", "step-400prod", "step-300", "step-200", "step-100pinned"]
    )
    expect(rows.nth(1).get_by_role("cell")).to_contain_text(
        ["400", "loss 0.75", "8.0 KiB", "4.0 KiB", "1", "just now"]
    )
    for text, found in ("prod", "step-400"), ("pinned", "step-100"), ("loss=nan", "step-300"):
        visitor.page.get_by_role("searchbox").fill(text)
        expect(rows.get_by_role("link")).to_have_text([found])


def test_it_foretells_what_retention_removes(visitor, store, trained):
    retention = visitor.open("run", name=trained).find("region", "Retention")
    expect(retention).to_contain_text("every checkpoint is kept")
    store.set_retention(trained, keep_last=3, keep_every_steps=200)
    expect(retention).to_contain_text("Keeps the last 3, one every 200 steps")
    expect(retention).to_contain_text("The next commit removes step-300.")
    marked = visitor.rows("Checkpoints").filter(has_text="removed next")
    expect(marked.get_by_role("link")).to_have_text(["step-300"])

    store.save(f"{trained}/step-600", {"x": 1})
    expect(visitor.rows("Checkpoints").get_by_role("link")).to_have_text(
        ["step-600", "step-500", "step-400", "step-200"]
    )


def test_lineage_is_shown_where_a_job_began(visitor, store, trained):
    tuned = f"{trained}/tuned"
    for parent, steps in (f"{trained}/step-400", [1, 2]), (f"{tuned}/step-2", [3, 4]):
        store.read(parent)
        for step in steps:
            store.save(f"{tuned}/step-{step}", {"x": step})
    store.delete(f"{tuned}/step-2")
    expect(visitor.open("run", name=tuned).main.locator(".lineage")).to_have_text(
        ["resumed from step-2, since deleted", f"started from {trained}/step-400"]
    )
    visitor.find("link", f"{trained}/step-400").click()
    expect(visitor.fact("Step")).to_have_text("400")


def test_any_numeric_label_is_plotted_and_the_link_keeps_the_choice(visitor, trained):
    choice = visitor.open("run", name=trained).find("combobox", "What to plot")
    expect(choice.locator("option")).to_have_text(["loss", "accuracy", "New bytes", "Size"])
    expect_reading(visitor, "loss 0.875 at step-500")
    assert plot(visitor).locator(".line").get_attribute("d").count("M") == 2  # Broken at the NaN.

    choice.select_option(label="New bytes")
    expect_reading(visitor, "New bytes 4.0 KiB at step-500")
    choice.select_option(label="accuracy")
    visitor.find("checkbox", "Log scale").check()
    visitor.page.reload()
    expect_reading(visitor, "accuracy 0.5 at step-500")
    expect(visitor.find("checkbox", "Log scale")).to_be_checked()
    plot(visitor).click(position={"x": 5, "y": 100})
    expect(visitor.fact("Step")).to_have_text("100")


def test_awkward_numbers_are_plotted(visitor, store, run):
    labels = {"huge": ["1.7e308", "-1.7e308"], "flat": [0, 0], "tiny": ["5e-324", "0"]}
    labels |= {"lost": ["nan", "-inf"], "close": ["1", "1.0000000000000002"]}
    for i, name in enumerate(["first", "second"]):
        store.save(f"{run}/{name}", {"x": 1}, labels={k: it[i] for k, it in labels.items()})
    visitor.open("run", name=run)
    for label in labels:
        visitor.find("combobox", "What to plot").select_option(label=label)
        for is_log in True, False:
            visitor.find("checkbox", "Log scale").set_checked(is_log)
            expect_reading(visitor, re.compile(f"{label} .* at second"))
            assert not re.search("NaN|Infinity", plot(visitor).inner_html())
    expect(visitor.find("region", "Plot")).to_contain_text("by commit")


def test_the_keyboard_reads_the_plot_and_keeps_its_place_across_a_commit(visitor, store, trained):
    visitor.open("run", name=trained).tab_to(plot(visitor))
    visitor.press("Home", "ArrowRight", "ArrowRight")
    expect_reading(visitor, "loss not finite at step-300")
    link = visitor.rows("Checkpoints").get_by_role("link", name="step-400")
    visitor.tab_to(link)

    store.save(f"{trained}/step-600", {"x": 1}, labels={"loss": 0.5})
    expect(visitor.rows("Checkpoints")).to_have_count(6)
    expect_reading(visitor, "loss not finite at step-300")
    expect(link).to_be_focused()
    expect(link).to_have_css("outline-style", "solid")
    visitor.press("Enter")
    expect(visitor.fact("Step")).to_have_text("400")


def test_a_live_save_marks_the_late_rank(visitor, store, run, name):
    def save(rank):
        state = {f"w{rank}": interruptible(1, 128) if rank == 2 else torch.rand(256)}
        store.save(name, state, rank=rank, world_size=3, job_id="job")

    operation = visitor.open("run", name=run).find("article", f"Save of {name}")
    expect(visitor.main).to_contain_text("Nothing is being saved or loaded.")
    with ThreadPoolExecutor() as pool, held_while_sending():
        saves = [pool.submit(save, rank) for rank in (0, 1)]
        expect(operation).to_contain_text("Rank 2 is late.")
        operation.get_by_role("link").click()
        ranks = operation.get_by_role("listitem")
        expect(ranks).to_have_text(["rank 2latenot joined", "rank 0ready", "rank 1ready"])

        operation.get_by_role("link").focus()
        saves.append(pool.submit(save, 2))
        done = [f"rank {rank}done1.0 KiB of 1.0 KiB" for rank in (0, 1)]
        expect(ranks).to_have_text(["rank 2latewriting0 B of 1.0 KiB", *done])
        expect(operation.get_by_role("link")).to_be_focused()
        expect(visitor.find("link", "Activity 1")).to_be_visible()
    assert [it.exception() for it in saves] == [None] * 3
    expect(operation).to_have_count(0)


def test_a_live_load_is_shown(visitor, server, store, name):
    state = {"w": torch.rand(4 << 20)}
    store.save(name, state)
    proxy = Proxy(server)
    proxy.after_bytes("down", 1 << 20, lambda _: proxy.flowing.clear())
    with shardkeep.connect(proxy.address) as slow, ThreadPoolExecutor() as pool:
        load = pool.submit(slow.load, name, state)
        try:
            operation = visitor.open("activity").find("article", f"Load of {name}")
            expect(operation.get_by_role("listitem")).to_contain_text(["rank 0loading"])
        finally:
            proxy.flowing.set()
        load.result()
    proxy.close()
    expect(operation).to_have_count(0)


def test_it_follows_the_color_scheme_and_offers_to_skip_the_masthead(visitor):
    backgrounds = {}
    visitor.open("activity")
    for scheme in "light", "dark":
        visitor.page.emulate_media(color_scheme=scheme)
        color = visitor.page.evaluate("getComputedStyle(document.documentElement).backgroundColor")
        backgrounds[scheme] = [int(it) for it in re.findall(r"\d+", color)]
    assert max(backgrounds["dark"]) < 64 and min(backgrounds["light"]) > 192

    visitor.press("Tab")
    expect(visitor.find("button", "Skip to the content")).to_be_in_viewport()
    visitor.press("Enter")
    expect(visitor.main).to_be_focused()
