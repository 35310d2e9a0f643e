"""Everything to run on an accelerator: the contract suite, batched restarts, and LFADS.

Command-line words choose among "contract", "restarts" and "lfads".
"""

import subprocess
import sys
from pathlib import Path

import benchmark_latents
import jax
import timing

import jaxneuro as jn

HERE = Path(__file__).parent
NUM_STEPS = 20


def seconds_per_step(model, data, num_restarts):
    """The difference of two lengths leaves out the start and the finish."""

    def seconds(max_steps):
        options = {"num_restarts": num_restarts, "batch_size": num_restarts, "tol": 0.0}
        run = jax.jit(lambda data: jn.fit_restarts(model, data, max_steps=max_steps, **options))
        steps = int(run(data).num_steps.max())
        return timing.fastest_of(lambda: jax.block_until_ready(run(data))), steps

    (short, few), (long, many) = seconds(2), seconds(2 + NUM_STEPS)
    return (long - short) / (many - few)


def restarts():
    print(f"On {jax.devices()[0].device_kind}, 60 trials × 100 bins × 80 units\n")
    print("| | A step of one fit | Of 32 restarts | Ratio |\n|---|---|---|---|")
    data = jn.trials(benchmark_latents.simulated(60, 100, 80), bin_width=0.02)
    for model in (jn.PoissonHMM(8), jn.GPFA(6), jn.PLDS(6)):
        one, many = (1e3 * seconds_per_step(model, data, number) for number in (1, 32))
        print(f"| {type(model).__name__} | {one:.2f} ms | {many:.2f} ms | {many / one:.2f}× |")


# Each part has its own process, since one that has used a card keeps most of its memory.
COMMANDS = {
    "contract": ["-m", "pytest", "-q", HERE.parent / "tests/test_contract.py"],
    "restarts": [__file__, "--restarts"],
    "lfads": [HERE / "benchmark_lfads.py", "Card"],
}

if __name__ == "__main__":
    if sys.argv[1:] == ["--restarts"]:
        sys.exit(restarts())
    parts = sys.argv[1:] or COMMANDS
    sys.exit(any([subprocess.call([sys.executable, *COMMANDS[part]]) for part in parts]))  # noqa: C419
