"""The share of a LoRA run's CPU time that `CurvatureCallback` takes at `every=100`.

    python -m benchmarks.monitor_cost [--model NAME] [--batch 64] [--samples N] [--every 100]

It trains until the second measurement, which starts from the first one's eigenvectors. With a
smaller `--every` the run is shorter, and the share is scaled to 100 steps of the median length.
"""

import argparse
import statistics
import time

from camber.integrations.transformers import CurvatureCallback
from examples.lora_monitor import load, train


class Timed(CurvatureCallback):
    def on_train_begin(self, *args, **context):
        self.steps, self.calls = [], []
        super().on_train_begin(*args, **context)

    def on_step_begin(self, *args, **context):
        self.started = time.process_time()

    def on_step_end(self, *args, **context):
        middle = time.process_time()
        super().on_step_end(*args, **context)
        self.steps.append(middle - self.started)
        self.calls.append(time.process_time() - middle)


def main():
    options = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    options.add_argument("--model", default="distilbert/distilgpt2")
    options.add_argument("--batch", type=int, default=64)
    options.add_argument("--samples", type=int)
    options.add_argument("--every", type=int, default=100)
    arguments = options.parse_args()
    callback = Timed(arguments.every, samples=arguments.samples)
    train(*load(arguments.model), [callback], arguments.every + 1, arguments.batch)
    step, first, later = statistics.median(callback.steps), callback.calls[0], callback.calls[-1]
    print(f"A step takes {step:.2f} s; the measurements {first:.1f} s and {later:.1f} s.")
    print(f"At every=100 that adds {later / step:.1f}% to the training time.")


if __name__ == "__main__":
    main()
