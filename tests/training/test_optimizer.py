import jax
import numpy as np
import pytest

from tpuframe.training.optimizer import OptimizerConfig, make_optimizer, make_schedule


@pytest.mark.parametrize(
    ("settings", "rates"),
    [
        ({"schedule": "constant"}, {0: 0.1, 9: 1, 500: 1}),
        ({"schedule": "constant", "warmup_steps": 0}, {0: 1}),
        ({"schedule": "rsqrt"}, {4: 0.5, 9: 1, 39: 0.5}),
        ({"schedule": "rsqrt", "warmup": "constant"}, {0: 1, 9: 1, 159: 0.25}),
        ({"schedule": "linear"}, {10: 1, 35: 0.75, 110: 0, 200: 0}),
        ({"schedule": "cosine"}, {10: 1, 35: 0.853553, 60: 0.5, 110: 0, 200: 0}),
        (
            {"schedule": "wsd", "decay_fraction": 0.2},
            {4: 0.5, 9: 1, 88: 1, 99: 0.5, 110: 0, 200: 0},
        ),
        ({"schedule": "wsd", "decay_fraction": 1}, {10: 1, 35: 0.75, 110: 0}),
    ],
)
def test_schedules(settings, rates):
    config = OptimizerConfig(
        **{"learning_rate": 1, "warmup_steps": 10, "decay_steps": 110} | settings
    )
    found = make_schedule(config)(np.array(list(rates)))
    np.testing.assert_allclose(found, list(rates.values()), atol=1e-6)


def rms(x):
    return np.sqrt(np.mean(x**2))


def adafactor(weight, gradients):
    """Algorithms 4 and 5 of Shazeer and Stern (2018)."""
    rows = columns = full = 0
    for t, g in enumerate(gradients, start=1):
        decay = 1 - t**-0.8
        full = decay * full + (1 - decay) * g**2
        variance = full
        if g.ndim == 2:
            rows = decay * rows + (1 - decay) * (g**2).sum(1)
            columns = decay * columns + (1 - decay) * (g**2).sum(0)
            variance = np.outer(rows, columns) / rows.sum()
        update = g / np.sqrt(variance)
        weight = weight - 0.1 * max(1e-3, rms(weight)) * update / max(1, rms(update))
    return weight


def adamw(weight, gradients):
    m = v = 0
    for t, g in enumerate(gradients, start=1):
        g = g * min(1, 5 / np.linalg.norm(g))
        m, v = 0.8 * m + 0.2 * g, 0.9 * v + 0.1 * g**2
        direction = m / (1 - 0.8**t) / (np.sqrt(v / (1 - 0.9**t)) + 1e-8)
        weight = weight - 0.1 * (direction + (0.3 * weight if weight.ndim == 2 else 0))
    return weight


ADAMW = {"name": "adamw", "beta1": 0.8, "beta2": 0.9, "weight_decay": 0.3, "clip_norm": 5}


@pytest.mark.parametrize("shape", [(128, 130), (6,)])
@pytest.mark.parametrize(("settings", "definition"), [({}, adafactor), (ADAMW, adamw)])
def test_updates_match_the_papers(settings, definition, shape):
    config = OptimizerConfig(learning_rate=0.1, schedule="constant", warmup_steps=0, **settings)
    optimizer, random = make_optimizer(config), np.random.default_rng(0)
    start = random.normal(size=shape)
    gradients = [random.normal(0, scale, shape) for scale in (1, 10, 0.1)]
    weight, update = start.astype(np.float32), jax.jit(optimizer.update)
    state = optimizer.init(weight)
    for gradient in gradients:
        change, state = update(gradient, state, weight)
        weight = weight + change
    np.testing.assert_allclose(weight, definition(start, gradients), atol=2e-5)


def test_adafactor_moves_a_weight_that_starts_at_zero():
    optimizer = make_optimizer(OptimizerConfig(learning_rate=0.1, warmup_steps=0))
    weight, gradient = np.zeros(3, np.float32), np.float32([1, -2, 3])
    change, _ = optimizer.update(gradient, optimizer.init(weight), weight)
    np.testing.assert_allclose(change, adafactor(weight, [gradient]), rtol=1e-5)
