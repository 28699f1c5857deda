"""Training, blending and submitting on the RNA track."""

import math
import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from conftest import run_kit

import kit
from kit import rna
from kit.rna.training import base_losses

TINY = {"width": 16, "stages": 1, "validations": 1, "quiet": True}


@pytest.fixture(scope="module")
def models(hairpins, tmp_path_factory):
    folder = tmp_path_factory.mktemp("rna")
    return [
        rna.train(
            hairpins.train,
            out=folder / f"{seed}.safetensors",
            steps=60,
            seed=seed,
            vary_errors=True,
            **TINY,
        )
        for seed in range(2)
    ]


def test_the_loss_equals_its_definition_and_masks_what_is_missing():
    predicted = torch.tensor([0.2, 0.2, 0.2, 0.2, 0.7], requires_grad=True)
    measured, sigma = torch.tensor([[0.7, 0.7, 3.0, math.nan, 0.7], [0.5, 0, 0, 0, 0]])
    losses = base_losses("error-aware", predicted, measured, sigma)
    assert losses.tolist() == pytest.approx([0.5 * math.erf(0.5**0.5), 0.5, 0.8, 0, 0])
    losses.sum().backward()
    assert predicted.grad.isfinite().all() and predicted.grad[3] == 0


def test_an_answer_depends_on_its_sequence_alone(hairpins):
    model, texts = rna.build(), ["A", "GCAU" * 180, *rna.read_train(hairpins.train)[:4].texts]
    together = rna.predict(model, texts, precision="float32", tokens=100_000)
    alone = np.vstack([rna.predict(model, text, precision="float32") for text in texts])
    np.testing.assert_allclose(together, alone, atol=1e-5)


def test_training_learns_and_members_vary_their_errors(models, hairpins):
    measured = rna.read_train(hairpins.train)
    constant = rna.score(np.full((len(measured.bases), 2), 0.1), measured)
    assert all(run.score < 0.9 * constant for run in models)
    assert len({run.model.card["measurements"]["error_scale"] for run in models}) == 2


def test_a_blend_reloads_and_scores_as_reported(models, hairpins, tmp_path, capsys):
    paths = [run.path for run in models]
    blend = rna.blend(paths, hairpins.train, out=tmp_path / "blend")
    held = rna.splits.split(rna.read_train(hairpins.train))[1]
    assert rna.evaluate(held, blend.path).iloc[-1, 0] == pytest.approx(blend.score, abs=1e-3)
    assert "WARNING" not in repr(blend) + capsys.readouterr().out
    assert "was trained on" in repr(rna.blend(paths, hairpins, out=tmp_path / "blend", fold=3))
    rna.evaluate(hairpins.train, blend.path)
    assert "was trained on" in capsys.readouterr().out


@pytest.mark.parametrize("name", ["s.csv", "s.csv.gz", "s.parquet"])
def test_the_submission_has_a_row_for_each_base(models, hairpins, tmp_path, monkeypatch, name):
    monkeypatch.setattr("kit.data.tables.CHUNK_BYTES", 1_000)
    test, out = pd.read_csv(hairpins.test), tmp_path / name
    rows = rna.submit(hairpins.test, out, models[0].path, precision="float32")
    table = pd.read_parquet(out) if "parquet" in name else pd.read_csv(out)
    assert list(table) == ["id", "reactivity_DMS_MaP", "reactivity_2A3_MaP"]
    assert table.id.tolist() == list(range(rows)) and rows == test.id_max.max() + 1
    expected = rna.predict(models[0].model, test.sequence, precision="float32")
    np.testing.assert_allclose(table.iloc[:, 1:], expected, atol=1e-4)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda t: t.assign(id_max=t.id_max + 1), "do not number"),
        (lambda t: pd.concat([t, t[:1]]), "id 0 belongs to more than one"),
        (lambda t: t[:0], "no sequences"),
    ],
)
def test_a_bad_test_file_leaves_the_earlier_submission(models, hairpins, tmp_path, change, cause):
    change(pd.read_csv(hairpins.test)).to_csv(tmp_path / "test.csv", index=False)
    (tmp_path / "s.csv").write_text("earlier")
    with pytest.raises(kit.KitError, match=cause):
        rna.submit(tmp_path / "test.csv", tmp_path / "s.csv", models[0].path)
    assert (tmp_path / "s.csv").read_text() == "earlier"


