"""Start `kit train` on several processes, from a terminal or from a notebook."""

import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

from kit.data.folder import DataFolder
from kit.errors import KitError
from kit.files import PACKAGE
from kit.models.own_code import own_code


def launch(
    processes: int,
    recipe: str,
    architecture: str,
    data: DataFolder,
    out: Path,
    options: dict[str, Any],
    changes: dict[str, Any],
) -> None:
    """Run torchrun as a subprocess: forking would fail once a notebook has touched CUDA."""
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={processes}"]
    command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command += ["-m", "--", "kit", "train", recipe, f"--data={data.path}", f"--out={out}"]
    command += [f"--{name}={value}" for name, value in options.items() if value is not None]
    command += [f"--set={name}={json.dumps(value)}" for name, value in changes.items()]
    command += [f"--code={file}" for file in own_code(architecture)]
    # A notebook's sys.path does not reach a subprocess, and a subprocess's output not a notebook.
    path = os.pathsep.join(filter(None, [str(PACKAGE.parent), os.environ.get("PYTHONPATH")]))
    environment = {
        "OMP_NUM_THREADS": "1",
        **os.environ,
        "PYTHONPATH": path,
        "PYTHONUNBUFFERED": "1",
    }
    pipes: dict[str, Any] = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, env=environment, **pipes) as torchrun:
        try:
            errors = _relay(torchrun)
        except BaseException:
            torchrun.terminate()
            raise
    if torchrun.returncode:
        raise KitError(
            errors[0] if errors else f"torchrun ended with status {torchrun.returncode}."
        )


def _relay(process: "subprocess.Popen[str]") -> list[str]:
    """Print the ranks' output up to the kit's first error, which torchrun would bury in its own."""
    errors = []
    for line in process.stdout or []:
        if line.startswith("error: "):
            errors.append(line.removeprefix("error: ").strip())
        elif not errors:
            print(line, end="", flush=True)
    return errors
