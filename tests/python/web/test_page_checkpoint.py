"""The page's view of one checkpoint."""

import ast
import math
from concurrent.futures import ThreadPoolExecutor

import pytest
import safetensors.torch
import torch
from playwright.sync_api import expect

import shardkeep
from browsers import PHONE

pytest_plugins = ["page_fixtures"]

HTML = b"<script>document.title = 'ran'</script>"
HOSTILE = "<img src=x onerror=alert(1)><b>\"'\\ %41+#?&name=[x]*\u202eé😀" + "W" * 300


def weights():
    layers = {f"layers.{i}.{it}": torch.ones(2, 3) for i in range(12) for it in ("up", "down")}
    return layers | {"head": torch.arange(4.0)}


@pytest.fixture
def saved(store, name):
    files = {"config.json": b"{}", "report.html": HTML}
    store.save(name, {"model": weights(), "step": 1}, files=files, labels={"loss": 0.5})
    return name


def keys(visitor):
    return visitor.page.get_by_role("treeitem").locator(".key")


def chosen(visitor):
    return visitor.find("region", "Chosen key")


def calls(visitor, *routes):
    return [url for url in visitor.requests if any(f"/-/api/{it}?" in url for it in routes)]


def test_the_line_of_python_loads_it(visit, server, run, saved):
    visitor = visit(server, permissions=["clipboard-read", "clipboard-write"])
    visitor.open("checkpoint", name=f"{run}/latest").find("button", "Copy").click()
    expect(visitor.find("button", "Copied")).to_be_visible()
    expect(visitor.fact("Labels")).to_have_text("loss 0.5")
    line, state = visitor.page.evaluate("navigator.clipboard.readText()"), {"step": 0}
    assert eval(line, {"shardkeep": shardkeep, "state": state}).checkpoint.name == saved
    assert state == {"step": 1}


def test_the_tree_is_filtered_and_the_link_keeps_the_chosen_key(visitor, saved):
    visitor.open("checkpoint", name=saved)
    layers = [str(i) for i in range(12)]
    expect(keys(visitor)).to_have_text(
        ["model", "layers", *layers, "head", "config.json", "report.html", "step"]
    )
    visitor.find("searchbox", "Filter keys").fill("layers.1*UP")
    filtered = ["model.layers", "1.up", "10.up", "11.up"]
    expect(keys(visitor)).to_have_text(filtered)
    expect(visitor.page.get_by_role("status").first).to_have_text("3 of 28 keys")
    keys(visitor).nth(2).click()

    visitor.page.reload()
    expect(keys(visitor)).to_have_text(filtered)
    expect(visitor.page.get_by_role("treeitem", selected=True)).to_contain_text("10.up")
    expect(chosen(visitor).get_by_role("heading")).to_have_text("model.layers.10.up")
    expect(visitor.fact("Shape")).to_have_text("[2, 3]")


def test_the_keyboard_works_the_tree_and_the_tabs(visitor, saved):
    tree = visitor.open("checkpoint", name=saved).find("tree", "Keys")

    def active():
        return tree.locator(f"#{tree.get_attribute('aria-activedescendant')}")

    visitor.tab_to(tree)
    visitor.press("ArrowRight", "ArrowRight", "ArrowDown", "ArrowRight", "ArrowRight", "Enter")
    expect(chosen(visitor).get_by_role("heading")).to_have_text("model.layers.1.down")
    expect(active()).to_have_attribute("aria-level", "4")
    visitor.press("ArrowLeft", "ArrowLeft")
    expect(active()).to_have_attribute("aria-expanded", "false")
    visitor.press("Home", "Space", "End")
    expect(keys(visitor)).to_have_text(["model", "config.json", "report.html", "step"])
    expect(active()).to_have_attribute("aria-posinset", "4")

    visitor.press("Shift+Tab", "Shift+Tab", "ArrowRight", "Tab", "Enter")
    expect(visitor.find("tabpanel", "Statistics")).to_contain_text("No NaNs or infinities")


