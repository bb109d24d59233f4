"""A quick local fit of the hyperparameters, for searches that compare many models."""

import torch
from gpytorch.mlls import ExactMarginalLogLikelihood
from tqdm import tqdm

from ..fitting.objective import Objective
from ..fitting.runs import ROUGH, run
from ..numerics.optimiser import Optimiser
from .model import BasisGP

_ITERATIONS = 60
_NATS = 0.1  # the most that a step may still gain at the end, however many rows there are


def polish(model: BasisGP, bar: tqdm) -> float:
    """Climb from the model's current parameters, and return the marginal likelihood per row."""
    with torch.enable_grad():
        objective = Objective(ExactMarginalLogLikelihood(model.likelihood, model.train()), None, None, 0)
        tolerance = min(10 * ROUGH, _NATS / objective.num_observations)
        optimiser = Optimiser(objective.evaluate, objective.coordinates.current(), tolerance)
        run(optimiser, _ITERATIONS, bar)
    objective.write(optimiser.x)
    noise = model.likelihood.noise_covar  # its prior's tilt varies with the active inputs, and is no evidence for them
    return -float(
        optimiser.current.loss + noise.raw_noise_prior.tilt(noise.raw_noise.detach()) / objective.num_observations
    )
