"""What a fit reports."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class FitResult:
    """The result of `fit_mll`. Tensors have one entry per batch member. Print it for a summary.

    Attributes:
        loss: The negative marginal likelihood per observation, without any penalty.
        converged: Whether the optimiser stopped by itself, for every member, before `max_iterations`.
        training_error: The root mean square residual of the posterior mean; None unless the likelihood is Gaussian.
        probability: The probability of the shapes, by plain Monte Carlo. This and the rest are None without a chance
            constraint.
        standard_error: Its Monte Carlo error.
        resolution: The spacing, in each input, of the points on which it was checked; None for given points.
        unconstrained_loss: The loss of the best fit that ignores the constraint.
        unconstrained_training_error: That fit's training error.
        likelihood_cost: The log-likelihood given up to meet the constraint, in nats over all observations.
    """

    loss: Tensor
    converged: bool
    training_error: Tensor | None
    probability: Tensor | None = None
    standard_error: Tensor | None = None
    resolution: Tensor | None = None
    unconstrained_loss: Tensor | None = None
    unconstrained_training_error: Tensor | None = None
    likelihood_cost: Tensor | None = None

    def __str__(self) -> str:
        lines = [
            ("probability", self.probability, "standard error", self.standard_error),
            ("loss", self.loss, "unconstrained", self.unconstrained_loss),
            ("training error", self.training_error, "unconstrained", self.unconstrained_training_error),
            ("cost in nats", self.likelihood_cost, "", None),
            ("resolution", self.resolution, "", None),
        ]
        text = [
            f"{name:<16}{summarise(value)}" + ("" if other is None else f" ({label} {summarise(other)})")
            for name, value, label, other in lines
            if value is not None
        ]
        return "\n".join([*text, f"{'converged':<16}{self.converged}"])


def summarise(value: Tensor) -> str:
    numbers = [f"{number:.4g}" for number in value.flatten().tolist()]
    return ", ".join(numbers) if len(numbers) <= 6 else f"{float(value.min()):.4g} to {float(value.max()):.4g}"
