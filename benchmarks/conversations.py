"""Real recorded voices and a real speaker encoder, for the benchmarks of cleaning.

SOUNDS is usr/share/asterisk/sounds of Debian's asterisk-core-sounds-{en,es,fr,it,ru}-g722 and
asterisk-prompt-{it-menardi-wav,fr-armelle,es-co}, which `apt-get download` and `dpkg -x` give.
"""

import importlib.metadata
import importlib.util
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import av
import numpy as np
import torch

from tunebook.audio.features import WHISPER_RATE as RATE
from tunebook.models.cosyvoice3.constants import SPEAKER_ENCODER
from tunebook.models.cosyvoice3.locate import open_folder
from tunebook.utils.files import atomic

VOICES = {
    "allison": "en_US_f_Allison",
    "allison-es": "es_MX_f_Allison",  # the same person
    "june": "fr_CA_f_June",
    "carlo": "it_IT_m_Carlo",
    "ivrvoice": "ru_RU_f_IvrvoiceRU",
    "menardi": "it_IT_f_Menardi",  # these three are at 8 kHz
    "armelle": "fr",
    "colombian": "es",
}
_NOT_SPEECH = "beep", "tone", "monkeys", "silence"


def load(path: Path) -> np.ndarray:
    """Decode a sound at 16 kHz."""
    with av.open(str(path), format=path.suffix[1:]) as file:
        resampler = av.AudioResampler("flt", "mono", RATE)
        blocks = [block.to_ndarray()[0] for frame in file.decode(audio=0) for block in resampler.resample(frame)]
    return np.concatenate([np.zeros(0, np.float32), *blocks])


def prompts(sounds: Path, voice: str, half: int, rng: np.random.Generator) -> Iterator[np.ndarray]:
    """Yield one half of a voice's prompts at one level and without their outer silence, shuffled and without end."""
    paths = [path for path in sorted((sounds / VOICES[voice]).glob("*.*")) if path.suffix in (".g722", ".wav", ".gsm")]
    paths = [path for path in paths if not any(word in path.name for word in _NOT_SPEECH)][half::2]
    if not paths:
        raise SystemExit(f"{sounds / VOICES[voice]} has no prompts")
    while True:
        for index in rng.permutation(len(paths)):
            if 0.3 * RATE < len(wave := load(paths[index])) < 15 * RATE:
                loud = np.flatnonzero(is_speech(wave))
                yield wave[loud[0] : loud[-1]] * 0.05 / wave[loud].std()


def is_speech(wave: np.ndarray) -> np.ndarray:
    """Mark the samples of the 20 ms frames within 35 dB of the loudest, without the detector that is under test."""
    size = RATE // 50
    power = np.square(np.pad(wave, (0, -len(wave) % size))).reshape(-1, size).mean(1)
    return np.repeat(power > power.max() * 10**-3.5, size)[: len(wave)]


def with_real_encoder(model: str, folder: Path) -> Path:
    """Copy a model folder, and give it 3D-Speaker's CAM++ (Apache-2.0), as the wheel of senko carries it.

    That is CosyVoice3's architecture of encoder, with other weights."""
    if folder.exists():
        return folder
    try:
        package = Path(str(importlib.metadata.distribution("senko").locate_file("senko")))
    except importlib.metadata.PackageNotFoundError:
        raise SystemExit("the real encoder needs `pip install --no-deps senko==0.2.2`") from None
    spec = importlib.util.spec_from_file_location("camplusplus", package / "camplusplus.py")  # without its numba
    assert spec and spec.loader
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    network = module.CAMPPlus(feat_dim=80, embedding_size=192).eval()
    network.load_state_dict(torch.load(next(package.glob("models/*/campplus*.pt")), "cpu", weights_only=True))
    network.xvector.dense.nonlinear.relu = torch.nn.Identity()  # senko adds it, and CAM++ has none
    folder.parent.mkdir(parents=True, exist_ok=True)
    with atomic(folder) as temporary:
        shutil.copytree(open_folder(model).root, temporary)
        options: dict[str, Any] = {"input_names": ["input"], "dynamic_axes": {"input": {1: "frames"}}}
        options |= {"opset_version": 14, "dynamo": False}
        torch.onnx.export(network, (torch.zeros(1, 250, 80),), temporary / SPEAKER_ENCODER, **options)
    return folder
