"""What clients get from the speech server: the time to first audio, the throughput with 1 and with 8, and its memory.

Each client asks for the next sentence as soon as it has the last. The server runs in this process, on a loopback port,
so that its stages can be timed.

python -m benchmarks.serving
"""

import argparse
import collections
import contextlib
import http.client
import itertools
import json
import statistics
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch

from benchmarks.synthesis import LAYOUT, PUBLISHED, SPEECH_PER_TEXT_TOKEN, Networks
from benchmarks.train_step_work import describe_model
from tunebook.audio.encode import MEDIA_TYPES
from tunebook.config.sections import TrainingConfig
from tunebook.device.memory import held_memory, release_memory
from tunebook.device.runtime import set_up_device
from tunebook.models.cosyvoice3.config.synthesis import FLOW_STEPS
from tunebook.models.cosyvoice3.inference.decoding import RollingBatch
from tunebook.models.cosyvoice3.inference.narration import Narrator
from tunebook.models.cosyvoice3.inference.streaming import PieceRenderer
from tunebook.models.cosyvoice3.inference.synthesizer import Synthesizer
from tunebook.models.cosyvoice3.serving.api import speech_app
from tunebook.web.server import listen, make_server

SENTENCES = (
    "The morning train was late again, so we walked along the river.",
    "Please leave your name and number, and I will call you back.",
    "She opened the window and listened to the rain.",
    "Nobody in the village could remember a colder winter than that one.",
    "If you turn left at the old church, the market is straight ahead.",
    "Thank you for waiting; your order will be ready soon.",
    "He read the letter twice, and then he put it into the fire.",
    "We should talk about the plan before the others arrive for dinner.",
)
_TOKENS = 16, 17, 13, 20, 14, 19, 15, 18
CLIENTS, CPU = 8, torch.device("cpu")
clock = time.perf_counter


def random_narrator(folder: Path, device: torch.device, precision: str) -> tuple[Narrator, list[str]]:
    """Make a model of the 0.5B size, and texts on which it does the work of real sentences of 3 to 5 s.

    Random weights do not know when to stop, so it stops at the minimum length. Its tokenizer is a toy's, so the
    texts are cut to as many tokens as a real one would make."""
    sizes, flow, vocoder = PUBLISHED
    networks = Networks(describe_model(replace(sizes, vocab_size=1000), folder), flow, vocoder, device)
    to_end = 100 * (torch.arange(networks.lm.llm_decoder.out_features, device=device) == LAYOUT.end)
    networks.lm.llm_decoder.register_forward_hook(lambda _, __, scores: scores + to_end)
    synthesizer = networks.synthesizer(precision, FLOW_STEPS)
    synthesizer.sampling = replace(synthesizer.sampling, min_ratio=SPEECH_PER_TEXT_TOKEN)
    tokenizer = synthesizer.prompter.tokenizer
    texts = [tokenizer.decode(tokenizer.encode(text)[:size]) for text, size in zip(SENTENCES, _TOKENS, strict=False)]
    return Narrator(synthesizer, synthesizer.voice(), "Speak.<|endofprompt|>"), texts


@contextlib.contextmanager
def serving(narrator: Narrator) -> Iterator[int]:
    """Run a server with the command's limits. Yield its port."""
    server = make_server(speech_app(narrator, {"default": narrator.voice}, batch_size=16, max_requests=64))
    with listen(0) as listener:
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield listener.getsockname()[1]
        finally:
            server.should_exit = True
            thread.join()


def ask(port: int, hang_up: bool = False, **body: Any) -> tuple[float, int]:
    """Give the seconds until the first bytes of a request's body, and their number in all."""
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        start = clock()
        connection.request("POST", "/v1/audio/speech", json.dumps(body), {"Content-Type": "application/json"})
        response = connection.getresponse()
        first, waited = response.read(1), clock() - start
        if response.status != 200:
            raise RuntimeError(first + response.read())
        return waited, 1 if hang_up else 1 + len(response.read())


@contextlib.contextmanager
def timed_stages(synthesizer: Synthesizer) -> Iterator[dict[str, float]]:
    """Sum the seconds of the LM, of rendering, and of the vocoder within that. Each ends with a wait for the device."""
    spent = collections.defaultdict[str, float](float)

    def timed(stage: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any, **options: Any) -> Any:
            start, result = clock(), function(*arguments, **options)
            spent[stage] += clock() - start
            return result

        return call

    vocoder = synthesizer.vocoder
    with contextlib.ExitStack() as stack:
        for stage, owner, name in (
            ("lm", RollingBatch, "step"),
            ("render", PieceRenderer, "render"),
            ("render", Synthesizer, "render"),
            ("vocoder", *((vocoder, "forward") if isinstance(vocoder, torch.nn.Module) else (synthesizer, "vocoder"))),
        ):
            stack.enter_context(mock.patch.object(owner, name, timed(stage, getattr(owner, name))))
        yield spent


