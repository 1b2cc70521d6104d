"""Subtitles as they are found in the wild: what they say, and that each clip cut at them says just that."""

import itertools
import random
import re
import shutil

import numpy as np
import pysubs2
import pytest
import soundfile

from tunebook.audio import decode, slicing, transcribe
from tunebook.audio.clip import AudioRef
from tunebook.audio.corpora import read_corpus
from tunebook.audio.corpora.subtitles import read_tracks
from tunebook.audio.corpus_config import CorpusConfig
from tunebook.errors import UserError

RATE, WORD = 2000, 0.4
WORDS = "ferry noon quay gull mist rope tide wharf kelp buoy dock jib hull mast brig cove".split()  # noqa: SIM905


def write(cues, kind="srt"):
    subtitles = pysubs2.SSAFile()
    subtitles.extend(pysubs2.SSAEvent(round(1000 * a), round(1000 * b), text=text) for a, b, text in cues)
    return subtitles.to_string(kind)


def srt(*cues, seconds=4):
    return "".join(
        f"{n + 1}\n00:00:{4 * n:02},000 --> 00:00:{4 * n + seconds:02},000\n{c}\n\n" for n, c in enumerate(cues)
    )


def said(text):
    return [[cue.problem or cue.text for cue in track] for track in read_tracks(text)]


@pytest.mark.parametrize(
    ("cue", "expected"),
    [
        ('{\\an8}<font color="red"><i>The ferry</i></font>\nleaves at 9:30.', "The ferry leaves at 9:30."),
        ("<v.loud Ann>Salt<00:00:05.000><c.red> &amp;</c> <lang fr>pepper</lang>", "Salt & pepper"),
        ("<ruby>港<rt>みなと</rt></ruby>を\n出ます", "港を出ます"),
        ("（笑）船走了。", "船走了。"),
        ("他说：船走了。", "他说：船走了。"),
        ("It left for one reason: fog.", "It left for one reason: fog."),
        *[(cue, "It left.") for cue in (">> It left.", "&gt;&gt; It left.", "- It left.", "It\\Nleft.", " \nIt left.")],
        *[(cue, "It left.") for cue in ("[laughs] It left.", "It left. (sighs)", "ANN: It left.", "BANG\nIt left.")],
        *[
            (cue, None)
            for cue in ("[Music]", "(door slams)", "（笑）", "♪ ♪", "*sighs*", "[door\nslams]", "DOOR SLAMS")
        ],
        *[(cue, "no_speech") for cue in ("♪ Row the boat ♪", "# Row the boat #")],
        *[
            (cue, "annotated_subtitle")
            for cue in (
                *("Warning: it left.", "Gone. BOB: Really?", "It [ __ ] left.", "It left (at noon) for good."),
                *("I said *never*.", "*Never* again.", "She works at\nNASA", "NASA\nsent it."),
                *("- It left.\n- When?", "- It left. - When?", "It left. >> When?", "<v Ann>It left.\n<v Bob>When?"),
            )
        ],
    ],
)
def test_a_cue_gives_its_spoken_words_alone(cue, expected):
    assert said(srt("One.", cue, "Two.")) == [["One.", *filter(None, [expected]), "Two."]]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (srt("One.", "42", "Two.").replace("\n\n", "\n"), ["One.", "42", "Two."]),
        (srt("Ann Lee: It left.", "Bob: When?", "Ann Lee: Noon.", "Bob: Oh."), ["It left.", "When?", "Noon.", "Oh."]),
        (srt("小明：船走了", "小明：几点"), ["船走了", "几点"]),
        (srt("No.", "No.", "Yes.", "Well."), ["No.", "No.", "Yes.", "Well."]),
        (srt("the ferry", "the ferry\nleaves at", "leaves at\nnoon"), ["the ferry", "leaves at", "noon"]),
        (srt("the ferry", "the ferry leaves", "the ferry leaves at noon"), ["the ferry", "leaves", "at noon"]),
        (srt("the ferry", "leaves at", "noon", seconds=8), ["the ferry", "leaves at", "noon"]),
        (write([(0, 3, "A."), (2, 4, "B."), (5, 6, "C."), (7, 8, "D.")]), [*["overlapping_subtitle"] * 2, "C.", "D."]),
        (
            "WEBVTT\n\n00:00.000 --> 00:01.000\nOne.\n\nNOTE check\n\nlast\n00:01.000 --> 00:02.000\nTwo.",
            ["One.", "Two."],
        ),
    ],
)
def test_each_spoken_line_is_read_once(text, expected):
    assert said(text) == [expected]


