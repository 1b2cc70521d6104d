"""Kill a run at random moments, half of them inside a save, and compare the resumed run with an unbroken one.

python -m benchmarks.kill_trials --trials 20
"""

import argparse
import json
import random
import tempfile
import time
from pathlib import Path

from tests.ranks import Job, train, zero

STEPS = 12
RUN = ["--training.steps", STEPS, "--training.micro-batch-size", 2, "--checkpoint.interval", 2]
ENGINES = {"ddp": [], "zero2": zero(2), "zero3": zero(3), "zero3+lora": [*zero(3), "--lora.enabled"]}


def killed_run(folder: Path, flags: list[object], inside_save: bool, rng: random.Random) -> bool:
    """Start a run and kill it. Return whether that left a half-written folder behind."""
    job = Job(folder, *flags, ranks=2)
    step = rng.randrange(2, STEPS, 2) if inside_save else rng.randrange(STEPS - 1)
    job.wait_for(lambda: any(folder.glob(f".checkpoint-{step}.*")) if inside_save else f"step {step}/" in job.output)
    time.sleep(rng.uniform(0, 0.005 if inside_save else 0.15))
    if 0 in job.kill().statuses:
        raise SystemExit("the run ended before the kill")
    return any(folder.glob(".*.partial"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=20)
    trials, rng = parser.parse_args().trials, random.Random(0)
    equal = half_written = 0
    with tempfile.TemporaryDirectory() as scratch:
        unbroken = {name: train(Path(scratch, name), *RUN, *flags, ranks=2) for name, flags in ENGINES.items()}
        for trial in range(trials):
            name, folder = list(ENGINES)[trial // 2 % len(ENGINES)], Path(scratch, str(trial))
            partial = killed_run(folder, RUN + ENGINES[name], trial % 2 == 0, rng)
            result, expected = train(folder, *RUN, *ENGINES[name], ranks=2), unbroken[name]
            weights = result.tensors()
            same = all(weights[key].equal(tensor) for key, tensor in expected.tensors().items())
            same &= result.metric("loss") == expected.metric("loss")
            equal, half_written = equal + same, half_written + partial
            print(f"{name}: resumed from {result.run['resumed_from_step']}, half-written {partial}, equal {same}")
    print(json.dumps({"trials": trials, "killed_inside_a_write": half_written, "bit_for_bit_equal": equal}))
    raise SystemExit(equal != trials)


if __name__ == "__main__":
    main()
