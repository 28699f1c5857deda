"""Training, blending and submitting on the RNA track."""

import math

import numpy as np
import pandas as pd
import pytest
import torch
from conftest import ROOT, run_kit

import kit
from kit import rna
from kit.rna.metric import base_losses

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
    assert not blend.notes and "WARNING" not in capsys.readouterr().out
    assert rna.blend(paths, hairpins.train, out=tmp_path / "blend", fold=3).notes
    rna.evaluate(hairpins.train, blend.path)
    assert "was trained on" in capsys.readouterr().out


@pytest.mark.parametrize("name", ["s.csv", "s.csv.gz", "s.parquet"])
def test_the_submission_has_a_row_for_each_base(models, hairpins, tmp_path, monkeypatch, name):
    monkeypatch.setattr("kit.data.csv_files.CHUNK_BYTES", 1_000)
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
    for module in ("features", "ensemble"):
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


def test_only_the_command_line_imports_the_track():
    core = [p for p in (ROOT / "kit").rglob("*.py") if p.parent.name != "rna"]
    assert [p.name for p in core if "kit.rna" in p.read_text("utf-8")] == ["cli_rna.py"]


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
    found = rna.predict(rna.ensemble.Ensemble([good, broken], [0.0, 1.0]), "GGAAC")
    np.testing.assert_allclose(found, rna.predict(good, "GGAAC"), atol=1e-6)
    assert "5 bases lacked" in capsys.readouterr().out
    with pytest.raises(kit.KitError, match="No model"):
        rna.predict(broken, "GGAAC")


def test_the_blends_curves_end_at_each_family_alone(hairpins, tmp_path):
    pytest.importorskip("RNA")
    blend = rna.blend([rna.shipped_weights()], hairpins.train, out=tmp_path / "blend")
    alone = blend.by_size.iloc[-1]
    assert blend.by_share[[1.0, 0.0]].tolist() == pytest.approx(
        alone[["sequence only", "with features"]].tolist()
    )
    assert blend.score <= blend.by_share.min() + 1e-4
