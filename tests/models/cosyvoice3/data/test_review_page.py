import contextlib
import io
import itertools
import re
import subprocess
import sys
import threading

import httpx2
import pytest
import soundfile
from playwright.sync_api import expect
from starlette.responses import HTMLResponse

from tests.models.cosyvoice3.data.reviewing import client, outcome, reviewing, rows
from tests.servers import running
from tunebook.models.cosyvoice3.data import store

pytestmark = pytest.mark.slow

MARKUP = '<img src=x onerror="window.ran=1"> </textarea><script>window.ran=1</script> &amp;'
CHINESE, ARABIC = "今天有雾，船不出港。", "مرحبا بالعالم، كيف حالك؟"


@pytest.fixture
def opened(browser):
    with contextlib.ExitStack() as stack:

        def open_page(root, voice=None):
            url = str(stack.enter_context(reviewing(root, voice)).base_url)
            page = stack.enter_context(browser.new_context(viewport={"width": 360, "height": 740})).new_page()
            page.asked, page.errors = [], []
            page.on("request", lambda request: page.asked.append(request.url))
            page.on("pageerror", page.errors.append)
            page.goto(url)
            expect(page.locator("article").first).to_be_focused()
            return page

        yield open_page


def card(page, name):
    return page.get_by_role("article", name=name, exact=True)


def test_a_whole_review_from_the_keyboard(opened, make_clips, prepare):
    clips = make_clips(count=0)
    for number in range(21):
        clips.add(f"{number}.wav", f"Clip {number:02}", speaker="Bob" if number == 20 else "Ann")
    clips.add("short.wav", "Brief", seconds=0.9, speaker="Ann")
    page = opened(root := prepare(clips.root))
    names, press = page.locator(".name").all_inner_texts(), page.keyboard.press
    assert (names[0], len(names)) == ("short.wav", 20)
    expect(card(page, "short.wav")).to_contain_text("too_short: --data.min-seconds is 1")

    press("Enter")
    expect(card(page, names[1])).to_be_focused()
    expect(card(page, "short.wav").locator(".status")).to_have_text("Dropped")  # still by the filter alone
    press("ArrowUp")
    press("d")
    expect(card(page, "short.wav")).to_contain_text("Restored")
    press("Enter")
    expect(card(page, names[1])).to_be_focused()
    page.wait_for_function("() => document.activeElement.querySelector('audio').currentTime > 0")
    assert page.evaluate("document.activeElement.querySelector('audio').duration") == 1.5
    press("e")
    page.keyboard.type(", said ")
    expect(card(page, names[1]).locator(".saved")).to_have_text("Saved")  # in a pause, with no key for it
    assert rows(root / "metadata.csv")[1]["text"].endswith(", said")
    page.keyboard.type("Ed 2")
    card(page, names[1]).locator("textarea").dispatch_event("keydown", {"key": "Enter", "isComposing": True})
    press("Enter")
    expect(card(page, names[2])).to_be_focused()
    for key in "d", "ArrowDown", "2", "ArrowDown", "s", *"Cy", "Enter", *["ArrowDown"] * 16:
        press(key)
    expect(page.locator("#count")).to_have_text("18–19 of 19")  # three are reviewed
    expect(page.locator("article").first).to_be_focused()
    for key in "/", *"brief":
        press(key)
    expect(page.locator("#count")).to_have_text("No clips")

    assert [(row["id"], row["review"], row["speaker"]) for row in rows(root / "metadata.csv")] == [
        *zip(names, ["keep", "checked", "drop", "", ""], ["", "", "", "Bob", "Cy"], strict=False)
    ]
    kept, dropped = outcome(prepare(clips.root))
    assert kept[names[1]] == clips.rows[names[1]]["text"] + ", said Ed 2"
    assert ("short.wav" in kept, dropped) == (True, {names[2]: "dropped_in_review"})
    assert page.errors == []


def test_a_key_makes_a_speaker_the_voice(opened, tmp_path):
    home, speakers = tmp_path / "set/recordings/talk", ("speaker-1", "speaker-2", "speaker-1")
    home.mkdir(parents=True)
    store.write_manifest(tmp_path / "set", {"unfinished": True})
    lines = (f"{number}.flac,Words,{speaker}\n" for number, speaker in enumerate(speakers))
    (home / "metadata.csv").write_text("file_name,text,speaker\n" + "".join(lines))
    page = opened(tmp_path / "set", "Ann")
    page.keyboard.press("v")
    expect(page.locator("#numbered")).to_contain_text("Ann (the voice)")
    expect(card(page, "1.flac")).to_contain_text("other_speaker")
    assert [row["speaker"] for row in rows(home / "metadata.csv")] == ["Ann", "speaker-2", "Ann"]


