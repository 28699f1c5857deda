"""Held-out RNA sequences are really held out, or the kit says that they are not."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from kit import rna
from kit.rna.splits import clusters, split

STORED = Path(__file__).with_name("format-1") / "rna-run"
EXACT = {"precision": "float32", "device": "cpu"}
TINY = {"steps": 4, "width": 16, "step_events": 4, "validations": 2, "quiet": True, **EXACT}


def measured(texts):
    plain = rna.Sequences.of(texts)
    values = (np.arange(2 * len(plain.bases)) % 7 / 7).reshape(-1, 2).astype("f2")
    return replace(plain, reactivity=values, error=values / 4, clean=np.ones(len(plain), bool))


def letters(rng, length):
    return "".join(rng.choice(list("ACGU"), length))


def mutants():
    """The stored run's data."""
    parents = [
        "GGACUUCGAGUCAAGCAUGCAUCCGAUAGC",
        "AUCGGCUAAGCUUGACCGUAACGGUUCAGA",
        "CCAUGAGUUCGGAUACCGAUUGCAGCUAAU",
    ]
    return measured([p[:i] + "A" + p[i + 1 :] for p in parents for i in range(30) if p[i] != "A"])


RELATIVES = {
    "point mutants": lambda p: [p[:i] + "A" + p[i + 1 : 100] for i in range(100)],
    "indels": lambda p: [p[:i] + "GG" * (i % 2) + p[i + 3 : 100] for i in range(0, 90, 3)],
    "windows": lambda p: [p[i : i + 100] for i in range(0, 200, 20)],
}


@pytest.mark.parametrize("flank", [24, 60])
@pytest.mark.parametrize("relatives", RELATIVES.values(), ids=RELATIVES)
def test_relatives_stay_together_despite_flanks_and_barcodes(relatives, flank):
    rng = np.random.default_rng(0)
    families = [relatives(letters(rng, 300)) for _ in range(30)]
    families += [[letters(rng, 100)] for _ in range(300)]
    family = np.repeat(np.arange(len(families)), [len(members) for members in families])
    start, end = letters(rng, flank), letters(rng, flank)
    library = measured([start + t + letters(rng, 20) + end for own in families for t in own])
    training, held = split(library)
    assert not set(family[training.ids.astype(int)]) & set(family[held.ids.astype(int)])
    assert 0.06 < len(held) / len(library) < 0.14 and len(training) + len(held) == len(library)
    assert len(set(clusters(library))) == len(families)
    assert set(split(library[rng.permutation(len(library))])[1].ids) == set(held.ids)


def test_windows_that_tile_a_genome_are_held_out_in_long_stretches():
    genome = letters(np.random.default_rng(0), 40_000)
    held = split(measured([genome[i : i + 100] for i in range(0, 39_900, 20)]))[1]
    assert 100 < len(held) < 300 and (np.diff(held.ids.astype(int)) > 1).sum() < 5


def test_training_holds_out_one_parents_mutants(tmp_path):
    run = rna.train(mutants(), out=tmp_path / "m", **TINY)
    assert run.model.card["validation"]["events"] == len(split(mutants())[1]) in (22, 23)


def test_a_single_family_still_trains_and_is_announced(capsys):
    training, held = split(mutants()[:22])
    assert len(training) > len(held) > 0 and "near-duplicates" in capsys.readouterr().out


def test_the_real_libraries_hold_out_no_near_duplicate(reference):
    parts = split(rna.read_train(reference / "rna/train_PK90_Twist.csv.gz"))
    training, held = (part.bases.reshape(-1, 155)[:, 26:116] for part in parts)
    assert min((training != design).sum(axis=1).min() for design in held) > 4
    assert 0.08 < len(held) / (len(held) + len(training)) < 0.12


@pytest.fixture(scope="module")
def unrelated():
    rng = np.random.default_rng(0)
    return measured([letters(rng, 30) for _ in range(600)])


@pytest.fixture(scope="module")
def first(unrelated, tmp_path_factory):
    """A run on every third sequence, and the rows that it learnt."""
    run = rna.train(unrelated[::3], out=tmp_path_factory.mktemp("first") / "m", **TINY)
    return run, split(unrelated[::3])[0].ids.astype(int)


def test_evaluate_counts_every_learnt_sequence_and_no_other(unrelated, first, capsys):
    run, learnt = first
    others = np.setdiff1d(np.arange(600), learnt)
    rna.evaluate(unrelated[others], run.path)
    assert not capsys.readouterr().out
    renamed = rna.Sequences.of([t.lower() for t in unrelated[[*others[:50], learnt[7]]].texts])
    rna.evaluate(measured(renamed), run.path)
    assert "trained on 1 of these 51 sequences" in capsys.readouterr().out


def test_blend_and_init_score_only_what_was_not_learnt(unrelated, first, tmp_path, capsys):
    (run, learnt), held = first, split(unrelated, fold=3)[1]
    fresh = held[~np.isin(held.ids.astype(int), learnt)]
    count = f"trained on {len(held) - len(fresh)} of these {len(held)} sequences"
    blend = rna.blend(run.path, unrelated, out=tmp_path / "blend", fold=3, **EXACT)
    assert count in repr(blend)
    assert blend.score == pytest.approx(rna.score(rna.predict(run, fresh, **EXACT), fresh))

    child = rna.train(unrelated, out=tmp_path / "m", init=run.path, fold=3, **TINY)
    assert count in capsys.readouterr().out
    assert child.model.card["validation"]["events"] == len(fresh)
    rna.evaluate(held, child.path)  # it remembers what its parent learnt
    assert count in capsys.readouterr().out


def test_the_shipped_models_know_their_training_sequences(reference, capsys):
    library = rna.read_train(reference / "rna/train_PK90_Twist.csv.gz").passing
    for path in rna.shipped_weights().glob("*.safetensors"):
        (warning,) = rna.splits.overlap_warnings(library[:1], [("it", rna.load(path).card)])
        assert "trained on 1 of these 1" in warning
    rna.evaluate(mutants(), rna.shipped_weights() / "sequence.safetensors")
    assert not capsys.readouterr().out


def test_a_model_without_a_record_and_its_child_say_so(unrelated, tmp_path, capsys):
    old = STORED / "finished.safetensors"
    child = rna.train(unrelated, out=tmp_path / "m", init=old, **TINY | {"width": 4})
    assert "cannot know" in capsys.readouterr().out
    for path in (old, child.path):
        rna.evaluate(mutants(), path, **EXACT)
        said = capsys.readouterr().out
        assert "cannot know" in said and "trained on at least 20 of" in said
    # Its blend is fitted on the sequences that it held out, by their letters.
    blend = rna.blend(old, mutants(), out=tmp_path / "blend", **EXACT)
    assert blend.score == pytest.approx(0.27263, abs=1e-5)


def test_a_stored_checkpoint_goes_on_to_the_same_model(tmp_path):
    options = TINY | {"width": 4}
    rna.train(mutants(), out=tmp_path / "m", resume=STORED, minutes=1e-9, **options)
    run = rna.train(mutants(), out=tmp_path / "m", resume=True, **options)
    expected = np.loadtxt(STORED / "expected.csv", delimiter=",")
    np.testing.assert_allclose(rna.predict(run, "GGGGAAAACCCCU", **EXACT), expected, atol=1e-4)
    assert run.score == pytest.approx(0.27263, abs=1e-4)
