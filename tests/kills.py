"""Kill training at random moments, run the same command again, and compare the weights with an unbroken run's.

python tests/kills.py --kills 50
"""

import argparse
import itertools
import multiprocessing
import os
import random
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import torch
from support import HAS_DASSL, TRAINERS, make_folder, run, same_weights, train_arguments

from semalign.inference.checkpoint import read_checkpoint
from semalign.models.adain import AdaIN

# The file that must be there when the signal comes.
MOMENTS = {
    "within an epoch": "run/checkpoint.pt",
    "at random": None,
    "in a save": "run/.checkpoint.pt.partial",
    "in a cache build": "cache/*/.*.u8.partial",
    "by SIGTERM, within an epoch": "run/checkpoint.pt",
}


def train(images, folder, trainer, engine, saves_every_step):
    changes = {
        "TRAINER.NAME": trainer,
        "OPTIM.MAX_EPOCH": 4,
        "TRAIN.CHECKPOINT_SECONDS": 1e-9 if saves_every_step else 0,
    }
    os.environ["SEMALIGN_CACHE"] = str(folder / "cache")
    torch.set_num_threads(1)
    with (folder / "console.txt").open("a") as sys.stdout:
        sys.stderr = sys.stdout
        run("train", *train_arguments(images, folder / "run", changes, engine=engine))


class Trials:
    def __init__(self, scratch):
        self.scratch, self.images = scratch, make_folder(scratch / "images")
        self.unbroken, self.numbers, self.rng = {}, itertools.count(), random.Random(0)
        adain = AdaIN()
        (self.images / "weights").mkdir()
        torch.save(adain.encoder.state_dict(), self.images / "weights/vgg_normalised.pth")
        torch.save(adain.decoder.state_dict(), self.images / "weights/decoder.pth")
        # Each run is a process of its own; forking it from one that has done the imports saves most of its time.
        self.context = multiprocessing.get_context("forkserver")
        self.context.set_forkserver_preload(
            ["semalign.api", "torch._dynamo", *["semalign.trainers.launch"] * HAS_DASSL]
        )

    def start(self, *case, folder=None, saves_every_step=False):
        folder = folder or self.scratch / str(next(self.numbers))
        folder.mkdir(exist_ok=True)
        process = self.context.Process(target=train, args=(self.images, folder, *case, saves_every_step))
        process.start()
        return process, folder

    def complete(self, *case, folder=None):
        process, folder = self.start(*case, folder=folder)
        started = time.perf_counter()
        process.join()
        assert process.exitcode == 0, (folder / "console.txt").read_text()
        return folder, time.perf_counter() - started

    def kill(self, moment, *case):
        """The folder of a run that was killed at that moment. A try that misses it is repeated."""
        pattern, seconds = MOMENTS[moment], self.unbroken[case][1]
        for _ in range(100):
            process, folder = self.start(*case, saves_every_step=moment in ("within an epoch", "in a save"))
            time.sleep(0 if moment == "in a cache build" else self.rng.uniform(0, seconds))
            while pattern and process.is_alive() and not any(folder.glob(pattern)):
                time.sleep(0.0002)
            process.terminate() if "SIGTERM" in moment else process.kill()
            process.join()
            has_landed = process.exitcode < 0 and (not pattern or any(folder.glob(pattern)))
            if has_landed and ("within" not in moment or read_checkpoint(folder / "run")["epoch_so_far"]):
                return folder
        raise AssertionError(f"No kill landed {moment}")

    def survives(self, moment, *case):
        if case not in self.unbroken:
            self.unbroken[case] = self.complete(*case)
        folder, _ = self.complete(*case, folder=self.kill(moment, *case))
        assert "within" not in moment or "more step" in (folder / "run/log.txt").read_text()
        return same_weights(folder / "run", self.unbroken[case][0] / "run") and (folder / "run/result.json").exists()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    cycles = map(itertools.cycle, [MOMENTS, reversed(TRAINERS), ["builtin", *["dassl"] * HAS_DASSL]])
    outcomes = Counter()
    with tempfile.TemporaryDirectory() as scratch:
        trials = Trials(Path(scratch))
        for case in itertools.islice(zip(*cycles, strict=True), parser.parse_args().kills):
            outcome = "same weights" if trials.survives(*case) else "OTHER WEIGHTS"
            outcomes[outcome] += 1
            print(*case, outcome, sep=", ", flush=True)
    print(dict(outcomes))
    sys.exit(bool(outcomes["OTHER WEIGHTS"]))


if __name__ == "__main__":
    main()