def test_any_text_stays_text_and_fits_a_phone(opened, make_clips, prepare):
    clips, texts = make_clips(count=0), {"<b>&#1.wav": MARKUP, "中.wav": CHINESE, "ar.wav": ARABIC, "w.wav": "w" * 150}
    for name, text in texts.items():
        clips.add(name, text, speaker=text)
    page = opened(prepare(clips.root))
    for name, text in texts.items():
        expect(card(page, name).locator("textarea")).to_have_value(text)
    expect(card(page, "ar.wav").locator("textarea")).to_have_css("direction", "rtl")
    card(page, "<b>&#1.wav").press("Space")
    page.wait_for_function("() => document.activeElement.querySelector('audio').currentTime > 0")
    assert page.locator("main :is(img, b, script)").count() == 0
    assert page.evaluate("window.ran") is None
    backgrounds = set()
    for scheme in "light", "dark":
        page.emulate_media(color_scheme=scheme)
        backgrounds.add(page.evaluate("getComputedStyle(document.body).backgroundColor"))
        assert page.evaluate("document.documentElement.scrollWidth") <= 360
    assert len(backgrounds) == 2
    assert [url for url in page.asked if not url.startswith((page.url, "data:"))] == page.errors == []


def test_typing_is_not_lost_to_a_conflict_or_an_outage_and_other_sites_get_nothing(opened, clips, prepare):
    page = opened(root := prepare(clips.root))
    table, first, second = root / "metadata.csv", card(page, "0.wav"), card(page, "1.wav")
    table.write_text("id;text\n0.wav;From a spreadsheet\n")
    first.locator("textarea").fill("From the page")
    expect(first.locator(".error")).to_contain_text("You typed: From the page")
    expect(first.locator("textarea")).to_have_value("From a spreadsheet")

    page.route("**/edit", lambda route: route.abort())
    second.locator("textarea").fill("While it was away")
    expect(second.locator(".error")).to_contain_text("does not answer")
    page.select_option("#view", "all")
    expect(page.locator("#error")).to_contain_text("not saved")
    page.unroute("**/edit")
    expect(second.locator(".saved")).to_have_text("Saved")
    assert [row["text"] for row in rows(table, delimiter=";")] == ["From a spreadsheet", "While it was away"]

    table.write_text("id;text\n0.wav;Saved again\n")  # by the spreadsheet, which never saw the second row
    page.evaluate("dispatchEvent(new Event('focus'))")
    expect(page.locator("#undone")).to_contain_text("has undone 1 of your edits")
    page.get_by_role("button", name="Apply them again").click()
    expect(page.locator("#undone")).to_be_hidden()
    assert [row["text"] for row in rows(table, delimiter=";")] == ["Saved again", "While it was away"]

    url, before = page.url, table.read_bytes()
    with running(HTMLResponse("<h1>Another site</h1>")) as other:
        page.goto(other)
        gains = page.evaluate(
            """url => {
                const body = JSON.stringify({key: "voice/2.wav", changes: {review: "drop"}, was: {review: ""}});
                const post = options => fetch(url + "edit", {method: "POST", body, ...options});
                const tries = [
                    fetch(url + "clips"),
                    post({headers: {"Content-Type": "application/json"}}),
                    post({mode: "no-cors"}),
                    new Promise((heard, refused) => Object.assign(
                        new Audio(url + "audio?key=voice/2.wav"), {onloadedmetadata: heard, onerror: refused})),
                ];
                return Promise.allSettled(tries).then(results => results.map(result => result.status));
            }""",
            url,
        )
        page.goto("about:blank")
    assert (gains, table.read_bytes()) == (["rejected"] * 4, before)
    with client(url) as own:
        assert soundfile.info(io.BytesIO(own.get("/audio?key=voice/2.wav").content)).duration == 1.5


@pytest.mark.launch
def test_a_kill_loses_no_edit_that_was_answered(clips, prepare):
    root = prepare(clips.root)
    command = sys.executable, "-m", "tunebook", "cosyvoice3", "review", root, "--port", "0"
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            with client(re.search(r"http://\S+", server.stdout.readline())[0]) as page:
                page.saves("0.wav", review="drop")
                clip = page.saves("1.wav", text="Take 0")
                threading.Timer(0.3, server.kill).start()
                with pytest.raises(httpx2.TransportError):
                    for number in itertools.count(1):
                        clip = page.saves(clip, text=f"Take {number}")
        finally:
            server.kill()
    with reviewing(root) as page:
        assert page.clips()["1.wav"]["text"] in (f"Take {number - 1}", f"Take {number}")
        assert page.saves("0.wav", speaker="Ann")["review"] == "drop"
