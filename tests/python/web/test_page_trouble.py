"""What the page says without the right to read, or with nothing to show."""

import pytest
import torch
from playwright.sync_api import expect

import shardkeep
from token_files import line

pytest_plugins = ["page_fixtures"]

READER = "sk-reader;%="


@pytest.fixture
def guarded(start_server, tmp_path):
    grants = {"owner": "admin *", READER: "read open", "stranger": "read elsewhere"}
    (tmp_path / "tokens").write_text("".join(line(*it) for it in grants.items()))
    server = start_server("--token-file", tmp_path / "tokens")
    with shardkeep.connect(server.address, token="owner") as store:
        for run in "open", "secret":
            store.save(f"{run}/step-1", {"w": torch.ones(2)}, files={"config.json": b"{}"})
    return server


def expect_title(visitor, text):
    expect(visitor.main.get_by_role("heading", level=1)).to_have_text(text)


def test_a_token_is_asked_for_and_shows_only_what_it_may_read(visit, guarded):
    visitor = visit(guarded).open()
    expect_title(visitor, "This store needs a token")
    visitor.use_token("mistyped")
    expect_title(visitor, "The server does not know this token")
    visitor.use_token(f" {READER} ")
    expect(visitor.rows("Runs").locator("td:first-child")).to_have_text(["open"])

    for view, name in ("run", "secret"), ("checkpoint", "secret/step-1"):
        visitor.open(view, name=name).page.reload()
        expect_title(visitor, "This token may not read that")
    visitor.use_token("owner")
    expect_title(visitor, "step-1")

    visitor.find("button", "Token").click()
    visitor.find("button", "Forget token").click()
    expect_title(visitor, "This store needs a token")
    visitor.open().use_token("stranger")
    expect_title(visitor, "No runs that this token may read")


def test_a_download_carries_the_token_in_a_cookie_for_its_path_alone(visit, guarded):
    visitor = visit(guarded).open("checkpoint", name="open/step-1", tab="download")
    visitor.use_token(READER)
    path = visitor.find("link", "config.json").get_attribute("href")
    assert visitor.context.cookies() == []
    assert visitor.download("config.json").path().read_bytes() == b"{}"
    (cookie,) = visitor.context.cookies()
    assert (cookie["path"], cookie["sameSite"]) == (path, "Strict")
    assert visitor.page.evaluate("localStorage.length") == 0
    assert [url for url in [visitor.page.url, *visitor.requests] if "sk-reader" in url] == []


def test_a_revoked_token_loses_the_open_view(visit, guarded, tmp_path):
    visitor = visit(guarded).open("run", name="open")
    visitor.use_token(READER)
    expect_title(visitor, "open")
    (tmp_path / "tokens").write_text(line("owner", "admin *"))
    expect_title(visitor, "The server does not know this token")


def test_an_empty_store_says_how_to_fill_it(visit, own_server):
    visitor = visit(own_server).open()
    expect_title(visitor, "No checkpoints yet")
    code = visitor.find("group", "Python that saves").locator("code").text_content()
    exec(code, {"state": {"w": torch.ones(2)}})
    expect(visitor.rows("Runs")).to_contain_text(["llama"])
    expect_title(visitor, "Runs")


def test_it_says_that_the_server_is_down_and_recovers_by_itself(visit, own_server):
    with shardkeep.connect(own_server.address) as store:
        store.save("llama/step-1", {"x": 1})
    visitor = visit(own_server).open()
    expect(visitor.rows("Runs")).to_contain_text(["llama"])
    own_server.kill()
    banner = visitor.page.locator("#alerts")
    expect(banner).to_contain_text("The server is not answering, so this may be out of date")
    visitor.find("link", "llama").click()
    expect_title(visitor, "The server is not answering")
    expect(visitor.main).to_contain_text("Check that “shardkeep-server” is running")

    own_server.start()
    expect(visitor.rows("Checkpoints")).to_contain_text(["step-1"])
    expect(banner).to_be_empty()
    visitor.gateway.stop()
    expect(banner).to_contain_text("The gateway is not answering")


def test_a_link_to_nothing_leads_back_to_the_runs(visitor, run):
    visitor.open("checkpoint", name=f"{run}/step-9")
    expect_title(visitor, "Not found")
    expect(visitor.main).to_contain_text(run)
    visitor.open("run", name=run)
    expect(visitor.main).to_contain_text("This run has no checkpoints.")
    visitor.page.goto(f"{visitor.origin}/#/constructor?%")
    expect_title(visitor, "Not found")
    expect(visitor.find("link", "See all runs")).to_have_attribute("href", "#/")
