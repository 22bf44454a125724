"""Every preset on the GPU's paths."""

from collections import Counter

import pytest
import torch

from recsys.ops.paths import forced
from tests.bench import PRESETS, Bench
from tests.gpu import pretend
from tests.gpu.devices import DEVICE, INTERPRETED, PATHS, moved, on_host, some_batch, step

WAITS = {"dsin": 2, "hybrid": 2}  # docs/gpu.md says why
CLOSE = {"atol": 5e-4, "rtol": 2e-3}


@pytest.fixture(scope="module", params=["sim-soft", "twin-v2"] if INTERPRETED else PRESETS)
def case(request):
    """The interpreter is slow, so it gets few presets and rows."""
    model = Bench(request.param)
    batch = some_batch(model, (3, 150), 2) if INTERPRETED else some_batch(model)
    return request.param, model, batch, on_host(step(moved(model, "cpu"), batch))


@pytest.mark.parametrize("path", PATHS)
def test_outputs_and_gradients_equal_those_of_the_cpu(case, path):
    _, model, batch, expected = case
    # By default cuDNN rounds a recurrence's products to 10 bits.
    with forced(path), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        results = step(moved(model, DEVICE), batch.to(DEVICE))
    torch.testing.assert_close(on_host(results), expected, **CLOSE)


@pytest.mark.parametrize("path", PATHS)
def test_a_batch_of_no_events_gives_what_the_cpu_does(case, path):
    model = case[1]
    batch = some_batch(model, (0, 0))
    expected = on_host(step(moved(model, "cpu"), batch))
    with forced(path):
        results = step(moved(model, DEVICE), batch.to(DEVICE))
    torch.testing.assert_close(on_host(results), expected, **CLOSE)


@pytest.mark.parametrize("path", PATHS)
def test_a_step_in_bfloat16_stays_near(case, path):
    _, model, batch, expected = case
    with forced(path):
        results = on_host(step(moved(model, DEVICE), batch.to(DEVICE), halved=True))
    assert all(tensor.isfinite().all() for tensor in results.values())
    assert (results["logits"] - expected["logits"]).norm() < 0.1 * expected["logits"].norm()


def test_a_step_mixes_no_devices_and_waits_only_where_it_must(case):
    preset, model, batch, expected = case
    with pretend.accelerator() as waits:
        model, batch = moved(model, pretend.DEVICE), batch.to(pretend.DEVICE)
        with torch.no_grad():  # scoring has branches of its own, and this fills the caches
            model.model.eval()
            model.run(batch)
        model = moved(case[1], pretend.DEVICE)
        waits.clear()
        results = step(model, batch)
        waited = Counter(waits)
        results = on_host(results)
    torch.testing.assert_close(results, expected, **CLOSE)
    assert sum(waited.values()) <= WAITS.get(preset, 0), waited


def test_that_check_notices_planted_faults():
    with pretend.accelerator() as waits:
        remote = torch.arange(3, device=pretend.DEVICE)
        with pytest.raises(RuntimeError, match="mixes devices"):
            remote + torch.arange(3)
        assert int(remote.max()) == 2 and len(remote[remote > 0]) == 2
        torch.ones(2).to(pretend.DEVICE)
    assert len(waits) == 3
