import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from benchmarks import arrays, commands, networks, published

BENCHMARKS: dict[str, Callable[[], Iterator[dict[str, Any]]]] = {
    **{name: partial(networks.run, name) for name in networks.BASELINES},
    **{name: partial(published.run, name) for name in published.NETWORKS},
    "overlap": networks.overlap,
    "operators": networks.operators,
    "first-run": commands.first_run,
    "feeding": commands.feeding,
    "commands": commands.every_command,
    "triage": commands.triage,
    "line-fit": arrays.line_fit,
    "pipeline": arrays.pipeline,
    "blending": arrays.blending,
}

if unknown := set(sys.argv[1:]) - set(BENCHMARKS):
    sys.exit(f"Unknown benchmark {unknown.pop()}; choose from: {', '.join(BENCHMARKS)}.")
on_gpu = networks.DEVICE.type == "cuda"
device = torch.cuda.get_device_name() if on_gpu else f"{torch.get_num_threads()} CPU threads"
print(f"{device}, torch {torch.__version__}\n")
print("| work | kit | baseline | unit | ratio | |\n|---|--:|--:|---|--:|---|")
for name in sys.argv[1:] or BENCHMARKS:
    for row in BENCHMARKS[name]():
        numbers = [row["kit"], row.get("baseline")]
        rates = [f"{n:,.0f}" if n and n >= 100 else f"{n:.3g}" if n else "" for n in numbers]
        ratio = f"{numbers[0] / numbers[1]:.1f}x" if numbers[1] else ""
        print(
            "|",
            " | ".join([row["work"], *rates, row["unit"], ratio, row.get("note", "")]),
            "|",
            flush=True,
        )
