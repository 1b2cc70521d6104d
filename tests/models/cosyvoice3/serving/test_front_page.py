"""The front page, in Chromium."""

import pytest
from playwright.sync_api import expect

from tests.models.cosyvoice3.serving.calls import SENTENCE, say, wait_for_requests

pytestmark = pytest.mark.slow

MARKUP = "<img src=x onerror=alert(1)>"


@pytest.fixture
def page(browser):
    with browser.new_context() as context:
        context.set_default_timeout(60_000)
        expect.set_options(timeout=60_000)
        yield context.new_page()


def visit(page, client):
    page.goto(url := str(client.base_url.join("/")))
    return url


def test_a_person_types_chooses_listens_and_downloads(page, client, voices):
    requests, complaints = [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("console", lambda message: complaints.append(message.text))
    url = visit(page, client)
    expect(page.get_by_label("Voice").locator("option")).to_have_text([*voices])
    page.get_by_label("Voice").select_option("小雨")
    page.get_by_label("Format").select_option("wav")
    page.get_by_label("Speed").fill("1.5")
    page.get_by_label("Seed").fill("7")
    page.get_by_label("Instruction").fill("Whisper.")
    page.get_by_label("Text").fill("Good night.")
    page.keyboard.press("Control+Enter")
    with page.expect_download() as download:
        page.get_by_role("link", name="Download").click()
    fields = {"voice": "小雨", "speed": 1.5, "seed": 7, "instructions": "Whisper.", "stream": False}
    assert download.value.path().read_bytes() == say(client, "Good night.", response_format="wav", **fields)
    assert download.value.suggested_filename == "Good-night.wav"
    expect(page.locator("audio")).to_have_js_property("ended", True)
    assert page.evaluate("player.duration") == pytest.approx(
        len(say(client, "Good night.", **fields)) / 48000, abs=0.01
    )
    assert [one for one in requests if not one.removeprefix("blob:").startswith((url, "data:"))] == []
    assert complaints == []


def test_text_stays_text_in_any_script_and_fits_a_phone(page, client):
    page.set_viewport_size({"width": 340, "height": 740})
    visit(page, client)
    for text, direction in (MARKUP, "ltr"), ("مرحبا", "rtl"), ("你好", "ltr"):
        page.get_by_label("Text").fill(text)
        page.get_by_role("button", name="Speak").click()
        expect(page.locator("#spoken")).to_have_text(text)
        for part in "#text", "#spoken":
            expect(page.locator(part)).to_have_css("direction", direction)
        assert page.locator("img, b").count() == 0
        assert page.evaluate("document.documentElement.scrollWidth") <= 340
    page.get_by_label("Text").fill("a" * 4097)
    page.get_by_role("button", name="Speak").click()
    expect(page.get_by_role("status")).to_contain_text("at most 4096 characters")


def test_it_asks_for_the_key_and_stop_hangs_up(steps, page, serve):
    client, steps.hold_from = serve(api_key="secret"), 0
    visit(page, client)
    for key, status in ("wrong", "Error: the API key is missing or wrong"), ("secret", ""):
        page.get_by_label("API key").fill(key)
        page.keyboard.press("Enter")
        expect(page.get_by_role("status")).to_have_text(status)
    expect(page.get_by_label("API key")).to_be_hidden()
    page.get_by_label("Text").fill(SENTENCE)
    page.get_by_role("button", name="Speak").click()
    wait_for_requests(client, 1)
    page.get_by_role("button", name="Stop").click()
    wait_for_requests(client, 0)
    expect(page.get_by_role("status")).to_have_text("Stopped.")
    expect(page.get_by_role("button", name="Speak")).to_be_enabled()