def test_without_viennarna_one_family_works_and_the_other_says_why(
    hairpins, tmp_path, monkeypatch, capsys
):
    for module in ("features", "inference"):
        monkeypatch.setattr(f"kit.rna.{module}.has_vienna", lambda: False)
    assert rna.submit(hairpins.test, tmp_path / "s.csv") > 0
    assert "sequence-only" in capsys.readouterr().out
    with pytest.raises(kit.KitError, match="pip install ViennaRNA"):
        rna.train(hairpins.train, out=tmp_path / "m.safetensors", profiles="exact")


def test_each_track_refuses_the_others_models(models, members, ensemble):
    for call, path in [(kit.load, models[0].path), (rna.load, members[0])]:
        with pytest.raises(kit.KitError, match="for other data"):
            call(path)
    for call, path in [(kit.load_ensemble, rna.shipped_weights()), (rna.load_ensemble, ensemble)]:
        with pytest.raises(kit.KitError, match="this command needs"):
            call(path)


def test_the_command_line_trains_with_features_and_predicts(hairpins, tmp_path):
    pytest.importorskip("RNA")
    model, out = tmp_path / "m.safetensors", tmp_path / "s.csv"
    options = ["--profiles", "sampled", "--pairs", "vienna", "--set", "width=16", "--steps", 3]
    assert run_kit("rna", "train", hairpins.train, "--out", model, *options).returncode == 0
    assert rna.load(model).inputs == rna.Features("sampled", "vienna")
    done = run_kit("rna", "predict", hairpins.test, "--out", out, "--weights", model)
    assert f"{len(pd.read_csv(out)):,} rows" in done.stdout


def test_the_shipped_models_know_that_a_mutation_frees_its_partner():
    pytest.importorskip("RNA")
    change = rna.mutate_and_map(None, "AAAAAAGACUGAUCGGAAACGAUCAGUCAAAAAA").mean(axis=2)
    left = np.arange(7, 14)
    assert change[left, 33 - left].mean() > 3 * abs(change[left, :4]).mean()
    assert sum(path.stat().st_size for path in rna.shipped_weights().iterdir()) < 5e6


def test_a_run_resumes_exactly_and_knows_what_its_parent_held_out(models, hairpins, tmp_path):
    options = {"init": models[0].path, "steps": 4, "fold": 3, "resume": True, **TINY}
    rna.train(hairpins.train, out=tmp_path / "cut", minutes=1e-9, **options)
    cut, whole = (rna.train(hairpins.train, out=tmp_path / n, **options) for n in ("cut", "whole"))
    torch.testing.assert_close(cut.model.state_dict(), whole.model.state_dict(), atol=0, rtol=0)
    before = models[0].model.state_dict()
    assert not any(torch.equal(t, before[name]) for name, t in cut.model.state_dict().items())
    assert rna.blend([cut.path], hairpins.train, out=tmp_path / "blend", fold=3).notes


def test_when_a_member_gives_nan_the_others_answer(models, capsys):
    good, broken = models[0].model, rna.build()
    broken.embed.bias.data[0] = math.nan
    found = rna.predict(rna.Ensemble([good, broken], [0.0, 1.0]), "GGAAC")
    np.testing.assert_allclose(found, rna.predict(good, "GGAAC"), atol=1e-6)
    assert "5 bases lacked" in capsys.readouterr().out
    with pytest.raises(kit.KitError, match="No model"):
        rna.predict(broken, "GGAAC")


def test_the_blends_curves_end_at_each_family_alone(hairpins, tmp_path, monkeypatch):
    pytest.importorskip("RNA")
    monkeypatch.setattr("kit.rna.inference.FEWEST_TO_FIT", 1)
    blend = rna.blend([rna.shipped_weights()], hairpins.train, out=tmp_path / "blend")
    alone = blend.by_size.iloc[-1]
    assert blend.by_share[[1.0, 0.0]].tolist() == pytest.approx(
        alone[["sequence only", "with features"]].tolist()
    )
    assert blend.score <= blend.by_share.min() + 1e-4


