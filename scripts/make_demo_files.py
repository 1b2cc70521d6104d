"""Make the demo's shipped files again. It needs espeak-ng on PATH and the `dev` extra.

The clips are synthetic speech. The ONNX graphs are untrained stand-ins that take the published graphs' calls.
"""

import csv
import io
import json
import subprocess
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import soundfile
import tokenizers

TARGET = Path(__file__).parents[1] / "src/tunebook/models/cosyvoice3/demo_files"
VOICES = {"synthetic-low": "en-us", "synthetic-high": "en-us+f3"}
SENTENCES = """\
The kettle started to sing just before the rain came.
A small boat waits at the end of the wooden pier.
Please leave the green key under the third stone.
We counted the stars until the fire went out.
The morning train was late again on Tuesday.
She keeps her old maps in a box by the window.
Warm bread smells best on a cold morning.
The garden gate swings open when the wind turns.
Nobody knew who had painted the door yellow.
Turn left at the mill and follow the river.
The clock in the hall runs a little slow.
A grey cat slept on the roof all afternoon.
He wrote the list twice and still forgot the milk.
The lamp on the desk needs a new switch.
Snow covered the road before the sun came up.
Bring a coat, because the evening will be cold.
The market opens early on the first of the month.
Our neighbour grows beans along the garden wall.
The last bus leaves the square at half past ten.
A long shadow fell across the kitchen floor.
They carried the table out into the morning sun.
The river is low enough to cross by the old mill.
Put the letters in the box before the rain starts.
The window by the stairs has a view of the sea.""".splitlines()

# Four frames are projected to 8 values, and each is rounded to a digit in base 3.
SPEECH_TOKENIZER = """
<ir_version: 8, opset_import: ["" : 17]>
tokenizer (float[1, 128, T] feats, int32[1] feats_length) => (int32[1, K] indices)
<float one = {1}, float[1, 8] places = {1, 3, 9, 27, 81, 243, 729, 2187}, int64[2] row = {1, -1}> {
    projected = Conv <strides = [4], pads = [0, 3]> (feats, weight)
    mean = ReduceMean <axes = [2]> (projected)
    centred = Sub(projected, mean)
    bounded = Tanh(centred)
    rounded = Round(bounded)
    digits = Add(rounded, one)
    codes = MatMul(places, digits)
    flat = Reshape(codes, row)
    indices = Cast <to = 6> (flat)
}"""
SPEAKER_ENCODER = """
<ir_version: 8, opset_import: ["" : 17]>
speaker (float[1, T, 80] input) => (float[1, 192] output) {
    size = Abs(input)
    spread = ReduceMean <axes = [1], keepdims = 0> (size)
    output = MatMul(spread, weight)
}"""


def write_clips(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "metadata.csv").open("w", newline="") as file:
        table = csv.writer(file, lineterminator="\n")
        table.writerow(["file_name", "text", "speaker"])
        for number, sentence in enumerate(SENTENCES):
            speaker, voice = list(VOICES.items())[number % 2]
            spoken = subprocess.run(["espeak-ng", "-v", voice, "--stdout", sentence], capture_output=True, check=True)
            name = f"synthetic-{number:02}.ogg"
            soundfile.write(folder / name, *soundfile.read(io.BytesIO(spoken.stdout)), compression_level=1)
            table.writerow([name, sentence, speaker])


def write_model(folder: Path) -> None:
    backbone = folder / "CosyVoice-BlankEN"
    backbone.mkdir(parents=True, exist_ok=True)

    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train_from_iterator([*SENTENCES, "You are a helpful assistant."], vocab_size=600, min_frequency=1)
    tokenizer.save_model(str(backbone))
    first = tokenizer.get_vocab_size()
    markers = enumerate(["<|endoftext|>", "<|im_start|>", "<|im_end|>"], first)
    added = {str(number): {"content": marker, "special": True} for number, marker in markers}
    sizes = {"vocab_size": 896, "hidden_size": 64, "intermediate_size": 160, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "rope_theta": 1_000_000}
    for name, values in {
        "tokenizer_config.json": {"tokenizer_class": "Qwen2Tokenizer", "added_tokens_decoder": added},
        "config.json": {"model_type": "qwen2", "tie_word_embeddings": True, **sizes},
    }.items():
        (backbone / name).write_text(json.dumps(values, indent=2) + "\n")

    rng = np.random.default_rng(0)
    for name, text, weight in (
        ("speech_tokenizer_v3.onnx", SPEECH_TOKENIZER, rng.normal(0, 0.05, (8, 128, 4))),
        ("campplus.onnx", SPEAKER_ENCODER, rng.normal(0, 0.1, (80, 192))),
    ):
        graph = onnx.parser.parse_model(text)
        graph.graph.initializer.append(onnx.numpy_helper.from_array(weight.astype(np.float32), "weight"))
        onnx.checker.check_model(graph)
        onnx.save(graph, folder / name)


if __name__ == "__main__":
    write_clips(TARGET / "clips")
    write_model(TARGET / "model")
