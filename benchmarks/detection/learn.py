"""Learning from labels on whole stretches: a stretch is cut if any one of its checkpoints is."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

_STEPS = 400
_RATE = 0.04
_CANDIDATES = 3
_STEPS_PER_CHOICE = 20


@dataclass(frozen=True)
class Stretch:
    signals: np.ndarray
    should_cut: bool
    weight: float
    forgiveness: float
    """From 0 to 1: how far to give up on a stretch that looks hopeless, so that doubtful labels do not rule the fit."""


@dataclass(frozen=True)
class Patterns:
    """The score `offset + max(0, signals @ weights + biases) @ signs`, or the one plain sum if there are no signs."""

    weights: np.ndarray
    biases: np.ndarray
    signs: np.ndarray
    offset: np.ndarray

    def __call__(self, signals: np.ndarray) -> np.ndarray:
        sums = signals @ self.weights + self.biases
        return np.maximum(sums, 0) @ self.signs + self.offset if self.signs.size else sums[:, 0]


def learn(
    stretches: Sequence[Stretch], signs: Sequence[int], penalty: float, used: np.ndarray, rising: np.ndarray
) -> Patterns:
    """Fit by Adam on a logistic loss. Only `used` signals get a weight, and `rising` ones never a negative one."""
    rng = np.random.default_rng(0)
    signals = np.concatenate([stretch.signals for stretch in stretches])
    sizes = np.array([len(stretch.signals) for stretch in stretches])
    target, weight, forgiveness = np.array([(s.should_cut, s.weight, s.forgiveness) for s in stretches]).T
    mean, spread = signals.mean(0), signals.std(0) + 0.05
    signals = (signals - mean) / spread * used
    width = max(1, len(signs))
    model = Patterns(
        rng.normal(0, 0.1, (len(used), width)) * used[:, None], np.zeros(width), np.array(signs), np.zeros(1)
    )
    parameters = [model.weights, model.biases, model.offset]
    momenta, energies = ([np.zeros_like(parameter) for parameter in parameters] for _ in range(2))
    for step in range(1, _STEPS + 1):
        if step % _STEPS_PER_CHOICE == 1:
            noise = rng.gumbel(size=len(signals)) * (9 if step == 1 else 0.2)
            batch = signals[_highest(model(signals) + noise, sizes)]
        scores = model(batch).reshape(-1, _CANDIDATES)
        shares = np.exp(2 * (scores - scores.max(1, keepdims=True)))
        shares /= shares.sum(1, keepdims=True)
        error = 1 / (1 + np.exp(-np.clip((shares * scores).sum(1), -30, 30))) - target
        error *= weight * (1.002 - np.abs(error)) ** (forgiveness * min(1, 2 * step / _STEPS))
        by_score = (error[:, None] * shares).reshape(-1, 1)
        by_sum = by_score * (batch @ model.weights + model.biases > 0) * model.signs if signs else by_score
        gradients = [batch.T @ by_sum + penalty * model.weights, by_sum.sum(0), by_score.sum(0)]
        rate = _RATE * min(1, 2 * (1 - step / _STEPS))
        for parameter, gradient, momentum, energy in zip(parameters, gradients, momenta, energies, strict=True):
            momentum += 0.1 * (gradient - momentum)
            energy += 0.01 * (gradient**2 - energy)
            pace = rate if parameter is model.weights else 5 * rate
            parameter -= pace * momentum / (1 - 0.9**step) / (np.sqrt(energy / (1 - 0.99**step)) + 1e-8)
        model.weights[rising] = np.maximum(model.weights[rising], 0)
    weights = model.weights / spread[:, None]
    return Patterns(weights, model.biases - mean @ weights, model.signs, model.offset)


def _highest(scores: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Indices of the best `_CANDIDATES` checkpoints of each stretch."""
    order = np.argsort(np.repeat(np.arange(len(sizes)), sizes) * 1e3 - np.clip(scores, -400, 400))
    starts = np.cumsum(sizes) - sizes
    return order[starts[:, None] + np.minimum(np.arange(_CANDIDATES), sizes[:, None] - 1)].ravel()
