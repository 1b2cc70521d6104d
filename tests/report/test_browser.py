import pytest

from tests.report.filled import CLIPS, fill, marked
from tunebook.report import write_report

pytestmark = pytest.mark.slow

NAME = "<i>run & \"1'"


@pytest.fixture(scope="module")
def opened(browser, tmp_path_factory):
    """The page, what it asked for, and what the browser complained of."""
    path = write_report(fill(tmp_path_factory.mktemp("report") / NAME))
    page, requests, complaints = browser.new_page(), [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("console", lambda message: complaints.append(message.text))
    page.goto(path.as_uri())
    return page, requests, complaints


def test_users_text_stays_text(opened):
    page = opened[0]
    text = page.text_content("body")
    places = "reason table column row footnote id transcript origin heard remark bars bar method source dropped"
    for place in [*places.split(), "finding", "speaker", "path", "error", "setting"]:
        assert marked(place) in text, place
    assert page.locator("script, img, b, [onerror]").count() == 0
    assert page.title() == f"{NAME}: better than the base"
    assert page.text_content("#verdict") == f"Better than the base: {marked('reason')}."
    assert page.locator("#scores td").all_inner_texts() == [
        "25.0%\n12.5% to 50.0%",
        "–",
        "4.0%",
        "0.812\n0.800 to 0.900",
    ]


def test_the_players_hold_the_sound(opened):
    heard = opened[0].evaluate(
        """() => Promise.all([...document.querySelectorAll("audio")].map(async player => {
            if (!player.readyState) await new Promise(done => { player.onloadedmetadata = player.onerror = done });
            const bytes = Uint8Array.from(atob(player.src.split(",")[1]), letter => letter.charCodeAt(0));
            const sound = await new OfflineAudioContext(1, 1, 24000).decodeAudioData(bytes.buffer);
            const samples = sound.getChannelData(0);
            const rises = samples.filter((value, at) => value >= 0.1 && samples[at - 1] < 0.1).length;
            return [player.duration, sound.duration, rises / sound.duration];
        }))"""
    )
    for (shown, decoded, pitch), (_, seconds) in zip(heard, CLIPS.values(), strict=True):
        assert (shown, decoded) == pytest.approx((seconds, seconds), abs=0.1)
        assert pitch == pytest.approx(440, rel=0.05)


def test_it_fits_a_phone_in_light_and_dark(opened):
    page, backgrounds = opened[0], []
    page.set_viewport_size({"width": 360, "height": 740})
    for scheme in "light", "dark":
        page.emulate_media(color_scheme=scheme)
        backgrounds.append(page.evaluate("getComputedStyle(document.body).backgroundColor"))
        assert page.evaluate("document.documentElement.scrollWidth") <= 360
    assert backgrounds == ["rgb(246, 247, 249)", "rgb(18, 21, 26)"]


def test_nothing_leaves_the_page_and_no_script_can_run(opened):
    page, requests, complaints = opened
    assert [url for url in requests if not url.startswith("data:")] == [page.url]
    assert complaints == []
    page.evaluate("document.body.append(Object.assign(document.createElement('script'), {text: 'window.ran = 1'}))")
    assert page.evaluate("window.ran") is None
