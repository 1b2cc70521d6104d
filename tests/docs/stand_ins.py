"""Small things in place of what the docs' commands name: models, corpora, the hub and Whisper."""

import json
import shutil
import sys
import zlib

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import soundfile

from tests.audio.stand_in import SureOfEnglish
from tests.models.cosyvoice3.evaluation import hearing
from tests.ranks import ROOT
from tunebook.models.cosyvoice3.constants import PUBLISHED_MODEL
from tunebook.models.cosyvoice3.demo import demo_clips, demo_model

CLIPS = sorted(demo_clips().glob("*.ogg"))
NAMES = ["Ann", "Ben", "Cal", "Dee", "Eve", "Flo", "Gus", "Hal"]
WORDS = "the morning is cold"
MOST_STEPS = 3
MINDSPEED = "training: {train_iters: 2, lr: 1e-5}\nmodel: {model_id: cosyvoice3_lm, train_moudule: llm}\n"


def fill(folder):
    """As the checkout of a user who has followed the docs' placeholders."""
    for name in "recipes", "scripts", "benchmarks", "accelerate_configs", "ds_configs":
        (folder / name).symlink_to(ROOT / name)
    (folder / ".venv").symlink_to(sys.prefix)
    (folder / "docs").mkdir()
    _model(folder / "MODEL")
    _speech(folder)
    _text(folder)


def _model(target):
    """The demo's, made to end its speech soon: untrained, it would talk until the limit."""
    import torch

    weights = torch.load(shutil.copytree(demo_model(), target) / "llm.pt")
    weights["speech_embedding.weight"][:, 0] = 0.3
    weights["llm_decoder.weight"][:, 0] = 0
    weights["llm_decoder.weight"][6562, 0] = 1
    torch.save(weights, target / "llm.pt")


def _speech(folder):
    texts = [f"{name}, {WORDS}." for name in NAMES]
    for name, clips in {"DATA": CLIPS[:8], "NEW": CLIPS[8:13], "OLD": CLIPS[13:18], "CLIPS": CLIPS[18:20]}.items():
        (folder / name).mkdir()
        rows = [f'{clip},"{text}"' for clip, text in zip(clips, texts, strict=False)]
        (folder / name / "metadata.csv").write_text("\n".join(["file_name,text", *rows]))
    waves, rates = zip(*map(soundfile.read, CLIPS[:12]), strict=True)
    soundfile.write(folder / "clip.wav", waves[0], rates[0])
    (folder / "RECORDINGS").mkdir()
    spaced = np.concatenate([np.pad(wave, (0, 3 * rates[0])) for wave in waves[:6]])
    soundfile.write(folder / "RECORDINGS/talk.wav", spaced, rates[0])
    rows = {"utt": NAMES, "text": texts, "audio_data": [clip.read_bytes() for clip in CLIPS[:8]]}
    pq.write_table(pa.table(rows), folder / "parquet_000000000.tar")
    (folder / "data.list").write_text("parquet_000000000.tar\n")
    (folder / "cosyvoice3_config.yaml").write_text(MINDSPEED)
    (folder / "lines.txt").write_text("Good morning.\nGood night.\n")
    (folder / "chapter.txt").write_text("Morning\n\nIt was cold.\n")
    (folder / "en").mkdir()
    (folder / "en/meta.lst").write_text(f"one|{texts[0]}|../clip.wav|{texts[1]}\n")


def _text(folder):
    from tunebook.models.text_lm.data import DEMO_TEXT

    for name in "CORPUS", "ENGLISH", "CHINESE":
        shutil.copytree(DEMO_TEXT, folder / name)
    letters = sorted(set("".join(path.read_text() for path in DEMO_TEXT.iterdir())))
    vocab = {token: number for number, token in enumerate(["<pad>", "<unk>", "<s>", "</s>", *letters])}
    (folder / "tokenizer_128k.json").write_text(json.dumps({"vocab": vocab, "merges": []}))
    sizes = {"vocab_size": 100, "hidden_dim": 16, "lm_num_attn_layers": 1, "causal_window_size": 4, "sae_k": 5}
    (folder / "config.json").write_text(json.dumps(sizes))


class Whisper(hearing.Whisper, SureOfEnglish):
    """Hears the corpora's sentence, more or less."""

    def __init__(self, name, language=None, section=None, device=None):
        self.language = language

    def __call__(self, clips, language=None):
        draws = (zlib.crc32(clip.samples.tobytes()) for clip in clips)
        return [f"{NAMES[draw % 8]}, {WORDS}{' now' * (draw // 8 % 2)}." for draw in draws]


def install(folder):
    """In the process that runs a command. Nothing is fetched, and no run takes more than a few steps."""
    import huggingface_hub

    from tunebook.audio import transcribe
    from tunebook.data.sampler import GlobalBatchSampler

    def download(repository, **_):
        assert repository == PUBLISHED_MODEL
        return str(folder / "MODEL")

    huggingface_hub.constants.HF_HUB_OFFLINE = True
    huggingface_hub.snapshot_download = download
    planned = GlobalBatchSampler.total_steps
    GlobalBatchSampler.total_steps = lambda *arguments: min(planned(*arguments), MOST_STEPS)
    real = transcribe.Transcriber
    for name, module in list(sys.modules.items()):
        if name.startswith("tunebook.") and vars(module).get("Transcriber") is real:
            module.Transcriber = Whisper