def test_shards_are_drawn_where_they_lie(visitor, store, name):
    def save(rank):
        row, column = divmod(rank, 2)
        block = shardkeep.Shard(torch.rand(1, 3, 4), [1, 6, 8], [0, 3 * row, 4 * column])
        store.save(name, {"w": block}, rank=rank, world_size=4, job_id="job")

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(save, range(4)))
    visitor.open("checkpoint", name=name, key="w")
    expect(chosen(visitor)).to_contain_text("4 shards from 4 ranks · dim 1 (6) down · dim 2 (8)")
    expect(visitor.rows("Shards").filter(has_text="rank 2")).to_contain_text("[0:1, 3:6, 0:4]")
    picture = visitor.find("img", "Shards, by rank")
    a, b, c, d = (picture.get_by_text(f"rank {it}").bounding_box() for it in range(4))
    assert a["y"] == b["y"] < c["y"] == d["y"]
    assert max(a["x"], c["x"]) + a["width"] < min(b["x"], d["x"])


def test_every_kind_of_entry_is_described(visitor, store, name):
    tied = torch.rand(3)

    def save(rank):
        state = {"a": tied, "b": tied, "scalar": torch.tensor(1.0), "empty": torch.ones(0, 2)}
        state |= {"rng": shardkeep.PerRank(torch.ones(rank + 1)), "value": "text"}
        store.save(name, state, rank=rank, world_size=2, job_id="job")

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(save, range(2)))
    visitor.open("checkpoint", name=name)
    for key, text in {
        "b": "Tied toa",
        "scalar": "1 shard from 1 rank",
        "empty": "It has no elements.",
        "value": "Typevalue",
        "rng": "1float32 [2]8 B",
    }.items():
        keys(visitor).get_by_text(key, exact=True).click()
        expect(chosen(visitor)).to_contain_text(text)
    visitor.find("button", "Compute statistics").click()
    expect(visitor.rows("Statistics")).to_have_count(2)
    keys(visitor).get_by_text("b", exact=True).click()
    visitor.find("button", "Compute statistics").click()
    expect(visitor.fact("NaNs")).to_have_text("0")
    expect(visitor.find("img", "Shards, by rank")).to_be_visible()


def test_statistics_wait_to_be_asked_for_and_put_nans_first(visitor, store, name):
    broken = torch.tensor([1, 3, math.nan, math.nan, math.inf])
    store.save(name, {"fine": torch.ones(3), "wrecked": broken})
    visitor.open("checkpoint", name=name, key="wrecked").find("tab", "Statistics").click()
    expect(visitor.find("button", "Check every tensor")).to_be_visible()
    assert calls(visitor, "stats", "diff") == []

    visitor.find("button", "Check every tensor").click()
    expect(visitor.main).to_contain_text("NaNs or infinities in 1 of 2 tensors.")
    first = visitor.rows("Statistics").first.get_by_role("cell")
    expect(first).to_have_text(["wrecked", "1", "3", "2", "2", "1"])
    visitor.find("searchbox", "Filter tensors").fill("fine")
    expect(first).to_have_text(["fine", "1", "1", "1", "0", "0"])

    visitor.find("tab", "Keys").click()
    visitor.find("button", "Compute statistics").click()
    expect(visitor.fact("NaNs")).to_have_text("2")


def test_slow_work_can_be_cancelled(visitor, saved):
    held = []
    visitor.page.route("**/-/api/stats?*", lambda route: held.append(route))
    visitor.open("checkpoint", name=saved, tab="statistics")
    visitor.find("button", "Check every tensor").click()
    with visitor.page.expect_event("requestfailed", lambda it: "/stats?" in it.url):
        visitor.find("button", "Cancel").click()
    expect(visitor.main).not_to_contain_text("Reading")
    expect(visitor.main.get_by_role("alert")).to_have_count(0)
    for route in held:
        route.abort()


def test_an_overwrite_is_not_mixed_into_an_open_view(visitor, store, saved):
    visitor.open("checkpoint", name=saved, tab="statistics")
    expect(visitor.fact("Step")).to_have_text("1")
    store.save(saved, {"other": torch.ones(1)}, overwrite=True)
    visitor.find("button", "Check every tensor").click()
    expect(visitor.main.get_by_role("alert")).to_contain_text("overwritten")


