import json
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pytest
import soundfile
from scipy.signal import resample_poly

from tests.models.cosyvoice3.voice.test_voice import SILENT, voice
from tests.ranks import ROOT, train
from tunebook.audio import quality
from tunebook.audio.quality import measure
from tunebook.config.parse import parse_config
from tunebook.errors import UserError
from tunebook.models.cosyvoice3 import PRESETS, load_data
from tunebook.models.cosyvoice3.constants import DEMO
from tunebook.models.cosyvoice3.data import store
from tunebook.models.cosyvoice3.data.quality import HARD, below_limits
from tunebook.models.cosyvoice3.data.report import summarize
from tunebook.models.cosyvoice3.export.voices import _choose_voices
from tunebook.models.cosyvoice3.locate import open_folder
from tunebook.utils.files import digest

pytestmark = pytest.mark.slow

FLOW = "--model.train-module", "flow"
NO_SPLIT = "--data.validation-fraction", 0


def with_noise(wave, decibels):
    return (wave + np.random.default_rng(len(wave)).normal(0, wave.std() / 10 ** (decibels / 20), len(wave))) / 2


def by_telephone(wave):
    return resample_poly(resample_poly(wave, 1, 2), 2, 1) / 2


FLAWS = {
    "noisy": lambda wave: with_noise(wave, 10),
    "very_noisy": lambda wave: with_noise(wave, -10),
    "narrow_band": by_telephone,
    "quiet": lambda wave: wave / 20,
    "very_quiet": lambda wave: wave / 200,
}


@pytest.fixture(scope="module")
def recorded(prompts_en, tmp_path_factory):
    """Corpora of one real voice. In `mixed`, each flawed clip is named after its flaw."""
    root = tmp_path_factory.mktemp("quality")
    paths = (path for path in sorted(prompts_en.glob("audio/*.flac")) if 3 < soundfile.info(path).duration < 4)
    corpora = {
        "mixed": {f"clean{number}": lambda wave: wave for number in range(7)} | FLAWS,
        "poor": {f"poor{number}": lambda wave: by_telephone(with_noise(wave, 8)) for number in range(4)},
    }
    for corpus, clips in corpora.items():
        (root / corpus).mkdir()
        for (name, change), path in zip(clips.items(), paths, strict=False):
            soundfile.write(root / corpus / f"{name}.wav", change(soundfile.read(path)[0]), 16000)
            (root / corpus / f"{name}.txt").write_text(f"This is the clip that is called {name}.")
    return root


@pytest.fixture
def run(recorded, monkeypatch):
    def run(path, *flags):
        flags = "--model.path", DEMO, "--data.path", recorded / path, "--data.cache-dir", recorded / "cache", *flags
        config = parse_config(PRESETS, list(map(str, flags)))
        data = load_data(config, open_folder(DEMO))
        [source], [samples] = data.report["sources"], data.train.values()
        return SimpleNamespace(
            source=source,
            dropped={
                reason: [name.removesuffix(".wav") for name in ids] for reason, ids in data.report["dropped"].items()
            },
            trained={clip.id.removesuffix(".wav"): clip for clip in samples.utterances},
            summary=summarize(data.report, config.data),
            voices=lambda: list(_choose_voices(data.train, config.export, None).values()),
            clips=store.map_table(samples.utterances.file),
        )

    monkeypatch.setattr(quality, "measure", measure)
    return run


def test_the_lm_loses_the_worst_clips_and_the_flow_every_flawed_one(run):
    lm, flow = run("mixed", *NO_SPLIT), run("mixed", *NO_SPLIT, *FLOW)
    assert lm.dropped == {reason: [reason] for reason in ("very_noisy", "very_quiet")}
    assert "note: 1 clip with music or noise (by default the flow does not train on them): noisy" in lm.summary
    assert flow.dropped == {reason: [reason] for reason in FLAWS}
    assert set(flow.trained) == {f"clean{number}" for number in range(7)}
    assert flow.source["quality"]["background"] > 3.3


def test_the_flow_holds_out_what_the_lm_does(run):
    lm, flow = (run("mixed", "--data.validation-fraction", 0.3, *flags) for flags in ((), FLOW))
    assert flow.source["test_ids"] == lm.source["test_ids"] != []
    assert set(flow.source["validation_ids"]) <= set(lm.source["validation_ids"])
    assert set(flow.trained) < set(lm.trained)


