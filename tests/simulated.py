"""A simulated accelerator, `sim`, whose tensors keep their numbers in a hidden CPU tensor.

It refuses what CUDA refuses, counts the host's waits for it, and can run out of memory. It cannot
show anything about kernels, graphs or NCCL. Importing this changes torch for the whole process.
"""

import traceback
from collections import Counter
from contextlib import nullcontext
from types import SimpleNamespace

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from minicl.engine.distributed import Distributed

_setup_privateuseone_for_python_backend("sim")
DEVICE = torch.device("sim", 0)
# Their result, or its shape, depends on values, which the host must first fetch.
READING = {"_local_scalar_dense", "nonzero", "masked_select", "equal", "allclose", "bincount"}
READING |= {"is_nonzero", "_unique2", "unique_dim", "_linalg_check_errors"}
INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
waits = Counter()  # by the line of minicl
limits = SimpleNamespace(elements=None, failures=0)  # the largest tensor that fits


def count_wait():
    frames = (frame for frame, _ in traceback.walk_stack(None))
    own = next((x for x in frames if "/minicl/" in x.f_code.co_filename), None)
    waits[own and f"{own.f_code.co_filename.rpartition('/minicl/')[2]}:{own.f_lineno}"] += 1


class Remote(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, numbers):
        layout = {"strides": numbers.stride(), "storage_offset": numbers.storage_offset()}
        with torch.inference_mode(numbers.is_inference()):
            tensor = cls._make_wrapper_subclass(
                cls, numbers.shape, **layout, dtype=numbers.dtype, device=DEVICE
            )
        tensor.numbers = numbers
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operation, types, arguments=(), keywords=None):
        return simulate(operation, arguments, keywords or {})

    # torch implements the rest without its dispatcher.

    data = property(torch.Tensor.detach, lambda self, new: vars(self).update(numbers=new.numbers))

    def __repr__(self):
        return f"Remote({self.numbers})"

    def __deepcopy__(self, memo):
        copy = self.detach().clone()
        return torch.nn.Parameter(copy, self.requires_grad) if hasattr(self, "_is_param") else copy

    def data_ptr(self):
        return self.numbers.data_ptr()

    def tolist(self):
        return self.cpu().tolist()

    def numpy(self):
        raise TypeError("A tensor on a device cannot become an array.")

    def new_tensor(self, values, dtype=None):
        return torch.tensor(values, dtype=dtype or self.dtype).to(DEVICE)

    def __getitem__(self, index):
        return super().__getitem__(with_tensors(index))

    def __setitem__(self, index, value):
        if not isinstance(value, torch.Tensor):
            value = torch.full((), value, dtype=self.dtype, device=DEVICE)
        super().__setitem__(with_tensors(index), value)


def with_tensors(index):
    parts = index if isinstance(index, tuple) else (index,)
    return tuple(torch.tensor(x, dtype=torch.long) if isinstance(x, list) else x for x in parts)


def is_remote(value):
    return isinstance(value, Remote)


def must_wait(operation, arguments, keywords, tensors, to_device):
    """Return whether CUDA would block here, or raise if it would refuse."""
    name, local = operation.overloadpacket.__name__, [x for x in tensors if not is_remote(x)]
    if operation.namespace == "mkldnn" or keywords.get("generator"):
        raise RuntimeError(f"{operation} works only on the CPU, as it is called here.")
    if name == "_to_copy":
        return is_remote(arguments[0]) != to_device and not keywords.get("non_blocking")
    if name == "copy_":
        return bool(local) and arguments[1].dim() > 0
    if name in INDEXING and is_remote(arguments[0]):
        indices = [x for x in arguments[1] if x is not None]
        local = [x for x in arguments[2:3] if not is_remote(x) and x.dim()]
        if not local:
            return any(not is_remote(x) or x.dtype == torch.bool for x in indices)
    # A scalar from the CPU is allowed, unless it is the target.
    is_target = local and local[0] is arguments[0] and operation._schema.is_mutable
    is_mixed = len(local) < len(tensors) and (is_target or any(x.dim() for x in local))
    if is_mixed and name != "_has_compatible_shallow_copy_type":
        raise RuntimeError(f"{operation} got tensors on two devices.")
    return name in READING or (name == "segment_reduce" and not keywords.get("unsafe"))


def simulate(operation, arguments, keywords):
    leaves, structure = pytree.tree_flatten((arguments, keywords))
    tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
    has_remote, target = any(map(is_remote, tensors)), keywords.get("device")
    to_device = has_remote if target is None else target.type == "sim"
    if not (has_remote or to_device):
        return operation(*arguments, **keywords)
    if must_wait(operation, arguments, keywords, tensors, to_device):
        count_wait()
    leaves = [leaf.numbers if is_remote(leaf) else leaf for leaf in leaves]
    arguments, keywords = pytree.tree_unflatten(leaves, structure)
    result = operation(*arguments, **keywords | ({"device": "cpu"} if target else {}))
    originals = {id(x.numbers if is_remote(x) else x): x for x in tensors}

    def returned(numbers):
        if operation._schema.is_mutable and id(numbers) in originals:
            original = originals[id(numbers)]
            if original.shape != numbers.shape or original.stride() != numbers.stride():
                torch._C.TensorBase.data.__set__(original, Remote(numbers))
            return original
        if limits.elements and not operation.is_view and numbers.numel() > limits.elements:
            limits.failures += 1
            raise torch.OutOfMemoryError("The simulated device is full.")
        return Remote(numbers) if to_device else numbers

    return pytree.tree_map_only(torch.Tensor, returned, result)


class Factories(TorchDispatchMode):
    """Catches the operations that make a tensor on the device out of none."""

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        return simulate(operation, arguments, keywords or {})


def install(patch):
    """Make `--device cuda`, and the default, mean the simulated device."""
    on_cpu, choose = torch.tensor, Distributed.device
    patch.setattr(torch, "tensor", lambda x, device="cpu", **y: on_cpu(x, **y).to(device or "cpu"))
    patch.setattr(
        Distributed, "device", lambda x, name: choose(x, name) if name == "cpu" else DEVICE
    )
    answers = {"is_bf16_supported": True, "mem_get_info": (1 << 30, 1 << 30), "memory_reserved": 0}
    answers |= {
        "memory_allocated": 0,
        "max_memory_allocated": 1 << 20,
        "get_device_properties": SimpleNamespace(total_memory=1 << 30),
    }
    for name, answer in answers.items():
        patch.setattr(torch.cuda, name, lambda *x, answer=answer, **y: answer)
    module = {"get_amp_supported_dtype": lambda: [torch.float16, torch.bfloat16]}
    module["get_rng_state"] = lambda *device: torch.get_rng_state()
    module["set_rng_state"] = lambda state, *device: torch.set_rng_state(state)
    module["device"] = lambda *device: nullcontext()
    vars(torch.sim).update(module)
    torch.autograd.set_multithreading_enabled(False)
    # On CUDA, `Module.to` keeps each `Parameter` object, and changes what it holds.
    torch.__future__.set_swap_module_params_on_conversion(True)