def test_pysubs2_takes_the_notes_of_webvtt_for_speech():
    """Once it does not, and reads word times, it can parse SRT and WebVTT too."""
    [cue] = pysubs2.SSAFile.from_string("WEBVTT\n\n00:00.000 --> 00:01.000\nOne.\n\nNOTE check\n", "vtt")
    assert "NOTE" in cue.text


def test_ass_gives_its_dialogue():
    rows = [
        "Comment: 0,0:00:00.00,0:00:02.00,Default,,0,0,0,,Check the timing",
        "Dialogue: 0,0:00:04.00,0:00:06.00,Default,Bob,0,0,0,,When{TL note: or why}?",
        *(f"Dialogue: {n},0:00:01.00,0:00:03.00,Default,Ann,0,0,0,,{{\\i1}}Well, it\\Nleft.{{\\i0}}" for n in (0, 1)),
        "Dialogue: 0,0:00:01.00,0:00:05.00,Signs,,0,0,0,,{\\pos(1,2)}Harbour office",
        "Dialogue: 0,0:00:01.00,0:00:05.00,Default,,0,0,0,,{\\p1}m 0 0 l 9 9{\\p0}",
        "Dialogue: 0,0:00:07.00,0:00:09.00,OP-Romaji,,0,0,0,,{\\k20}u{\\k30}mi",
    ]
    [cues] = read_tracks(write([], "ass") + "\n".join(rows))
    assert [(cue.text, cue.start, cue.new_voice) for cue in cues] == [("Well, it left.", 1, True), ("When?", 4, True)]


def test_bilingual_subtitles_are_two_tracks():
    assert said(srt("船走了。\nIt left.", "几点？\nWhen?")) == [["船走了。", "几点？"], ["It left.", "When?"]]


def hear(audio):
    """Each word of these recordings is a level of its own."""
    levels = np.rint(audio.samples[0] * 32).astype(int)
    return [WORDS[level - 1] for level, _ in itertools.groupby(levels) if level]


def talk(seed=0, sentences=30):
    """Give a recording, and its lines as lists of (start, word). Half of the sentences pause between their lines."""
    rng, time, lines = random.Random(seed), 1.0, []
    for _ in range(sentences):
        words = rng.sample(WORDS, rng.randint(8, 12))
        has_pause = rng.random() < 0.5
        for part, mark, pause in (words[:4], "," * has_pause, 0.3 * has_pause), (words[4:], ".", rng.uniform(0.5, 1.4)):
            lines.append([(time + WORD * n, word) for n, word in enumerate([*part[:-1], part[-1] + mark])])
            time += WORD * len(part) + pause
    wave = np.zeros(round((time + 1) * RATE))
    for start, word in itertools.chain(*lines):
        wave[round(start * RATE) : round((start + WORD) * RATE)] = (WORDS.index(word.strip(",.")) + 1) / 32
    return wave, lines


def cues_of(lines, time=lambda seconds: seconds):
    return [(time(line[0][0]), time(line[-1][0] + WORD), " ".join(word for _, word in line)) for line in lines]


def rolling(lines):
    """Write lines as YouTube's automatic captions are: with word times, no punctuation, and each shown three times."""

    def clock(seconds):
        return f"00:{int(seconds // 60):02}:{seconds % 60:06.3f}"

    text, before = "WEBVTT\nKind: captions\nLanguage: en\n\n", " "
    for line, end in zip(lines, [*(line[0][0] for line in lines[1:]), lines[-1][-1][0] + 2], strict=True):
        (start, first), *rest = line = [(time, word.strip(",.")) for time, word in line]
        timed, plain = "".join(f"<{clock(t)}><c> {word}</c>" for t, word in rest), " ".join(word for _, word in line)
        text += f"{clock(start)} --> {clock(end - 0.01)} align:start position:0%\n{before}\n{first}{timed}\n\n"
        text += f"{clock(end - 0.01)} --> {clock(end)} align:start position:0%\n{plain}\n \n\n"
        before = plain
    return text


