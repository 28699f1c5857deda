"""The Ribonanza track: each base's reactivity to two reagents, from an RNA's sequence.

It follows the competition's 10th place, on the kit's own loop, batching, model files and blending.
"""

from kit.rna.blend import blend
from kit.rna.ensemble import load_ensemble, shipped_weights
from kit.rna.evaluate import evaluate
from kit.rna.features import Features, structure_features
from kit.rna.files import read_test, read_train
from kit.rna.metric import score
from kit.rna.network import load
from kit.rna.prediction import mutate_and_map, predict
from kit.rna.recipes import build
from kit.rna.sequences import Sequences
from kit.rna.submit import submit
from kit.rna.synthetic import find_files
from kit.rna.train import train

__all__ = [
    "Features", "Sequences", "blend", "build", "evaluate", "find_files", "load", "load_ensemble",
    "mutate_and_map", "predict", "read_test", "read_train", "score", "shipped_weights",
    "structure_features", "submit", "train",
]  # fmt: skip
