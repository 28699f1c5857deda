"""Kaggle's rules for an upload. Its own client reports many breaches as success."""

import json
import re
from pathlib import Path

from kit.errors import KitError

NOTEBOOK_BYTES = 1_000_000
ID = r"[A-Za-z0-9][A-Za-z0-9_-]*/([a-z0-9][a-z0-9-]*)"


def validate(dataset: Path, kernel: Path) -> None:
    about = json.loads((dataset / "dataset-metadata.json").read_bytes())
    run = json.loads((kernel / "kernel-metadata.json").read_bytes())
    notebook = (kernel / run["code_file"]).read_bytes()
    ids = [about["id"], run["id"], *run["dataset_sources"]]
    if bad := [name for name in ids if not re.fullmatch(ID, name)]:
        raise KitError(f"{bad[0]!r} is not a Kaggle id: OWNER/SLUG, in letters, digits and dashes.")
    slug, kernel_slug = (name.split("/")[1] for name in ids[:2])
    odd = [
        p.name
        for p in dataset.iterdir()
        if p.is_dir() or not re.fullmatch(r"[\w.-]+", p.name, re.A)
    ]
    rules = {
        f"a data set is flat, and Kaggle would skip or rename {odd}": not odd,
        "a data set's slug and title have 6 to 50 characters": all(
            6 <= len(text) <= 50 for text in (slug, about["title"])
        ),
        "a data set has exactly one licence": [list(x) for x in about["licenses"]] == [["name"]],
        "a notebook's title has 5 to 50 characters and matches its slug": (
            5 <= len(run["title"]) <= 50 and run["title"].lower().replace(" ", "-") == kernel_slug
        ),
        "a submitting notebook has the internet switched off": run.get("enable_internet") is False,
        "a notebook is smaller than 1,000,000 bytes": len(notebook) < NOTEBOOK_BYTES,
        "a notebook has a kernelspec": "kernelspec" in json.loads(notebook)["metadata"],
    }
    if broken := [rule for rule, kept in rules.items() if not kept]:
        raise KitError(f"Kaggle would refuse this bundle: {'; '.join(broken)}.")
