"""`maxmod` itself: it checks its input, runs the search, and completes the model."""

from collections.abc import Iterable
from typing import Any

import torch
from tqdm import tqdm

from ...inputs import as_integer, as_tensor, as_training_data
from ...shapes import Shape, as_shapes
from .completion import completed
from .history import History, MaxModResult
from .search import Options, Search
from .start import search_domain


@torch.inference_mode(False)
def maxmod(
    train_x: Any,
    train_y: Any,
    shape_constraints: Shape | Iterable[Shape] = (),
    *,
    domain: Any = None,
    max_block_size: int = 3,
    alpha: float = 1.4,
    gamma: float = 0.5,
    single_block: bool = False,
    max_steps: int = 200,
    tolerance: float = 1e-5,
    progress: bool = True,
    solver: str = "auto",
    seed: int = 0,
) -> MaxModResult:
    """Find the inputs that matter, the blocks in which they interact, and the knots of a hat basis.

    The search is deterministic. It stops when several steps in a row fail to raise the marginal likelihood by more than
    chance would, and then drops what does not earn its place. An interrupt returns the best model so far.

    Args:
        train_x: `n x d`.
        train_y: `n`. There is no batch, since each member would have its own structure.
        shape_constraints: One shape or several. Every step's model has them.
        domain: `2 x d`, where the model can predict. The default is the range of the data, and of any points
            that the shapes name.
        max_block_size: The most inputs in a block. With 1, the model is additive.
        alpha: How strongly the criterion favours moves that add few functions.
        gamma: How strongly it favours moves that leave a small training error.
        single_block: Put every active input in one block, whatever its size.
        max_steps: The most moves.
        tolerance: Stop adding once the unexplained variance is below this share of the targets'.
        progress: Whether to show progress, on standard error, once the search has taken a second.
        solver: As for `BasisGP`.
        seed: As for `BasisGP`.

    Returns:
        `.model`, a fitted `BasisGP` in eval mode, and `.history`, which prints as a table.

    Example:
        >>> x = torch.rand(60, 5)
        >>> maxmod(x, x[:, 0] * x[:, 3] + x[:, 1], domain=[[0] * 5, [1] * 5]).model.basis.blocks
        [[0, 3], [1]]
    """
    x, y = (part.detach().clone() for part in as_training_data(train_x, train_y))
    if x.ndim != 2 or y.ndim != 1:
        raise ValueError(
            f"train_x and train_y have shapes {tuple(x.shape)} and {tuple(y.shape)}; expected n x d and n. Each batch "
            "member would have its own structure, so call maxmod for each."
        )
    shapes = as_shapes(shape_constraints)
    box = search_domain(x, shapes, domain)
    numbers = {"alpha": alpha, "gamma": gamma, "tolerance": tolerance}
    for name, value in numbers.items():
        if as_tensor(value, name).numel() != 1 or value < 0:
            raise ValueError(f"{name} is {value!r}; expected one number of at least 0.")
    options = Options(
        as_integer(max_block_size, "max_block_size", 1), bool(single_block), solver, seed, *numbers.values()
    )
    max_steps = as_integer(max_steps, "max_steps")
    with torch.no_grad():
        search = Search(x, y, shapes, box.to(x.device, torch.float64), options)
    with tqdm(delay=1, disable=not progress, leave=False, unit=" steps") as bar:
        try:
            with torch.no_grad():
                for _ in range(max_steps):
                    if not search.advance():
                        break
                    bar.set_description(f"{search.history()[-1].num_functions} functions", refresh=False)
                    bar.update()
            bar.set_description("hyperparameters", refresh=False)
            model, last = completed(search, bar)
            return MaxModResult(model.eval(), History([*search.history(), *last]), False)
        except KeyboardInterrupt:
            return MaxModResult(search.best_model().eval(), search.history(), True)
