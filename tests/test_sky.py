"""Distributions over the sky: learning them, their radii, and calibrating one from confidence."""

import json

import numpy as np
import pytest
import torch
from conftest import ROOT, TINY
from scipy.stats import vonmises_fisher

import kit
from kit.ensemble.sky import Sky, calibrate, pooled
from kit.models.heads import SkyMixture
from kit.training.losses import negative_log_likelihood

MEANS = kit.unit(np.array([[0.3, 0.2, 0.9], [0.5, 0.2, 0.8], [-1, 0, 0]]))
KAPPAS, WEIGHTS = np.array([3_000.0, 40, 2]), np.array([0.5, 0.3, 0.2])
SKY = Sky(MEANS[None], KAPPAS[None], WEIGHTS[None], np.array([0.4]))
QUICK = {"steps": 3, "step_events": 32, "validation_events": 20, "quiet": True}


def anywhere(count, rng):
    return kit.unit(rng.normal(size=(count, 3)))


def test_radii_hold_their_share_of_random_draws():
    rng, centre = np.random.default_rng(0), kit.unit(np.array([[0.31, 0.2, 0.9]]))
    parts = zip(MEANS, KAPPAS, WEIGHTS, strict=True)
    draws = np.vstack([vonmises_fisher(m, k).rvs(int(30_000 * w), rng) for m, k, w in parts])
    everything = np.vstack([draws, anywhere(20_000, rng)])
    for sky, points in [(SKY, draws), (SKY.with_background(), everything)]:
        held = kit.angular_error(points, centre)[:, None] <= sky.radii(centre, [0.25, 0.68, 0.9])
        np.testing.assert_allclose(held.mean(axis=0), [0.25, 0.68, 0.9], atol=0.02)


def test_the_head_and_the_sky_agree_with_scipys_density():
    head = SkyMixture([4], "gelu")
    mixture = head.mixture(torch.randn(1, head.size, generator=torch.Generator().manual_seed(0)))
    means, kappas, weights = (
        mixture.means[0].double(),
        mixture.kappas[0],
        mixture.log_weights[0].exp(),
    )
    points = kit.unit(means.numpy() + 0.05)
    parts = zip(kit.unit(means), kappas.tolist(), weights.tolist(), strict=True)
    expected = sum(w * vonmises_fisher(m, k).pdf(points) for m, k, w in parts)
    sky = Sky(means[None].numpy(), kappas[None].numpy(), weights[None].numpy(), np.zeros(1))
    np.testing.assert_allclose(sky.density(0, points), expected, rtol=1e-4)
    np.testing.assert_allclose(mixture.log_density(torch.tensor(points)).exp(), expected, rtol=1e-3)


@pytest.mark.parametrize("flagged", [False, True])
def test_background_and_sharpness_are_learnt_from_labels_alone_or_with_the_flag(flagged):
    rng, head = np.random.default_rng(0), SkyMixture([4], "gelu")
    truth = np.vstack([vonmises_fisher(MEANS[0], 200).rvs(1_400, rng), anywhere(600, rng)])
    flag = torch.arange(2_000) >= 1_400 if flagged else None
    output = torch.zeros(1, head.size)
    output[0, :3] = torch.tensor(MEANS[0])
    optimizer = torch.optim.Adam([output.requires_grad_()], 0.05)
    for _ in range(300):
        optimizer.zero_grad()
        negative_log_likelihood(head.mixture(output), torch.tensor(truth), flag).mean().backward()
        optimizer.step()
    means, kappas, log_weights, background = (x.detach() for x in head.mixture(output))
    sky = Sky(means.numpy(), kappas.numpy(), log_weights.exp().numpy(), np.zeros(1))
    assert background.sigmoid().item() == pytest.approx(0.3, abs=0.04)
    assert sky.radii(MEANS[:1], 0.68).item() == pytest.approx((2.28 / 200) ** 0.5, rel=0.12)