def speed_table(
    port: int, synthesizer: Synthesizer, texts: Sequence[str], streams: Sequence[bool], alone: int, each: int
) -> Iterator[str]:
    """Time `alone` requests of one client, and then `each` from every one of eight."""
    yield "| Body | Clients | First audio, median and worst | Speech per second | Ratio | LM | Flow | Vocoder | Rest |"
    yield "|---" * 9 + "|"
    for stream in streams:
        rates = []
        for clients, count in (1, alone), (CLIENTS, CLIENTS * each):

            def one(index: int, stream: bool = stream) -> tuple[float, int]:
                return ask(port, input=texts[index % len(texts)], seed=index, response_format="pcm", stream=stream)

            with timed_stages(synthesizer) as spent, ThreadPoolExecutor(clients) as pool:
                start = clock()
                waits, sizes = zip(*pool.map(one, range(count)), strict=True)
                wall = clock() - start
            speech = sum(sizes) / 2 / synthesizer.rate
            rates.append(speech / wall)
            lm, render, vocoder = spent["lm"], spent["render"], spent["vocoder"]
            stages = " | ".join(f"{part / speech:.3f}" for part in (lm, render - vocoder, vocoder, wall - lm - render))
            yield (
                f"| {'Streamed' if stream else 'Whole'} | {clients} | {statistics.median(waits):.2f} s, "
                f"{max(waits):.2f} s | {rates[-1]:.3g} s | {rates[-1] / rates[0]:.2f} | {stages} |"
            )


def memory_table(port: int, texts: Sequence[str], requests: int) -> Iterator[str]:
    """Read the resident memory after each tenth of the requests. They are short random texts, in every
    format. A third are SSE and a fifth are whole, and every seventh client hangs up at the first audio.

    After the first and the last tenth, also read it with the allocator's free pages returned, as those come and go."""
    words = " ".join(texts).split()

    def one(index: int) -> None:
        rng = np.random.default_rng(index)
        text, kind = " ".join(rng.choice(words, rng.integers(1, 4))), str(rng.choice([*MEDIA_TYPES]))
        framing = "audio" if index % 3 else "sse"
        ask(port, index % 7 == 0, input=text, response_format=kind, stream_format=framing, stream=index % 5 > 0)

    counts, sizes = [requests * part // 10 for part in range(11)], []
    in_use = [""] * 10
    with ThreadPoolExecutor(CLIENTS) as pool:
        for part, (start, end) in enumerate(itertools.pairwise(counts)):
            list(pool.map(one, range(start, end)))
            sizes.append(str(held_memory(CPU) >> 20))
            if part in (0, 9):
                release_memory(CPU)
                in_use[part] = str(held_memory(CPU) >> 20)
    yield f"| Requests | {' | '.join(f'{count:,}' for count in counts[1:])} |"
    yield "|---" * 11 + "|"
    yield f"| Resident MB | {' | '.join(sizes)} |"
    yield f"| Without free pages | {' | '.join(in_use)} |"


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="builtin:small", help="a model, or `random` for the 0.5B size")
    parser.add_argument("--device", choices=["auto", "npu", "cuda", "cpu"], default="auto")
    parser.add_argument("--precision", default="auto")
    parser.add_argument("--bodies", nargs="*", choices=["streamed", "whole"], default=["streamed", "whole"])
    parser.add_argument("--alone", type=int, default=16, help="the requests of the single client")
    parser.add_argument("--each", type=int, default=4, help="the requests of each of the eight")
    parser.add_argument("--memory", type=int, default=0, metavar="REQUESTS", help="also follow the memory over these")
    parser.add_argument("--cpu-time", action="store_true", help="for a busy machine: one thread, timed by CPU time")
    options = parser.parse_args(argv)
    device = set_up_device(TrainingConfig(device=options.device), "--device")
    if options.cpu_time:
        global clock
        clock = time.process_time
        torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        if options.model == "random":
            narrator, texts = random_narrator(Path(scratch) / "model", device, options.precision)
        else:
            synthesizer = Synthesizer.load(options.model, device=options.device, precision=options.precision)
            voice = synthesizer.voice(min(synthesizer.voices, default=None))
            narrator, texts = Narrator(synthesizer, voice), [*SENTENCES]
        with serving(narrator) as port:
            ask(port, input=texts[0])
            if streams := [body == "streamed" for body in options.bodies]:
                for line in speed_table(port, narrator.synthesizer, texts, streams, options.alone, options.each):
                    print(line, flush=True)
            if options.memory:
                print("", *memory_table(port, texts, options.memory), sep="\n")


if __name__ == "__main__":
    main()
