"""Training, resuming and submitting in each precision: on a GPU if there is one."""

import threading

import numpy as np
import pytest
import torch
from conftest import shrunk

import kit
from kit.environment import choose_devices, choose_precision

DEVICE = choose_devices()[0]
TOLERANCES = {"float32": 1e-4, "float16": 0.02, "bfloat16": 0.1}
# A CPU runs the same lines, so one family for each kind of layer will do there.
RECIPES = ["lstm-small", "iseecube-small", "sensor-transformer-small"]
RECIPES += ["dynedge-small", "pointnet-small", "icemix-small"] if DEVICE.type == "cuda" else []


@pytest.fixture(params=TOLERANCES)
def precision(request):
    if request.param == "bfloat16" and choose_precision("auto", DEVICE) != torch.bfloat16:
        pytest.skip("this device has no bfloat16")
    return request.param


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_run_learns_resumes_and_answers_as_a_cpu_does(recipe, precision, data, events, tmp_path):
    options = {"out": tmp_path / "m", "steps": 12, "validations": 1, "tokens": 1024, "quiet": True}
    options |= {"precision": precision, "step_events": 16, "weight_decay": 0, **shrunk(recipe)}
    assert not kit.train(recipe, data, minutes=1e-9, **options).finished
    model = kit.train(recipe, data, resume=True, **options).model
    untrained = kit.build(recipe, **shrunk(recipe))
    assert not torch.equal(model.head.out.weight, untrained.head.out.weight)
    found = kit.predict(model, events[:100], precision=precision)
    expected = kit.predict(model, events[:100], precision="float32", device="cpu")
    assert np.median(abs(found - expected)) < TOLERANCES[precision] * abs(expected).mean()


def test_the_shipped_ensemble_passes_its_trial(precision, tmp_path):
    data = kit.simulate(tmp_path / "data", 0, 3)
    report = kit.submit(data, out=tmp_path / "s.csv", precision=precision)
    assert [member.answered for member in report.members] == [3, 3] and not report.problems


def test_the_callers_process_stays_as_it_was(data, events, tmp_path):
    def state():
        flags = torch.backends.cudnn.allow_tf32, torch.is_grad_enabled(), torch.get_num_threads()
        seeds = torch.get_rng_state().tolist(), np.random.get_state()[1].tolist()
        return flags, seeds, threading.enumerate()

    model = kit.build("lstm-small", **shrunk("lstm-small")).train()
    before, weights = state(), model.head.out.weight.clone()
    run = kit.train(model, data, out=tmp_path / "m", steps=3, precision="float32", quiet=True)
    kit.predict(model, events[:5], precision="float32")
    kit.submit(data, run, tmp_path / "s.csv")
    next(iter(kit.batches(data, model.inputs)))
    assert state() == before
    assert model.training and torch.equal(model.head.out.weight, weights)


@pytest.mark.skipif(DEVICE.type == "cuda", reason="CUDA cannot be used after a fork")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_can_predict(events):
    import multiprocessing

    model = kit.load(kit.shipped_weights() / "lstm.safetensors")
    kit.predict(model, events)
    child = multiprocessing.get_context("fork").Process(target=kit.predict, args=(model, events))
    child.start()
    child.join(60)
    child.kill()
    assert child.exitcode == 0


def test_batches_are_built_while_the_model_works(data, events, tmp_path):
    """The first batch is held in the model until a later one has been built."""
    built, overlapped = threading.Semaphore(0), []

    @kit.register_features("counted", ["nothing"])
    def counted(events):
        built.release()
        return np.zeros(len(events.time))

    @kit.register("waits")
    class Waits(kit.Model):
        def __init__(self, inputs):
            super().__init__(inputs)
            self.vector = torch.nn.Parameter(torch.ones(3))

        def forward(self, batch):
            if not overlapped:
                overlapped.append(all(built.acquire(timeout=20) for _ in range(2)))
            return self.vector.expand(len(batch), 3)

    model, options = kit.build("waits", features="counted"), {"tokens": 1024, "device": "cpu"}
    for call in (
        lambda: kit.predict(model, events, **options),
        lambda: kit.train(model, data, out=tmp_path / "m", steps=3, step_events=1, **options),
    ):
        built = threading.Semaphore(0)
        overlapped.clear()
        call()
        assert overlapped == [True]