def test_members_are_pooled_by_weight_and_by_their_belief_in_the_light():
    def member(kappa, background):
        return np.array([[0, 0, 1, kappa, 1, background], [np.nan] * 6])

    sky = pooled([member(100, 0.5), member(10, 0.0)], [0.8, 0.2])
    np.testing.assert_allclose(sky.weights[0], [2 / 3, 1 / 3])
    np.testing.assert_allclose(sky.background, [0.4, 1])
    assert sky.radii(np.eye(3)[:2], 0.5)[1] == pytest.approx(np.pi / 2, abs=0.05)


def test_a_calibration_leaves_out_the_unrelated_share():
    def events(seed):
        rng = np.random.default_rng(seed)
        truth, sureness = anywhere(20_000, rng), rng.uniform(0.1, 1, 20_000)
        found = kit.unit(truth + rng.normal(size=truth.shape) * 0.03 / sureness[:, None])
        unrelated = rng.random(len(truth)) > sureness
        truth[unrelated] = anywhere(unrelated.sum(), rng)
        return found * sureness[:, None], truth, unrelated

    calibration, (vectors, truth, unrelated) = calibrate(*events(0)[:2]), events(1)
    sky = calibration.at(vectors)
    held = kit.angular_error(vectors, truth)[:, None] <= sky.radii(vectors, [0.68, 0.9])
    np.testing.assert_allclose(held[~unrelated].mean(axis=0), [0.68, 0.9], atol=0.05)
    assert np.abs(sky.background - (1 - np.linalg.norm(vectors, axis=1))).mean() < 0.04


def test_a_stored_ensemble_keeps_its_radii_even_when_saved_again(tmp_path):
    stored = ROOT / "tests/format-1"
    lengths, radii = json.loads((stored / "ensemble.json").read_text())["radius"].values()
    vectors = np.outer(lengths, [1, 0, 0])
    for folder in (stored, kit.save_ensemble(kit.load_ensemble(stored), tmp_path / "again")):
        sky = kit.load_ensemble(folder).calibration.at(vectors)
        np.testing.assert_allclose(sky.with_background().radii(vectors, 0.68)[:, 0], radii, 0.01)
        assert np.isnan(sky.background).all()


def test_only_true_labels_train_a_distribution(data, members, tmp_path):
    def own(model, batch):
        return (model(batch) - batch.direction).norm(dim=1)

    options = QUICK | TINY | {"head": "sky-mixture", "out": tmp_path / "m"}
    for changes, learnt in [({}, True), ({"loss": own}, False), ({"teacher": members[0]}, False)]:
        assert kit.train("dynedge-small", data, **options, **changes).model.has_sky == learnt
    shipped = kit.shipped_weights() / "transformer.safetensors"
    tuned = kit.train("finetune", data, out=tmp_path / "t", init=shipped, loss=own, **QUICK)
    assert not tuned.model.has_sky


def test_thinning_the_unrelated_events_leaves_their_share_of_the_loss(data, real, tmp_path):
    """A loss that is least where an output equals the share of them, 1/2, and not 1/5."""

    def loss(model, batch):
        return (model.head.out.bias[0] - batch.unrelated.float()).square()

    options = {"steps": 150, "learning_rate": 0.05, "validations": 1, "validation_events": 5}
    run = kit.train("lstm-small", data, out=tmp_path / "m", loss=loss, width=4, **QUICK | options)
    assert run.model.head.out.bias[0].item() == pytest.approx(0.5, abs=0.07)
    assert kit.open_data(real).batch("train", 1).unrelated is None


def test_the_shipped_weights_know_how_sure_they_are(reference):
    table = kit.evaluate(reference / "deepcore-simulation", radius=True).events
    assert table.error.mean() < 0.74
    assert 0.63 < (table.error <= table.radius_68).mean() < 0.74
    assert 0.86 < (table.error <= table.radius_90).mean() < 0.94


def test_a_forward_of_ones_own_is_never_bypassed(data):
    model = kit.load(kit.shipped_weights() / "transformer.safetensors")

    class Reversed(type(model)):
        def forward(self, batch):
            return -super().forward(batch)

    events = data.batch("test", 661)[:20]
    expected, model.__class__ = -kit.predict(model, events, draws=4), Reversed
    table = kit.reconstruct(events, model)
    found = kit.to_vectors(table.azimuth, table.zenith)
    assert kit.angular_error(found, expected).max() < 1e-2 and table.radius_68.isna().all()