def test_both_runs_store_one_voice_with_one_of_the_cleanest_clips(run):
    lm = run("mixed", *NO_SPLIT)
    [first], [second] = lm.voices(), run("mixed", *NO_SPLIT, *FLOW).voices()
    assert np.array_equal(first.speaker, second.speaker)
    assert first.prompt == second.prompt
    [chosen] = (name for name, clip in lm.trained.items() if first.prompt == (*clip.instruct, *clip.text))
    ranked = [name.removesuffix(".wav") for name in lm.clips.sort_by([("overall", "descending")])["id"].to_pylist()]
    assert chosen in [name for name in ranked if name.startswith("clean")][:2]


def test_a_source_that_is_poor_throughout_trains_and_is_told_so(run):
    flow = run("poor", *NO_SPLIT, *FLOW)
    assert len(flow.trained) >= 3  # one of the four may be much worse than the others
    assert " clips with music or noise, like most of this source" in flow.summary
    assert " clips with no sound above 6 kHz, like most of this source, so the voice may sound muffled" in flow.summary
    with pytest.raises(UserError, match=r"left for the flow: lower --flow\.min-background"):
        run("poor", *FLOW, "--flow.min-background", 3.1)


def test_given_limits_replace_the_defaults(run):
    flags = "--data.min-background", 0, "--data.min-loudness", -70, "--flow.min-background", 0
    assert run("mixed", *NO_SPLIT, *FLOW, *flags, "--flow.min-bandwidth", 3000).dropped == {
        "quiet": ["quiet", "very_quiet"]
    }


def test_without_the_check_nothing_is_measured_and_its_limits_are_refused(run, monkeypatch):
    monkeypatch.setattr(quality, "measure", None)
    unchecked = run("mixed", *FLOW, "--data.no-check-quality")
    assert (unchecked.dropped, unchecked.source["quality"], unchecked.clips["overall"].null_count) == ({}, None, 12)
    for limit in "--data.min-background", "--flow.min-bandwidth":
        with pytest.raises(UserError, match=f"{limit} has no effect with --data.no-check-quality"):
            run("mixed", *FLOW, "--data.no-check-quality", limit, 3)


def test_a_released_set_loses_no_clip_and_refuses_a_limit(run):
    released = ROOT / "tests/stored/1/prepared"
    assert run(released).source["kept"] == json.loads((released / "data_report.json").read_text())["kept"]
    with pytest.raises(UserError, match=r"has no quality scores for --data\.min-loudness"):
        run(released, "--data.min-loudness", -40)


def test_the_defaults_keep_the_better_clips_of_any_source_and_those_that_a_user_kept():
    rng = np.random.default_rng(0)
    for size in range(1, 40):
        values = {
            limit.column: rng.uniform(-2, 1) * abs(limit.usual) + rng.normal(0, limit.margin, size)
            for limit in HARD.values()
        }
        review = rng.choice(["keep", "checked"], size)
        clips = pa.table({**values, "review": review, "problem": pa.nulls(size)})
        for reason, failed in below_limits(clips, HARD).items():
            own = values[HARD[reason].column]
            assert not failed[(own >= np.quantile(own, HARD[reason].quantile)) | (review == "keep")].any()


@pytest.mark.launch
def test_a_run_from_before_the_check_resumes_with_all_its_clips(recorded, tmp_path):
    flags = "--preset", "demo", "--data.path", recorded / "mixed", "--data.cache-dir", recorded / "cache", *SILENT
    train(tmp_path, *flags, "--training.steps", 1, "--data.no-check-quality")
    for file in tmp_path.glob("**/config.yaml"):
        file.write_text(file.read_text().replace("  check_quality: false\n", ""))
    manifest = json.loads((file := tmp_path / "checkpoint-1/checkpoint.json").read_text())
    manifest["files"]["config.yaml"] = digest(file.with_name("config.yaml"))
    file.write_text(json.dumps(manifest))
    resumed = train(tmp_path, *flags, "--training.steps", 2, env={"MEASURE_QUALITY": "1"})
    assert resumed.run["resumed_from_step"] == 1
    assert json.loads((tmp_path / "data_report.json").read_text())["kept"] == 12


@pytest.mark.launch
def test_a_voice_that_was_stopped_in_the_flow_goes_on_with_its_clean_clips(recorded, tmp_path):
    flags = recorded / "mixed", "--data.cache-dir", recorded / "cache", *SILENT
    voice(tmp_path, *flags, status=130, FAULT="interrupt in the flow", MEASURE_QUALITY="1")
    assert "starts anew" not in voice(tmp_path, *flags, MEASURE_QUALITY="1").output
    lm, flow = (json.loads((folder / "data_report.json").read_text()) for folder in (tmp_path, tmp_path / "flow"))
    assert flow["train"] < lm["train"]
