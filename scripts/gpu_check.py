"""Try the kit on a GPU in under ten minutes, and write one report: python scripts/gpu_check.py

It runs the tests that use the device in each precision, the benchmarks, and a short training within
a T4's memory. With --cpu it rehearses all that without a GPU.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

import kit
from kit.environment import choose_devices

ROOT = Path(__file__).resolve().parent.parent
REPORT = ROOT / "runs" / "gpu-check.md"
T4_BYTES = 15e9
TESTS = ["tests/test_devices.py", "tests/test_models.py", "tests/test_stored_files.py"]
# Each stage's arguments for Python, and its limit in seconds. They add up to 9.5 minutes.
STAGES = {
    "Tests in float32, float16 and bfloat16": (["-m", "pytest", "-q", "--tb=short", *TESTS], 230),
    "Training and submitting": ([__file__, "--train"], 140),
    "Benchmarks": (["-m", "benchmarks", "dynedge", "lstm", "iseecube"], 200),
}


def train() -> None:
    """Published sizes in a T4's precision and memory; a small recipe on every GPU; a submission."""
    devices = choose_devices()
    on_gpu = devices[0].type == "cuda"
    for device in devices if on_gpu else []:
        total = torch.cuda.get_device_properties(device).total_memory
        torch.cuda.set_per_process_memory_fraction(min(T4_BYTES / total, 1.0), device)
    with tempfile.TemporaryDirectory() as folder:
        data, out = kit.simulate(Path(folder, "data"), 60_000, 3), Path(folder)
        events, precision = (512, "float16") if on_gpu else (4, "float32")
        for name in ("sensor-transformer", "dynedge", "lstm", "iseecube", "icemix"):
            kit.train(
                name, data, out=out / name, steps=4, step_events=events, precision=precision,
                validations=1, validation_events=events,
            )  # fmt: skip
            if on_gpu:
                print(f"Peak memory: {torch.cuda.max_memory_allocated() / 1e9:.1f} GB")
                torch.cuda.reset_peak_memory_stats()
        torch.cuda.empty_cache()
        run = kit.train(
            "sensor-transformer-small", data, out=out / "m", minutes=0.3, processes=len(devices)
        )
        assert run.score < 1.4, "the model has not learnt"
        print(kit.submit(data, out=out / "submission.csv"))


def stage(arguments: list[str], seconds: int) -> tuple[str, str]:
    """Its verdict and its output."""
    environment = {"KIT_BENCHMARK_SECONDS": "0.5", "PYTHONPATH": str(ROOT), **os.environ}
    command, began = [sys.executable, "-u", *arguments], time.monotonic()
    with tempfile.TemporaryFile("w+") as log:
        try:
            done = subprocess.run(
                command, cwd=ROOT, env=environment, stdout=log, stderr=log, timeout=seconds
            )
            verdict = "FAILED" if done.returncode else "passed"
        except subprocess.TimeoutExpired:
            verdict = "FAILED to finish"
        log.seek(0)
        return f"{verdict} in {time.monotonic() - began:.0f} s", log.read()


def main() -> None:
    gpus = [torch.cuda.get_device_name(d) for d in choose_devices() if d.type == "cuda"]
    if not gpus and "--cpu" not in sys.argv:
        sys.exit("No GPU works here. To rehearse on the CPU: python scripts/gpu_check.py --cpu")
    machine = ", ".join(gpus) or "NO GPU"
    lines = [f"# icecube-kit {kit.__version__} on {machine}, torch {torch.__version__}"]
    REPORT.parent.mkdir(exist_ok=True)
    failed = False
    for title, (arguments, seconds) in STAGES.items():
        verdict, output = stage(arguments, seconds)
        print(f"{title}: {verdict}", flush=True)
        lines += [f"## {title}: {verdict}", f"```\n{output.strip()}\n```"]
        REPORT.write_text("\n\n".join(lines) + "\n", "utf-8")
        failed |= verdict.startswith("FAILED")
    print(f"Wrote {REPORT}")
    sys.exit(failed)


if __name__ == "__main__":
    train() if "--train" in sys.argv else main()