def constant(path, value, **changes):
    """The file of a model that gives every base the same reactivity."""
    model = rna.build(width=16, **changes)
    model.out.weight.data.zero_()
    model.out.bias.data.fill_(math.log(value / (1 - value)))
    return kit.save(model, path)


def test_a_blend_that_loses_gives_its_best_member(models, hairpins, tmp_path):
    blend = rna.blend([constant(tmp_path / "bad", 0.99), models[0]], hairpins, out=tmp_path / "b")
    assert blend.weights.tolist() == [0, 1] and "loses to its best member" in repr(blend)
    np.testing.assert_allclose(rna.predict(blend, "GGAAC"), rna.predict(models[0], "GGAAC"), 1e-6)


@pytest.mark.parametrize(("sequences", "share"), [(10, 0.5), (100, 0.6)])
def test_few_sequences_give_the_plain_mean(tmp_path, sequences, share):
    rng = np.random.default_rng(0)
    plain = rna.Sequences.of(["".join(rng.choice(list("ACGU"), 20)) for _ in range(800)])
    values = np.full((len(plain.bases), 2), 0.4, "f2")
    measured = replace(plain, reactivity=values, error=values, clean=np.ones(800, bool))
    for name in plain.ids:
        (tmp_path / f"{name}.txt").touch()
    paths = [constant(tmp_path / "a", 0.2), constant(tmp_path / "b", 0.7, pairs="files")]
    options = {"sequences": sequences, "pair_files": tmp_path, "precision": "float32"}
    blend = rna.blend(paths, measured, out=tmp_path / "blend", **options)
    assert blend.weights["a"] == pytest.approx(share, abs=0.01)
    assert ("too few" in repr(blend)) == (sequences == 10)


def test_natural_calls_work(models, hairpins, tmp_path):
    each = [rna.predict(run, "GGAAC") for run in models]
    both = rna.predict([str(run.path) for run in models], "GGAAC")
    np.testing.assert_allclose(both, np.mean(each, axis=0), atol=1e-6)
    blend = rna.blend(str(models[0].path.parent), str(hairpins.train), out=tmp_path / "blend")
    assert blend.weights.index.tolist() == ["0", "1"] and len(repr(rna.load_ensemble(blend))) < 40


@pytest.mark.parametrize(
    ("call", "remedy"),
    [
        (lambda run, files: rna.predict("", "ACGU"), "None for the shipped"),
        (lambda run, files: rna.predict("ACGU", run.model), "weights must be"),
        (lambda run, files: rna.predict(run, files.test), "rna.submit"),
        (lambda run, files: rna.evaluate(run.path, files.train), "then the weights"),
        (lambda run, files: rna.evaluate(run.model, files.train), "Name a file"),
        (lambda run, files: rna.evaluate(rna.Sequences.of("ACGU"), run), "no measurements"),
        (lambda run, files: rna.train(rna.Sequences.of("ACGU"), out="m"), "no measurements"),
        (lambda run, files: rna.train(files, out="m", init=run.model), "kit.save"),
        (lambda run, files: rna.blend([run.model], files, out="b"), "kit.save"),
        (lambda run, files: rna.blend("", files, out="b"), "Give the path"),
        (lambda run, files: rna.score(np.zeros((3, 2)), files), "shape"),
        (lambda run, files: rna.structure_features("ACGU", "exact"), "rna.Features"),
        (lambda run, files: rna.mutate_and_map(run, ["AC", "GU"]), "one sequence"),
    ],
)
def test_other_natural_calls_get_the_remedy(models, hairpins, call, remedy):
    with pytest.raises(kit.KitError, match=remedy):
        call(models[0], hairpins)


def test_the_command_line_refuses_empty_weights(hairpins, tmp_path):
    done = run_kit("rna", "predict", hairpins.test, "--out", tmp_path / "s.csv", "--weights", "")
    assert done.returncode and "weights must be" in done.stderr


def test_a_submission_never_replaces_its_test_file(models, hairpins, tmp_path):
    test = shutil.copy(hairpins.test, tmp_path)
    for named in (test, tmp_path):
        with pytest.raises(kit.KitError):
            rna.submit(named, test, models[0])
    assert pd.read_csv(test).equals(pd.read_csv(hairpins.test))
