"""Write a team's data set with the published files' names, keys and shapes, and random weights."""

from collections.abc import Callable
from pathlib import Path

import torch

Shapes = dict[str, list[int]]

FIRST_PLACE = {  # blocks, and whether it is the bare form
    "base1-4l-lr2-batch1000-splitModel2-650x14-retryFromStart2-last.pth": (4, False),
    "base1-4l-splitModel2-650x2-theta10-retryFromStart3-last.pth": (4, False),
    "base1-3l300p500b-noPP-650x2-retryFromStart2-epoch1299-val_tloss0.999595.ckpt": (3, True),
    "base1-3l250p4n-batch1000-650x8-retryFromStart1-avg.pth": (3, False),
    "base1-4l-splitModel2-650x12-retryFromStart4-retry1-last.pth": (4, False),
    "base1-4l4D500p-batch500-splitModel2-650x20-retry4-last.pth": (4, False),
}
STACK = "base5-ens32-6model-3layer-659batch-last.pth"
SECOND_PLACE = {  # width, Fourier size, head size, main blocks, and whether it has the stem
    "baselineV3_BE_globalrel_d32_0_6ema.pth": (768, 192, 32, 12, False),
    "baselineV3_BE_globalrel_d64_0_3emaFT_2.pth": (768, 192, 64, 12, False),
    "VFTV3_4RELFT_7.pth": (768, 192, 32, 12, False),
    "V22FT6_1.pth": (384, 128, 32, 8, True),
    "V23FT5_6.pth": (768, 192, 64, 12, True),
}


def _layer(name: str, out: int, *width: int) -> Shapes:
    """A linear layer or, without a width, a LayerNorm."""
    return {f"{name}.weight": [out, *width], f"{name}.bias": [out]}


def _normed(name: str, width: int, hidden: int, out: int) -> Shapes:
    first = _layer(f"{name}.0", hidden, width) | _layer(f"{name}.1", hidden)
    return first | _layer(f"{name}.3", out, hidden) | _layer(f"{name}.4", out)


def _attention(name: str, width: int) -> Shapes:
    joint = {f"{name}.in_proj_weight": [3 * width, width], f"{name}.in_proj_bias": [3 * width]}
    return joint | _layer(f"{name}.out_proj", width, width)


def _heads(width: int) -> Shapes:
    return _layer("_tasks.0._affine", 3, width) | _layer("_tasks.1._affine", 3, width)


def tito(blocks: int, bare: bool, shrink: int = 1) -> Shapes:
    width, hidden, post, last = (size // shrink for size in (256, 2048, 336, 128))
    shapes = _layer("_gnn._readout.0", width, width if bare else width + 11)
    shapes |= _layer("_gnn._readout.2", last, width) | _heads(last)
    if not bare:
        shapes |= _layer("_gnn._post_processing.0", post, width)
        shapes |= _layer("_gnn._post_processing.2", width, post)
    for block in range(blocks):
        conv = f"_gnn._conv_layers.{block}"
        shapes |= _layer(f"{conv}.nn.0", width, 3 * (width if block else 6))
        shapes |= _layer(f"{conv}.nn.2", width, width) | _layer(f"{conv}.norm1", width)
        layer = f"{conv}._transformer_encoder.layers.0"
        shapes |= _attention(f"{layer}.self_attn", width)
        shapes |= _layer(f"{layer}.linear1", hidden, width) | _layer(f"{layer}.norm1", width)
        shapes |= _layer(f"{layer}.linear2", width, hidden) | _layer(f"{layer}.norm2", width)
    return shapes


def stack(shrink: int = 1) -> Shapes:
    width = 512 // shrink
    shapes = _layer("_mlp.0", width, 6 * (8 + 128 // shrink)) | _layer("_mlp.3", width, width)
    return shapes | _layer("_mlp.6", width, width) | _heads(width)


def icemix(width: int, size: int, head: int, blocks: int, stem: bool, shrink: int = 1) -> Shapes:
    width, size, head = width // shrink, size // shrink, max(head // shrink, 8)
    shapes = {"extractor.aux_emb.weight": [2, size // 2], "cls_token.weight": [1, width]}
    shapes |= _layer("extractor.proj.0", 6 * size, 6 * size) | _layer("extractor.proj.1", 6 * size)
    shapes |= _layer("extractor.proj.3", width // 2 if stem else width, 6 * size)
    shapes |= _layer("rel_pos.proj", head, head) | _layer("proj_out", 3, width)
    for name in [*(f"sandwich.{n}" for n in range(4)), *(f"blocks.{n}" for n in range(blocks))]:
        shapes |= _layer(f"{name}.mlp.fc1", 4 * width, width) | _layer(f"{name}.norm1", width)
        shapes |= _layer(f"{name}.mlp.fc2", width, 4 * width) | _layer(f"{name}.norm2", width)
        if name.startswith("sandwich"):
            shapes |= {f"{name}.attn.proj_{part}.weight": [width, width] for part in "qkv"}
            shapes |= _layer(f"{name}.attn.proj", width, width)
        else:
            shapes |= _attention(f"{name}.attn", width)
            shapes |= {f"{name}.gamma_1": [width], f"{name}.gamma_2": [width]}
    if stem:
        first, hidden, out = 128 // shrink, 336 // shrink, 256 // shrink
        shapes |= {f"extractor.{name}.scale": [1] for name in ("pos", "emb_charge", "time", "emb2")}
        shapes |= _normed("local_root._conv_layers.0.nn", 46, first, out)
        for layer in (1, 2, 3):
            shapes |= _normed(f"local_root._conv_layers.{layer}.nn", 2 * out, hidden, out)
        shapes |= _normed("local_root._post_processing", 23 + 4 * out, hidden, width // 2)
        shapes |= _layer("local_root._readout.0", first, width // 2)
        shapes |= _layer("local_root._readout.1", first)
    return shapes


def write(files: dict[str, Shapes], folder: Path) -> Path:
    folder.mkdir(parents=True)
    generator = torch.Generator().manual_seed(0)
    for name, shapes in files.items():
        state = {key: torch.randn(shape, generator=generator) for key, shape in shapes.items()}
        for key, z in state.items():
            if z.ndim > 1:
                state[key] = z / z.shape[-1] ** 0.5
            else:
                state[key] = 0.05 * z if key.endswith("bias") else 1 + 0.1 * z
        wrapped = {"state_dict": state, "epoch": 1299} if name.endswith(".ckpt") else state
        torch.save(wrapped, folder / name)
    return folder


def first_place(folder: Path, shrink: int = 1) -> Path:
    files = {name: tito(*form, shrink) for name, form in FIRST_PLACE.items()}
    return write(files | {STACK: stack(shrink)}, folder)


def second_place(folder: Path, shrink: int = 1) -> Path:
    return write({name: icemix(*form, shrink) for name, form in SECOND_PLACE.items()}, folder)


SETS: dict[str, Callable[..., Path]] = {  # by the data sets' slugs on Kaggle
    "icecubedatas": first_place,
    "ice-cube-final-models": second_place,
}
