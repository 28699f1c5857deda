import numpy as np
import pytest
import torch

import kit
from kit.training import losses
from kit.training.optimizers import rate_factor

RNG = np.random.default_rng(0)
TRUTH = kit.unit(RNG.normal(size=(600, 3)))
KAPPA = np.geomspace(1e-3, 1e5, 600)[:, None]
VECTORS = KAPPA * kit.unit(TRUTH + RNG.normal(size=(600, 3)) / np.sqrt(KAPPA))


def von_mises_fisher(vectors, truth):
    kappa = np.linalg.norm(vectors, axis=1)
    log_sinh = kappa + np.log1p(-np.exp(-2 * kappa)) - np.log(2)
    return np.log(4 * np.pi / kappa) + log_sinh - (vectors * truth).sum(axis=1)


REFERENCES = {
    losses.vector_norm: lambda v, t: np.linalg.norm(v - t, axis=1),
    losses.mse: lambda v, t: ((v - t) ** 2).mean(axis=1),
    losses.angle: kit.angular_error,
    losses.von_mises_fisher: von_mises_fisher,
}


@pytest.mark.parametrize("loss", REFERENCES)
def test_losses_match_float64_references(loss):
    found = loss(torch.tensor(VECTORS).float(), torch.tensor(TRUTH).float())
    np.testing.assert_allclose(found, REFERENCES[loss](VECTORS, TRUTH), rtol=1e-4, atol=2e-4)


@pytest.mark.parametrize("loss", REFERENCES)
def test_gradients_are_finite_at_the_extremes(loss):
    heights = [0, 1e-30, 1e-6, 1, 1.0000001, -1, 1e5, -1e5]
    vectors = torch.tensor([[0.0, 0, z] for z in heights] + [[1e5, 0, 0]], requires_grad=True)
    values = loss(vectors, torch.tensor([0.0, 0, 1]))
    values.sum().backward()
    assert values.isfinite().all() and vectors.grad.isfinite().all()


def test_combined_and_classifier_losses_match_their_definitions(events):
    model = kit.build("lstm-small", head="sky-bins")
    batch = kit.make_batch(events[~events.unrelated][:20], model.inputs)
    azimuth, zenith = kit.to_angles(batch.direction)
    label = (azimuth / (2 * np.pi) * 24).astype(int) * 24 + ((1 - np.cos(zenith)) * 12).astype(int)
    with torch.no_grad():
        entropy = (
            -model.head(model.summarise(batch)).double().log_softmax(1)[range(20), label].sum()
        )
        angle = kit.angular_error(model(batch), batch.direction).sum()
        for name, expected in [
            ("cross-entropy", entropy),
            ("angle+cross-entropy", angle + 0.05 * entropy),
        ]:
            np.testing.assert_allclose(
                losses.make_loss(name, model)(model, batch).sum(), expected, 1e-4
            )


def test_a_loss_that_does_not_fit_the_head_is_refused():
    with pytest.raises(kit.KitError, match="sky-bins"):
        losses.make_loss("cross-entropy", kit.build("lstm-small"))


def test_schedules():
    cycle = [rate_factor("one-cycle", share) for share in (0, 0.1, 0.55, 1)]
    assert cycle == pytest.approx([0.04, 1, 0.5, 0], abs=1e-3)
    assert rate_factor("linear", 0.75) == 0.25
    assert rate_factor("plateau", 0.5, [3, 2, 1]) == 1
    assert rate_factor("plateau", 0.5, [3, 2, 2.1, 2.2, 1, 1.1, 1]) == 0.25
