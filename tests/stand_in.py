"""A stand-in for a CUDA card, on a CPU build of torch: real values, and CUDA's rules.

- An operation refuses a mix of host and card tensors, but for the exceptions that CUDA makes.
- A tensor on the card has no `.numpy()`.
- A copy to the host that does not block holds rubbish until an event after it has been waited for.
- Pinned memory is tracked, so that `copies_to_pin` can count the copies made to get it.

`install` changes torch for good, so call it in a process of its own. It has no graphs.
"""

import contextlib
import threading
import weakref

import torch
from torch.utils import _foreach_utils, _python_dispatch, _pytree, backend_registration

from asyncrl.models.torch import devices

DEVICE = "standin:0"
AVAILABLE = hasattr(backend_registration, "_setup_privateuseone_for_python_backend")
aten = torch.ops.aten
copies_to_pin = []

_FACTORIES = [
    *(aten.empty.memory_format, aten.empty_strided.default, aten.scalar_tensor.default),
    *(aten.arange.default, aten.arange.start, aten.arange.start_step),
    *(aten.zeros.default, aten.ones.default, aten.full.default),
    *(aten.rand.default, aten.randn.default, aten.randint.default, aten.randperm.default),
]
_TAKE_HOST_INDICES = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)
_pinned = weakref.WeakValueDictionary()
_late_copies = threading.local()
_libraries = []


class OnCard(torch.Tensor):
    """Says that it is on the card, and keeps its values in the host tensor `values_`."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        layout = values.shape, values.stride(), values.storage_offset()
        tensor = cls._make_wrapper_subclass(cls, *layout, dtype=values.dtype, device=DEVICE)
        tensor.values_ = values
        return tensor

    def __repr__(self):
        return f"OnCard({self.values_})"

    def __deepcopy__(self, memo):
        twin = OnCard(self.values_.clone())
        if isinstance(self, torch.nn.Parameter):
            twin = torch.nn.Parameter(twin, self.requires_grad)
        return memo.setdefault(id(self), twin)

    def tolist(self):
        return self.values_.tolist()

    def numpy(self, *, force=False):
        if force:
            return self.values_.clone().numpy()
        raise TypeError(f"can't convert {DEVICE} device type tensor to numpy")

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        _refuse_mixing(operation, args, kwargs)
        plain_args, plain_kwargs = _pytree.tree_map_only(
            OnCard, lambda tensor: tensor.values_, (args, _for_host(kwargs))
        )
        if operation.overloadpacket is aten.to:  # Inference mode leaves it whole.
            return operation.decompose(*args, **kwargs)
        result = _CARD_ONLY.get(operation, operation)(*plain_args, **plain_kwargs)
        if operation is aten.copy_.default:
            return args[0]
        if str(kwargs.get("device")) == "cpu":
            return _arrives_late(result) if kwargs.get("non_blocking") else result
        if result is None:
            return None
        result = _pytree.tree_map_only(torch.Tensor, OnCard, result)
        return _python_dispatch.return_and_correct_aliasing(operation, args, kwargs, result)


def _refuse_mixing(operation, args, kwargs):
    """CUDA takes numbers and indices from the host, and copies between the two."""
    if operation is aten.copy_.default:
        return
    if operation.overloadpacket in _TAKE_HOST_INDICES:
        args = args[0], *args[2:]
    for leaf in _pytree.tree_leaves((args, kwargs)):
        if isinstance(leaf, torch.Tensor) and not isinstance(leaf, OnCard) and leaf.ndim:
            raise RuntimeError(f"Expected all tensors to be on the same device, in {operation}")


def _for_host(kwargs):
    changes = {"device": torch.device("cpu"), "pin_memory": False, "non_blocking": False}
    return {name: changes.get(name, value) for name, value in kwargs.items()}


def _arrives_late(values):
    rubbish = torch.full_like(values, 77)
    vars(_late_copies).setdefault("pairs", []).append((rubbish, values))
    return rubbish


def _lstm_cell(from_input, from_hidden, cell, input_bias=None, hidden_bias=None):
    total = from_input + from_hidden
    if input_bias is not None:
        total = total + input_bias + hidden_bias
    gates = total.unflatten(1, (4, -1)).sigmoid()
    gates[:, 2] = total.chunk(4, 1)[2].tanh()
    admit, keep, news, show = gates.unbind(1)
    cell = keep * cell + admit * news
    return show * cell.tanh(), cell, gates.flatten(1)


def _lstm_cell_backward(by_output, by_cell, old_cell, cell, gates, has_bias):
    admit, keep, news, show = gates.chunk(4, 1)
    by_output, by_cell = (torch.zeros_like(cell) if g is None else g for g in (by_output, by_cell))
    by_cell = by_cell + by_output * show * (1 - cell.tanh().square())
    by_gates = [by_cell * news, by_cell * old_cell, by_cell * admit, by_output * cell.tanh()]
    slopes = [admit * (1 - admit), keep * (1 - keep), 1 - news.square(), show * (1 - show)]
    by_total = torch.cat(by_gates, 1) * torch.cat(slopes, 1)
    return by_total, by_cell * keep, by_total.sum(0)


_CARD_ONLY = {
    aten._thnn_fused_lstm_cell.default: _lstm_cell,
    aten._thnn_fused_lstm_cell_backward_impl.default: _lstm_cell_backward,
}


class _Event:
    def __init__(self, blocking=False):
        self._blocking = blocking

    def record(self, stream=None):
        self._copies = vars(_late_copies).pop("pairs", [])

    def synchronize(self):
        assert self._blocking, "this wait would spin a core"
        for target, values in self._copies:
            target.copy_(values)


class _Stream:
    def __init__(self, *_):
        pass

    def record_event(self):
        return _Event()

    def wait_event(self, event):
        pass


def _track_pinned_memory():
    plain_empty = torch.empty

    def empty(*args, pin_memory=False, **kwargs):
        tensor = plain_empty(*args, **kwargs)
        if pin_memory:
            _pinned[tensor.data_ptr()] = tensor.untyped_storage()
        return tensor

    def pin_memory(tensor):
        if tensor.data_ptr() in _pinned or not tensor.numel():
            return tensor
        copies_to_pin.append(tensor.shape)
        return tensor.clone()

    torch.empty, torch.Tensor.pin_memory = empty, pin_memory


def install():
    backend_registration._setup_privateuseone_for_python_backend("standin")
    _libraries.append(library := torch.library.Library("aten", "IMPL"))
    for factory in _FACTORIES:

        def make(*args, factory=factory, **kwargs):
            return OnCard(factory(*args, **_for_host(kwargs)))

        library.impl(factory, make, "PrivateUse1")
    torch.standin.get_amp_supported_dtype = lambda: [torch.bfloat16]
    torch.__future__.set_overwrite_module_params_on_conversion(True)
    torch.autograd.set_multithreading_enabled(False)  # The card's own thread has no Python state.
    _foreach_utils._foreach_supported_types.append(OnCard)

    # asyncrl takes it for a CUDA card, so that its streams, events and pinned copies are used.
    devices.is_cuda = lambda device: device.type == "standin"
    torch.cuda.Event = _Event
    torch.cuda.Stream = torch.cuda.current_stream = _Stream
    torch.cuda.device = torch.cuda.stream = contextlib.nullcontext
    torch.cuda.set_device = lambda device: None
    _track_pinned_memory()
