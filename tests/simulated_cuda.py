"""CPU tensors that pass for CUDA ones, so that the code for accelerators runs, and is checked, without a GPU.

A mark on a tensor's storage says that it is "on the device". Every torch call is held to CUDA's rules: no mixing with
host tensors, no NumPy, no products of integer matrices, and generators of the right device. Calls that would make the
host wait are counted. It says nothing about speed, memory or rounding.
"""

import collections
import contextlib
import sys
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode

DEVICE = torch.device("cuda", 63)

_MAY_MIX = {"copy_", "__set__", "_has_compatible_shallow_copy_type", "expand_as", "view_as", "reshape_as", "backward"}
_PRODUCTS = {"matmul", "__matmul__", "__rmatmul__", "mm", "mv", "bmm", "addmm", "baddbmm"}
_NEEDS_HOST = {"numpy", "__array__"}
_WAITS = {"item", "tolist", "__bool__", "__int__", "__float__", "__index__", "cpu", "equal", "allclose", "nonzero"}
_WAITS |= {"unique", "masked_select", "linalg_cholesky", "linalg_solve", "linalg_inv", "linalg_eigh", "linalg_svd"}


def _holder(tensor):
    with torch._C.DisableTorchFunction():
        return tensor.untyped_storage() if tensor.layout == torch.strided else tensor


def _is_marked(tensor):
    return getattr(_holder(tensor), "on_device", False)


def _tensors(tree):
    if isinstance(tree, tuple | list):
        return [tensor for item in tree for tensor in _tensors(item)]
    return [tree] if isinstance(tree, torch.Tensor) else []


def _marked(tree, on_device=True):
    for tensor in _tensors(tree) if on_device else ():
        _holder(tensor).on_device = True
    return tree


def _is_device(value):
    return isinstance(value, str | torch.device) and torch.device(value).type == "cuda"


class _Generator(torch.Generator):
    def __new__(cls, device="cpu"):
        generator = super().__new__(cls)
        generator.on_device = _is_device(device)
        return generator

    def __init__(self, device="cpu"):
        pass

    @property
    def device(self):
        return DEVICE if self.on_device else torch.device("cpu")


class SimulatedCuda(TorchFunctionMode):
    def __init__(self):
        self.waits = collections.Counter()  # by the line that causes them

    def __torch_function__(self, function, types, arguments=(), options=None):
        name, options = function.__name__, dict(options or {})
        if name == "__get__":
            return self._attribute(function, arguments[0])
        if name in ("to", "cpu", "cuda", "type_as"):
            return self._moved(name, *arguments, **options)
        tensors = _tensors((*arguments, *options.values()))
        marks = [_is_marked(tensor) for tensor in tensors]
        on_device = any(marks)
        if name == "_parse_to":  # how `module.to` reads its arguments
            device, *rest = function(*arguments, **options)
            return DEVICE if on_device else device, *rest
        if on_device and name in _NEEDS_HOST:
            raise TypeError(f"{name} of a CUDA tensor")
        if on_device and name in _PRODUCTS and not tensors[0].is_floating_point():
            raise RuntimeError(f"CUDA has no {name} of integers")
        if name == "grad":
            gradients = function(*arguments, **options)
            return tuple(_marked(g, _is_marked(of)) for g, of in zip(gradients, _tensors(arguments[1]), strict=True))
        if name in ("__getitem__", "__setitem__"):  # host tensors may index a CUDA tensor, but not the reverse
            indices, on_device = _tensors(arguments[1]), marks[0]
            mixed = any(map(_is_marked, indices)) and not on_device and any(index.ndim for index in indices)
            mixed |= bool(indices) and any(v.ndim and _is_marked(v) != on_device for v in _tensors(arguments[2:]))
            waits = any(_is_marked(index) and index.dtype == torch.bool for index in indices)
        elif options.get("device") is not None or name == "new_tensor":
            on_device = marks[0] if options.get("device") is None else _is_device(options["device"])
            mixed = waits = False
            options["device"] = "cpu" if _is_device(options.get("device")) else options.get("device")
            if tensors and marks[0] != on_device:
                arguments = (arguments[0].clone(), *arguments[1:]) if name == "as_tensor" else arguments
        else:
            strays = [tensor for tensor, mark in zip(tensors, marks, strict=True) if not mark]
            in_place = name.endswith("_") and not name.endswith("__") and tensors and not marks[0]
            joins = name in ("stack", "cat")
            mixed = on_device and name not in _MAY_MIX and any(t.ndim or in_place or joins for t in strays)
            on_device, waits = marks[0] if name in _MAY_MIX else on_device, on_device and name in _WAITS
        if mixed:
            raise RuntimeError(f"{name} mixes CUDA and host tensors; on the device: {marks}")
        if options.get("generator") is not None and getattr(options["generator"], "on_device", False) != on_device:
            raise RuntimeError(f"{name} has a generator of another device")
        self._count(waits)
        result = function(*arguments, **options)
        given = {id(_holder(tensor)) for tensor in tensors}  # a host scalar can come back as it went in
        _marked([tensor for tensor in _tensors(result) if id(_holder(tensor)) not in given], on_device)
        return result

    def _attribute(self, getter, tensor):
        name = getter.__self__.__name__
        if _is_marked(tensor) and name in ("device", "is_cuda", "is_cpu"):
            return {"device": DEVICE, "is_cuda": True, "is_cpu": False}[name]
        return _marked(getter(tensor), _is_marked(tensor))

    def _moved(self, name, tensor, *arguments, **options):
        device, dtype, _, _ = (
            (torch.device(name), None, None, None)
            if name in ("cpu", "cuda")
            else torch._C._nn._parse_to(*arguments, **{key: v for key, v in options.items() if key != "copy"})
        )
        like = _tensors(arguments)
        on_device = _is_marked(like[0]) if like else _is_marked(tensor) if device is None else _is_device(device)
        self._count(_is_marked(tensor) and not on_device)
        copy = options.get("copy", False) or on_device != _is_marked(tensor)
        device = device if device is not None and device.type == "meta" else tensor.device
        return _marked(tensor.to(device, dtype or tensor.dtype, copy=copy), on_device)

    def _count(self, waits):
        frame = sys._getframe()
        while waits and frame and "gpytorch_constraints" not in frame.f_code.co_filename:
            frame = frame.f_back
        if waits and frame:
            self.waits[f"{frame.f_code.co_filename.rpartition('gpytorch_constraints/')[2]}:{frame.f_lineno}"] += 1


@contextlib.contextmanager
def simulated_cuda():
    mode, backward = SimulatedCuda(), torch.autograd.function.BackwardCFunction.apply

    def checked_backward(context, *upstream):  # autograd runs outside the mode, and its gradients have no marks
        on_device = any(map(_is_marked, _tensors(context.saved_tensors))) or not context.saved_tensors
        with mode:
            return backward(context, *_marked([None if g is None else g.clone() for g in upstream], on_device))

    with (
        mock.patch("torch.Generator", _Generator),
        mock.patch("torch.autograd.function.BackwardCFunction.apply", checked_backward),
        mock.patch("torch.cuda.default_generators", {DEVICE.index: mock.Mock()}),
        mock.patch("torch.cuda.get_rng_state"),
        mock.patch("torch.cuda.set_rng_state"),
        mode,
    ):
        yield mode