@pytest.fixture
def read(tmp_path, monkeypatch):
    """Reads a recording beside these files, and checks that each usable clip holds the words of its text."""

    class Whisper:
        batch_size = 4

        def judge(self, clips, language):
            read.heard += len(clips)
            return [transcribe.Transcript(" ".join(hear(clip)), 0.8, "en") for clip in clips]

    def read(wave, files, at="", **flags):
        shutil.rmtree(tmp_path / "in", ignore_errors=True)
        (tmp_path / "in/subs").mkdir(parents=True)
        soundfile.write(tmp_path / "in/a.wav", wave, RATE)
        for name, text in files.items():
            (tmp_path / "in" / name).parent.mkdir(exist_ok=True)
            (tmp_path / "in" / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        read.heard = 0
        corpus = read_corpus(str(tmp_path / "in" / at), CorpusConfig(**flags), tmp_path / "work")
        read.table, clips = corpus.files[0], list(corpus.clips)
        for clip in clips:
            if not clip.problem and clip.text.isascii() and "Mine" not in clip.text:
                assert re.findall(r"\w+", clip.text) == hear(decode.load(clip.audio))
        return clips

    def speech(wave, rate, longest):
        return (np.flatnonzero(np.diff(wave != 0, prepend=False, append=False)) / rate).reshape(-1, 2).tolist()

    monkeypatch.setattr(slicing, "_find_speech", speech)
    monkeypatch.setattr(slicing, "_WINDOW", 50)
    monkeypatch.setattr(transcribe, "Transcriber", lambda *_: Whisper())
    return read


def problems(clips):
    return [clip.problem for clip in clips if clip.problem]


@pytest.mark.parametrize(
    ("name", "at"), [("a.srt", ""), ("a.en.srt", "a.wav"), ("a.wav.vtt", ""), ("subs/A.en-GB.ass", "")]
)
def test_cues_are_joined_into_sentences_that_end_in_pauses(read, name, at):
    rng, (wave, lines) = random.Random(name), talk(len(name))
    text = write(cues_of(lines, lambda seconds: seconds + rng.uniform(-0.09, 0.09) - 0.2), name[-3:])
    clips = read(wave, {name: text}, at)
    assert " ".join(clip.text for clip in clips) == " ".join(text for *_, text in cues_of(lines))
    assert {(clip.text[-1], clip.confidence, clip.language) for clip in clips} == {(".", None, "en")}
    assert all(decode.load(clip.audio).samples[0, [0, 200, -200, -1]].max() == 0 for clip in clips)
    assert read.heard == 8
    assert (read(wave, {name: text}, at), read.heard) == (clips, 0)


def test_youtubes_rolling_captions_give_each_word_once(read):
    wave, lines = talk()
    words = list(itertools.chain(*lines))
    text = rolling([words[at : at + 7] for at in range(0, len(words), 7)])  # its lines break anywhere
    clips = read(wave, {"a.en.vtt": text, "a.info.json": '{"title": "A", "_filename": "a.wav"}'})
    assert [clip.confidence for clip in clips] == [None] * len(clips)
    assert len(" ".join(clip.text for clip in clips).split()) >= len(words) - 12


def translated(cues):
    return [(start, end, text[::-1].strip(",.") + text[-1]) for start, end, text in cues]


@pytest.mark.parametrize(
    ("change", "fault"),
    [
        (lambda lines: cues_of(lines, lambda t: t + 2), "its cues are 2.0 s late"),
        (lambda lines: cues_of(lines, lambda t: t - 0.8), "its cues are 0.8 s early"),
        (lambda lines: cues_of(lines, lambda t: t * 25 / 23.976), "miss the pauses|Whisper hears other"),
        (lambda lines: translated(cues_of(lines)), "Whisper hears other words in 8 of 8"),
        (lambda lines: [(0, 40, "[Music]")], "no cue with speech"),
    ],
)
def test_subtitles_that_do_not_match_give_way_to_whisper(read, capsys, change, fault):
    wave, lines = talk()
    clips = read(wave, {"a.srt": write(change(lines))})
    assert re.search(fault, capsys.readouterr().err)
    assert problems(clips) == ["mismatched_subtitle"]
    assert {clip.confidence for clip in clips[:-1]} == {0.8}
    assert (read(wave, {}), read.heard) == (clips[:-1], 0)


def test_a_passage_with_other_words_is_dropped(read):
    wave, lines = talk()
    cues = cues_of(lines)
    clips = read(wave, {"a.srt": write([*cues[:20], *translated(cues[20:32]), *cues[32:]])})
    assert problems(clips) == ["mismatched_subtitle"] * 6


def test_speech_without_a_cue_is_in_no_clip(read):
    wave, lines = talk()
    clips = read(wave, {"a.srt": write(cue for n, cue in enumerate(cues_of(lines)) if n % 7 != 3)})
    assert set(problems(clips)) == {"unaligned_subtitle"}
    assert len(clips) - len(problems(clips)) >= 20


def test_the_spoken_language_is_chosen_among_several(read):
    wave, lines = talk()
    files = {"a.de.srt": write(translated(cues_of(lines))), "a.en.srt": write(cues_of(lines))}
    assert {(clip.problem, clip.confidence) for clip in read(wave, files)} == {(None, None)}
    with pytest.raises(UserError, match="several languages"):
        read(wave, files, check_subtitles=False)


@pytest.mark.parametrize(
    ("encoding", "line"),
    [("gb18030", "今天早上河边有雾。"), ("cp932", "フェリーは昼に港を出ます。"), ("cp1251", "Паром уходит в полдень.")],
)
def test_unchecked_subtitles_in_a_code_page_need_no_whisper(read, encoding, line):
    wave, lines = talk()
    cues = [(first[0], second[1], line) for first, second in zip(*[iter(cues_of(lines))] * 2, strict=True)]
    clips = read(wave, {"a.srt": write(cues).replace("\n", "\r\n").encode(encoding)}, check_subtitles=False)
    assert ([clip.text for clip in clips], read.heard) == ([line] * 30, 0)


def test_edits_outlast_a_correction_of_the_subtitles(read):
    wave, lines = talk()
    cues = cues_of(lines)
    first, second, *rest, last = (clip.text for clip in read(wave, {"a.srt": write(cues)}))
    table = re.sub(f".*{second}.*\n", "", read.table.read_text("utf-8-sig"))
    read.table.write_text(table.replace(first, "Mine"))
    files = {"a.srt": write([*cues[:-1], (*cues[-1][:2], cues[-1][2].replace(".", "!"))])}
    corrected = last.replace(".", "!")
    assert [clip.problem or clip.text for clip in read(wave, files)] == ["Mine", *rest, "recording_changed", corrected]
    read.table.unlink()
    assert [clip.text for clip in read(wave, files)] == [first, second, *rest, corrected]


def test_other_recordings_of_the_folder_keep_their_own_way(read, tmp_path):
    wave, lines = talk()
    soundfile.write(tmp_path / "b.wav", talk(1, 1)[0], RATE)
    short = (tmp_path / "b.wav").read_bytes()
    *_, heard, typed = read(wave, {"a.srt": write(cues_of(lines)), "b.wav": short, "c.wav": short, "c.txt": "Mine"})
    assert (heard.confidence, typed.text) == (0.8, "Mine")


def test_a_test_folder_is_read_only_if_it_is_asked_for(read, tmp_path):
    (wave, lines), (held, held_lines) = talk(), talk(1)
    soundfile.write(tmp_path / "b.wav", held, RATE)
    files = {"a.srt": write(cues_of(lines)), "test/b.srt": write(cues_of(held_lines)), "test/c.txt": "Mine"}
    files |= dict.fromkeys(("test/b.wav", "test/c.wav"), (tmp_path / "b.wav").read_bytes())
    for split, cues, last in (None, cues_of(lines), ""), ("test", cues_of(held_lines), " Mine"):
        clips = read(wave, files, split=split)
        assert " ".join(c.text for c in clips if not c.problem) == " ".join(text for *_, text in cues) + last
        assert set(problems(clips)) == {"other_split"}


def test_subtitles_of_no_recording_are_named(read, capsys):
    wave, lines = talk()
    read(wave, dict.fromkeys(("a.srt", "b (English).srt"), write(cues_of(lines))))
    assert "no recording has their name: b (English).srt" in capsys.readouterr().err


def test_a_damaged_file_is_named(read):
    with pytest.raises(UserError, match=r"a\.ass is damaged"):
        read(talk()[0], {"a.ass": write([], "ass") + "Dialogue: 0,0:00:01.00,soon,Default,,0,0,0,,Hi"})


def test_a_recording_has_one_language_and_whispers_text_its_confidence(read, monkeypatch):
    asked = []

    class Whisper:
        batch_size = 4

        def judge(self, clips, language):
            asked.append(language)
            texts = [" ".join(hear(clip)) for clip in clips]
            return [transcribe.Transcript(text, 0.7, "de", is_translated=len(asked) == 2) for text in texts]

    monkeypatch.setattr(transcribe, "Transcriber", lambda *_: Whisper())
    clips = read(wave := talk()[0], {})
    assert (asked[0], set(asked[1:]), problems(clips)) == (None, {"de"}, ["other_language"] * 4)
    table = read.table.read_text("utf-8-sig")
    assert f"{clips[0].text},,,a.wav,0,0.7" in table
    read.table.write_text(table.replace(clips[0].text, "Mine"))
    mine, *others = (clip for clip in read(wave, {}) if not clip.problem)
    assert (mine.confidence, {(clip.confidence, clip.language) for clip in others}) == (None, {(0.7, "de")})


@pytest.mark.slow
def test_whisper_tells_the_language_and_how_sure_it_is(prompts_en):
    speech = decode.load(AudioRef(str(prompts_en / "audio/agent-alreadyon.flac")))
    whisper = transcribe.Transcriber("openai/whisper-tiny")
    clear, backwards = whisper.judge([speech, decode.Audio(speech.samples[:, :-16000:-1].copy(), speech.rate)])
    assert (clear.language, backwards.language, clear.is_translated) == ("en", "en", False)
    assert clear.confidence > 0.6 > backwards.confidence
    assert whisper.judge([speech], "de")[0].is_translated
