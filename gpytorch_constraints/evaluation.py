"""Evaluate a user's model exactly, in float64, and leave no trace on it."""

import contextlib
import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import gpytorch
import torch
from torch import Tensor, nn


@contextlib.contextmanager
def exact_algebra() -> Iterator[None]:
    """Pin direct solves. GPyTorch turns to random iterative ones above a size that `import botorch` changes."""
    with (
        gpytorch.settings.max_cholesky_size(sys.maxsize),
        gpytorch.settings.fast_computations(covar_root_decomposition=True, log_prob=True, solves=True),
        gpytorch.settings.cholesky_max_tries(6),
    ):
        yield


@contextlib.contextmanager
def cacheable() -> Iterator[None]:
    """Leave inference mode, whose tensors could never enter a graph, and keep the choice about gradients."""
    with_gradients = torch.is_grad_enabled() and not torch.is_inference_mode_enabled()
    with torch.inference_mode(False), torch.set_grad_enabled(with_gradients):
        yield


@contextlib.contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Seed the global generators for code that draws from them, and put them back afterwards."""
    with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
        torch.default_generator.manual_seed(seed)
        if device.type == "cuda":
            torch.cuda.default_generators[device.index].manual_seed(seed)
        yield


@contextlib.contextmanager
def scratch_state(
    root: nn.Module, *, training: bool, values: Mapping[Tensor, Tensor] | None = None, skip: Iterable[nn.Module] = ()
) -> Iterator[None]:
    """Give each module a float64 copy of its state, with empty caches, and discard the copies on exit.

    Gradients reach the real parameters. What a forward pass writes (caches, learnt input ranges, added loss terms)
    is lost. `values` maps parameters to tensors that stand in for them, and the modules in `skip` are left as they are.
    """
    copies: dict[Tensor, Tensor] = dict(values or {})

    def convert(item: Any) -> Any:
        if isinstance(item, Tensor):
            if item not in copies:
                copies[item] = item.to(torch.float64 if item.is_floating_point() else item.dtype, copy=True)
            return copies[item]
        if type(item) in (tuple, list):
            return type(item)(map(convert, item))
        return item

    skipped = set(skip)
    originals = [(module, module.__dict__) for module in root.modules() if module not in skipped]
    try:
        for module, original in originals:
            state = {k: convert(v) if isinstance(v, Tensor | tuple | list) else v for k, v in original.items()}
            for store in ("_parameters", "_buffers", "_added_loss_terms"):
                if store in original:
                    state[store] = {name: convert(item) for name, item in original[store].items()}
            if (
                "_jitter_val" in original
            ):  # a variational strategy's default follows its dtype, and is part of the model
                state["_jitter_val"] = module.jitter_val
            # Set directly: BoTorch's `train` and `eval` also swap the training inputs.
            state["training"] = training
            object.__setattr__(module, "__dict__", state)
            if isinstance(module, gpytorch.Module):
                module._clear_cache()
        with exact_algebra():
            yield
    finally:
        for module, original in originals:
            object.__setattr__(module, "__dict__", original)


@contextlib.contextmanager
def restored_on_failure(root: nn.Module) -> Iterator[None]:
    """If the block raises or is interrupted, put back every parameter, buffer and training flag."""
    tensors = [(tensor, tensor.detach().clone()) for tensor in (*root.parameters(), *root.buffers())]
    modes = [(module, module.training) for module in root.modules()]
    try:
        yield
    except BaseException:
        for tensor, value in tensors:
            tensor.data = value
        for module, training in modes:  # parents come first, so each child has the last word on itself
            module.train(training)
        raise


def outcome_units(model: Any) -> tuple[Tensor, Tensor] | None:
    """The `... x outputs` offset and scale that undo a BoTorch outcome transform, if there is an affine one."""
    transform = getattr(model, "outcome_transform", None)
    if transform is None or not transform._is_linear or any(hasattr(m, "strata_mapping") for m in transform.modules()):
        return None
    zero = model.train_targets.new_zeros(*model.batch_shape, 1, model.num_outputs)
    offset, variance = transform.untransform(zero, zero + 1)
    return offset.squeeze(-2), variance.sqrt().squeeze(-2)


def outputs_in_batch(model: Any) -> bool:
    """Whether the last batch dimension counts outputs, as in a multi-output `SingleTaskGP`."""
    return isinstance(model, gpytorch.models.ExactGP) and hasattr(model, "_aug_batch_shape") and model.num_outputs > 1
