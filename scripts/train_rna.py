"""Train and blend the shipped RNA models: python scripts/train_rna.py FOLDER

It needs the Das Lab's measurements in KIT_REFERENCE_DATA, and resumes where it was interrupted.
The first stage learns the 170-base library alone and is scored on the other; the second goes on
with both. To ship the result, copy FOLDER/both/ensemble into weights/rna/.
"""

import os
import sys
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from kit import rna

STRUCTURE = {"profiles": "sampled", "pairs": "vienna"}
MEMBERS: dict[str, dict[str, Any]] = {
    "sequence": {},
    "sequence-mae": {"loss": "mae"},
    "features": STRUCTURE,
    "features-mae": {"loss": "mae", **STRUCTURE},
}
SECOND_STAGE = {"steps": 900, "learning_rate": 0.005, "vary_errors": True}
MOST_MUTANTS = 120  # of one parent, since its thousand others teach little more


def families(data: Path) -> pd.Series:
    """By sequence id: a mutant's parent, a 2,000-base stretch of a virus, or a design's author."""
    first, second = (
        pd.read_csv(data / f"names_{library}.csv.gz", index_col="sequence_id").design_name
        for library in ("15k", "PK90")
    )
    virus = first.str.extract(r"^([A-Z_]+\d+\.\d)\D.*?(\d+)-\d+_").dropna()
    stretches = "virus " + virus[0] + " " + (virus[1].astype(int) // 2_000).astype(str)
    parents = "parent " + first.drop(virus.index).str.split("_").str[0]
    return pd.concat([stretches, parents, "author " + second.str.split("|").str[-1].str.strip()])


def thinned(measured: rna.Sequences, family: pd.Series) -> rna.Sequences:
    shuffled = family.sample(frac=1, random_state=0)
    spare = shuffled.str.startswith("parent") & (
        shuffled.groupby(shuffled).cumcount() >= MOST_MUTANTS
    )
    return measured[np.flatnonzero(~pd.Index(measured.ids).isin(shuffled.index[spare]))]


def main(folder: Path, data: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    family = families(data).rename("family")
    family.to_csv(table := folder / "families.csv")
    first, others = data / "train_15k.csv.gz", sorted(data.glob("train_PK90_*.csv.gz"))
    for stage, files in [("first", [first]), ("both", [first, *others])]:
        measured = thinned(rna.read_train(files), family)
        paths = [folder / stage / f"{name}.safetensors" for name in MEMBERS]
        for seed, (path, changes) in enumerate(zip(paths, MEMBERS.values(), strict=True)):
            if stage == "both":
                changes = SECOND_STAGE | {"init": folder / "first" / path.name, "seed": seed}
            rna.train(measured, out=path, families=table, resume=True, validations=1, **changes)
        print(rna.blend(paths, measured, families=table, out=folder / stage / "ensemble"))
        for weights in [*paths, folder / stage / "ensemble"] if stage == "first" else []:
            scores = rna.evaluate(data / "train_PK90_Twist.csv.gz", weights)
            print(f"{weights.name} on PK90_Twist:\n{scores}")


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(os.environ["KIT_REFERENCE_DATA"]) / "rna")