def test_a_diff_offers_the_checkpoint_before_and_has_a_link(visitor, store, run):
    before = {key: torch.ones(2) for key in ("same", "moved", "gone", "grown", "cast")}
    after = {"same": torch.ones(2), "moved": torch.ones(2) + 0.25, "new": 1}
    after |= {"grown": torch.ones(3), "cast": torch.ones(2).half()}
    store.save(f"{run}/a", before)
    store.save(f"{run}/b", after)
    visitor.open("checkpoint", name=f"{run}/b").find("tab", "Compare").click()
    other = visitor.page.get_by_label("Checkpoint to compare with")
    expect(other).to_have_value(f"{run}/a")
    assert calls(visitor, "diff") == []

    visitor.find("checkbox", "Measure each difference").check()
    visitor.find("button", "Compare").click()
    visitor.page.reload()
    rows = visitor.rows("Differences")
    expect(rows.locator("td:first-child")).to_have_text(
        ["retypedcast", "removedgone", "reshapedgrown", "changedmoved", "addednew"]
    )
    expect(rows.nth(2)).to_contain_text("float32 [2] → float32 [3]")
    expect(rows.nth(3)).to_contain_text("0.25")
    expect(visitor.main).to_contain_text("1 identical")

    other.fill(f"{run}/absent")
    visitor.press("Enter")
    expect(visitor.main.get_by_role("alert")).to_contain_text(f"{run}/absent")


def test_files_download_and_attached_html_is_never_a_page(visitor, run, saved):
    visitor.open("checkpoint", name=saved, tab="download")
    expect(visitor.main).to_contain_text(f"HF_ENDPOINT={visitor.origin}")
    expect(visitor.main).to_contain_text(f"hf download {run} --revision step-1")
    tensors = safetensors.torch.load_file(visitor.download("model.safetensors").path())
    torch.testing.assert_close(tensors, weights(), rtol=0, atol=0)

    url = visitor.find("link", "report.html").get_attribute("href")
    with visitor.page.expect_download() as started:
        visitor.page.evaluate("url => { location.href = url }", url)
    assert started.value.suggested_filename == "report.html"
    assert started.value.path().read_bytes() == HTML
    expect(visitor.page).to_have_title(f"{saved} · Shardkeep")


@pytest.mark.parametrize("text", [HOSTILE, "__proto__"], ids=["markup", "prototype"])
def test_hostile_names_stay_text_and_fit_a_phone(visit, server, store, run, text):
    shown = text.replace("\u202e", "\\u202e")
    hostile_run, name = f"{run}/{text}", f"{run}/{text}/{text}"
    store.save(f"{hostile_run}/base", {"x": 1})
    store.save(name, {text: torch.ones(2)}, labels={text: 7, "note": text})
    store.tag(name, f"{text}!")
    store.set_retention(hostile_run, keep_last=2, keep_best=1, best_label=text)
    visitor = visit(server, viewport=PHONE, color_scheme="dark").open(filter=run)

    def expect_harmless(locator, wanted):
        expect(locator).to_contain_text(wanted)
        assert "\u202e" not in visitor.main.text_content()
        assert visitor.main.locator("img, b").count() == 0
        assert not visitor.scrolls_sideways()

    expect_harmless(visitor.rows("Runs"), f"{shown}!")
    visitor.find("link", f"{run}/{shown}").click()
    expect_harmless(visitor.find("region", "Plot"), f"7 at {shown}")
    visitor.rows("Checkpoints").get_by_role("link").first.click()
    keys(visitor).get_by_text(shown).click()
    visitor.page.reload()
    visitor.find("button", "Compute statistics").click()
    expect_harmless(visitor.fact("Mean"), "1")
    expect_harmless(visitor.fact("Labels"), f"note {shown}")
    line = visitor.find("group", "Python that loads it").locator("code").text_content()
    assert ast.literal_eval(ast.parse(line, mode="eval").body.args[0]) == name

    visitor.find("tab", "Compare").click()
    visitor.page.get_by_label("Checkpoint to compare with").fill(f"{hostile_run}/base")
    visitor.press("Enter")
    expect_harmless(visitor.find("table", "Differences"), f"added{shown}")
    visitor.find("tab", "Download").click()
    expect_harmless(visitor.find("table", "Files"), "model.safetensors")
    assert list(safetensors.torch.load_file(visitor.download("model.safetensors").path())) == [text]
