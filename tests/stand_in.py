"""A stand-in for a GPU. Its tensors hold real values, but keep a GPU's rules and count reads back to the host.

It borrows the name of torch's meta device, the only other one that every build has.
"""

from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing

aten = torch.ops.aten
STAND_IN = torch.device("meta")
# The host waits for these: it needs a value, or a result's size depends on the values.
_READS = {
    *(aten._local_scalar_dense, aten.equal, aten.allclose, aten.nonzero, aten.masked_select, aten.bincount),
    *(aten._unique2, aten.unique_dim, aten.unique_consecutive, aten._linalg_eigh, aten._linalg_svd),
}
_INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}


class OnDevice(Tensor):
    is_meta = False
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        tensor = Tensor._make_wrapper_subclass(
            cls, values.shape, values.stride(), values.storage_offset(), dtype=values.dtype, device=STAND_IN
        )
        tensor.held = values
        return tensor

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        raise RuntimeError("The stand-in device is used outside stand_in().")

    def __repr__(self):
        return f"OnDevice({self.held})"

    def __reduce_ex__(self, protocol):
        return self.detach().cpu().__reduce_ex__(protocol)

    def tolist(self):
        return self.detach().cpu().tolist()

    def numpy(self, *, force=False):
        if not force:
            raise TypeError("Can't convert a device tensor to numpy. Use Tensor.cpu() first.")
        return self.detach().cpu().numpy()


class Device(TorchDispatchMode):
    """`reads` counts the times that the host has waited for the device, and `operations` the work done on it."""

    reads = operations = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs, wrappers, on_host = kwargs or {}, {}, []

        def unwrap(value):
            if isinstance(value, OnDevice):
                wrappers[id(value.held)] = value
                return value.held
            if isinstance(value, Tensor) and value.ndim:  # as on CUDA, a 0-d tensor is a scalar
                on_host.append(value)
            return torch.device("cpu") if isinstance(value, torch.device) else value

        held, options = _map(unwrap, args), {name: _map(unwrap, value) for name, value in kwargs.items()}
        target, kind = kwargs.get("device"), func.overloadpacket
        if not wrappers and target != STAND_IN:
            return func(*args, **kwargs)
        to_host = target not in (None, STAND_IN) or (kind is aten.copy_ and not isinstance(args[0], OnDevice))
        if kind in _INDEXING:
            indices = [index for index in args[1] if index is not None]
            on_host = [tensor for tensor in on_host if not any(tensor is index for index in indices)]
            self.reads += any(isinstance(index, OnDevice) and index.dtype == torch.bool for index in indices)
        writes_to_host = func._schema.is_mutable and isinstance(args[0], Tensor) and not isinstance(args[0], OnDevice)
        if wrappers and (on_host or (writes_to_host and "out" not in kwargs)) and kind is not aten.copy_:
            raise RuntimeError(f"Expected all tensors to be on the same device, in {func}.")
        self.reads += kind in _READS or (to_host and kind in (aten._to_copy, aten.copy_))
        self.operations += 1
        result = func(*held, **options)
        if to_host:
            return result
        if torch.Tag.inplace_view in func.tags:
            return return_and_correct_aliasing(func, args, kwargs, args[0])

        def wrap(value):
            if not isinstance(value, Tensor):
                return value
            return wrappers[id(value)] if func._schema.is_mutable and id(value) in wrappers else OnDevice(value)

        return _map(wrap, result)


class _Literals(TorchFunctionMode):
    """torch drops Python's values on their way to the meta device, so they go by way of the CPU."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func is Tensor.new_tensor and isinstance(args[0], OnDevice):
            func, args, kwargs = torch.tensor, args[1:], {"dtype": args[0].dtype, "device": STAND_IN} | kwargs
        if func in (torch.tensor, torch.as_tensor) and str(kwargs.get("device")) == "meta":
            if isinstance(args[0], OnDevice):
                return args[0].to(kwargs.get("dtype") or args[0].dtype, copy=func is torch.tensor)
            return func(*args, **kwargs | {"device": "cpu"}).to(STAND_IN)
        if func in (Tensor.__getitem__, Tensor.__setitem__) and isinstance(args[0], OnDevice):
            indices = args[1] if type(args[1]) is tuple else (args[1],)
            listed = [isinstance(index, list | range | np.ndarray) for index in indices]
            indices = [torch.tensor(np.array(i)) if is_list else i for i, is_list in zip(indices, listed, strict=True)]
            args = (args[0], tuple(indices), *args[2:])
        return func(*args, **kwargs)


def _map(function, value):
    return type(value)(_map(function, item) for item in value) if type(value) in (list, tuple) else function(value)


@contextmanager
def stand_in():
    with _Literals(), Device() as device:
        yield device


def moved(classifier):
    """The classifier on the stand-in, as ART would have put it on a GPU."""
    classifier.model.to(STAND_IN)
    for owner in (classifier, *classifier.preprocessing_operations):
        owner._device = STAND_IN
    classifier.optimizer.param_groups[0]["params"] = list(classifier.model.parameters())
    return classifier
