"""Underdamped Langevin dynamics on the Fourier modes of a real map.

The steps are BAOAB (Leimkuhler & Matthews 2013), which are exact for a Gaussian at any stable size.
"""

import math
from typing import Protocol

import numpy as np

from massmap.core.fourier import view_pairs
from massmap.utils.errors import InputError
from massmap.utils.jit import row_kernel

STEPS_PER_MOVE = 5  # random numbers are slow, so friction and its noise act once in a move
# The phase advance of the fastest oscillation in one step, in radians: its target and its limit.
_TARGET_PHASE = 1.0
_MAX_PHASE = 1.9
_STEP_SHRINK_FACTOR = 0.97  # the factor on all later steps, each time that one proves unstable
_MAX_STEP_SIZE = 0.55
_FRICTION = 0.15
_WARM_UP_FRICTION = 1.0
_MAX_HALVINGS = 12


class Target(Protocol):
    """A probability density of Fourier modes z, close to the density of unit white noise.

    The modes are in the layout of `rfft`.
    """

    shape: tuple[int, int]

    def compute_force(self, z: np.ndarray, data_weight: float) -> np.ndarray:
        """Return the log density's gradient, with the data weighted by `data_weight` in [0, 1]."""

    def apply_curvature(self, direction: np.ndarray, data_weight: float) -> np.ndarray:
        """Multiply `direction` by minus the approximate Hessian at the last force evaluation."""

    def estimate_frequency(self, data_weight: float) -> float:
        """Estimate the square root of the largest curvature at the last force evaluation."""


class Chain[T: Target]:
    """A Markov chain with position `z`. Its `Target` holds the latest state."""

    def __init__(self, target: T, rng: np.random.Generator):
        self.target = target
        self._rng = rng
        self.step_size = _MAX_STEP_SIZE
        self.z = self._draw_noise()
        self._momentum = self._draw_noise()
        self.force = target.compute_force(self.z, 0)
        self._correction = 1.0  # the fastest frequency, over the target's own estimate

    def warm_up(self, move_count: int) -> None:
        """Anneal the data weight from 0 to 1, and fit the step size to the fastest oscillation."""
        fastest = self._draw_noise()
        estimates = []
        for n in range(move_count):
            data_weight = min(1, (2.5 * (n + 1) / move_count) ** 4)
            for _ in range(2):  # power iteration
                fastest = self.target.apply_curvature(fastest / _compute_norm(fastest), data_weight)
            max_frequency = math.sqrt(_compute_norm(fastest))
            self.step_size = min(_TARGET_PHASE / max_frequency, _MAX_STEP_SIZE)
            self._correction = max(max_frequency / self.target.estimate_frequency(data_weight), 1)
            estimates.append((self.step_size, self._correction))
            self.move(data_weight, _WARM_UP_FRICTION)
        del estimates[: move_count // 2]
        self.step_size, self._correction = np.median(estimates, axis=0).tolist()

    def move(self, data_weight: float = 1.0, friction: float = _FRICTION) -> None:
        """Take a few steps. If one is unstable, redo all at half size, and shrink later ones."""
        noise = view_pairs(self._draw_noise())
        step_size = self.step_size
        for _ in range(_MAX_HALVINGS):
            z, momentum, force = self.z.copy(), self._momentum.copy(), self.force
            damping = math.exp(-friction * step_size * STEPS_PER_MOVE)
            for n in range(STEPS_PER_MOVE):
                arrays = map(view_pairs, (z, momentum, force))
                _integrate_step(*arrays, noise if n == 0 else None, step_size, damping)
                with np.errstate(over="ignore", invalid="ignore"):
                    force = self.target.compute_force(z, data_weight)
                    frequency = self.target.estimate_frequency(data_weight)
                if not step_size * self._correction * frequency < _MAX_PHASE:
                    break
            else:
                self.z, self._momentum, self.force = z, momentum, force
                return
            step_size /= 2
            self.step_size *= _STEP_SHRINK_FACTOR
        raise InputError("the sampler is unstable on these data; check that sigma is their noise")

    def _draw_noise(self) -> np.ndarray:
        """Draw the modes of unit white noise."""
        ny, nx = self.target.shape
        pairs = self._rng.standard_normal((ny, 2 * (nx // 2 + 1)), dtype=np.float32)
        modes = pairs.view(np.complex64)
        modes *= math.sqrt(ny * nx / 2)
        modes[:, [0] if nx % 2 else [0, -1]] *= math.sqrt(2)  # `irfft` drops half of these
        return modes


def _compute_norm(modes: np.ndarray) -> float:
    return math.sqrt(np.square(view_pairs(modes)).sum())


@row_kernel
def _integrate_step(
    start: int,
    stop: int,
    z: np.ndarray,
    momentum: np.ndarray,
    force: np.ndarray,
    noise: np.ndarray | None,
    step_size: float,
    damping: float,
) -> None:
    """Kick, drift half a step, partially resample the momentum, and drift the other half."""
    h, old, new = np.float32(step_size), np.float32(damping), np.float32(math.sqrt(1 - damping**2))
    for y in range(start, stop):
        for x in range(z.shape[1]):
            before = after = momentum[y, x] + h * force[y, x]
            if noise is not None:
                after = old * before + new * noise[y, x]
            z[y, x] += np.float32(0.5) * h * (before + after)
            momentum[y, x] = after
