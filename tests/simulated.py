"""A simulated accelerator, `sim`, whose tensors keep their numbers in a hidden CPU tensor.

It refuses what CUDA refuses, counts the host's waits for it, and can run out of memory. It runs
Triton's kernels in the interpreter, and has graphs that replay operations on the same buffers. It
cannot show anything about speed, streams or NCCL. Importing this changes torch for the process.
"""

import hashlib
import os
import random
import traceback
import warnings
from collections import Counter
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import cache, partial
from importlib.util import find_spec
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from minicl.core.distributed import Distributed
from minicl.serving.batching import Engine

os.environ["TRITON_INTERPRET"] = "1"
_setup_privateuseone_for_python_backend("sim")
DEVICE = torch.device("sim", 0)
# Their result, or its shape, depends on values, which the host must first fetch.
READING = {"_local_scalar_dense", "nonzero", "masked_select", "equal", "allclose", "bincount"}
READING |= {"is_nonzero", "_unique2", "unique_dim", "_linalg_check_errors"}
INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
EMPTY = {"empty", "empty_like", "new_empty", "empty_strided", "new_empty_strided"}
# These add with atomics on CUDA, in any order. The values are the places of their terms.
ATOMIC = {"index_add": (2, 3), "index_add_": (2, 3), "embedding_dense_backward": (0, 1)}
launches = {}  # what each launch of a kernel wrote
waits = Counter()  # by the line of minicl
limits = SimpleNamespace(elements=None, failures=0)  # the largest tensor that fits
state = SimpleNamespace(capture=None, sync_mode=0, is_random_broken=False, captures=0, replays=0)


def count_wait():
    if state.capture:
        state.capture.is_invalid = True
        raise RuntimeError("operation not permitted when stream is capturing")
    if state.sync_mode in (1, "warn"):
        warnings.warn("called a synchronizing CUDA operation", stacklevel=1)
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


def unwrapped(value):
    return value.numbers if is_remote(value) else value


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


def compute(operation, arguments, keywords):
    name = operation.overloadpacket.__name__
    if name in ATOMIC and not torch.are_deterministic_algorithms_enabled():
        count = len(arguments[ATOMIC[name][0]])
        order = random.SystemRandom().sample(range(count), count)
        arguments = [x[order] if i in ATOMIC[name] else x for i, x in enumerate(arguments)]
    result = operation(*arguments, **keywords)
    if name in EMPTY and result.is_floating_point():
        result.fill_(torch.nan)
    return result


def map_tensors(function, value):
    """Like torch's `tree_map_only`, but faster."""
    if isinstance(value, torch.Tensor):
        return function(value)
    if type(value) in (list, tuple):
        return type(value)([map_tensors(function, item) for item in value])
    if isinstance(value, dict):
        return {key: map_tensors(function, item) for key, item in value.items()}
    return value


def tensors_in(value):
    found = []
    map_tensors(found.append, value)
    return found


def address(tensor):
    return tensor.untyped_storage().data_ptr()


class Graph:
    """As in CUDA, a capture changes no tensor, and a replay runs no Python of the model."""

    def __init__(self):
        self.steps, self.made, self.is_invalid = [], {}, False

    def record(self, operation, arguments, keywords):
        inputs = tensors_in((arguments, keywords))
        if operation.is_view or torch.Tag.inplace_view in operation.tags:
            return operation(*arguments, **keywords)
        if operation._schema.is_mutable:
            self.steps.append(partial(compute, operation, arguments, keywords))
            if address(inputs[0]) not in self.made:
                return arguments[0] if operation._schema.returns else None
            return operation(*arguments, **keywords)
        result = compute(operation, arguments, keywords)
        outputs = [x.detach() for x in tensors_in(result)]
        self.made |= {address(x): x for x in outputs if address(x) not in map(address, inputs)}

        def step():
            for own, new in zip(outputs, tensors_in(compute(operation, arguments, keywords))):
                own.copy_(new)

        self.steps.append(step)
        return result

    def replay(self):
        state.replays += 1
        with _disable_current_modes(), torch.no_grad():
            for step in self.steps:
                step()


@contextmanager
def capturing(graph, *arguments):
    state.capture, generator = graph, torch.get_rng_state()
    state.captures += 1
    try:
        yield
    finally:
        state.capture, state.is_random_broken = None, graph.is_invalid
        torch.set_rng_state(generator)
        for tensor in graph.made.values():
            tensor.fill_(torch.nan if tensor.is_floating_point() else 0)
        if graph.is_invalid:
            raise RuntimeError("operation failed due to a previous error during capture")


def get_rng_state(*device):
    """In a capture, the state is relative to that of each replay."""
    found = torch.get_rng_state()
    if state.capture:
        state.capture.steps.append(lambda: found.copy_(torch.get_rng_state()))
    return found


def set_rng_state(new, *device):
    torch.set_rng_state(new)
    if state.capture:
        state.capture.steps.append(partial(torch.set_rng_state, new))


def contents(value):
    if not isinstance(value, torch.Tensor):
        return value
    bits = value.detach().clone(memory_format=torch.contiguous_format).view(-1).numpy().tobytes()
    return value.dtype, value.shape, value.stride(), hashlib.sha256(bits).digest()


def patching_once():
    """The interpreter patches Triton's language at each call. Once in a launch is enough."""
    from triton.runtime import interpreter

    return mock.patch.object(interpreter, "_patch_lang", cache(interpreter._patch_lang))


def run_once(interpret, kernel, arguments, keywords):
    """The interpreter is slow and deterministic, so a launch that is repeated is looked up."""
    before = list(map(contents, arguments))
    key = kernel.fn, kernel.grid, *before, repr(keywords)
    if key not in launches:
        with patching_once():
            interpret(kernel, *arguments, **keywords)
        changed = [place for place, x in enumerate(arguments) if contents(x) != before[place]]
        launches[key] = {place: arguments[place].clone() for place in changed}
    else:
        for place, result in launches[key].items():
            arguments[place].data.copy_(result)


def launch(interpret, kernel, *arguments, **keywords):
    """Run a Triton kernel. The interpreter cannot compute in bf16, so it gets copies in fp32."""
    if not all(map(is_remote, tensors_in(arguments))):
        raise ValueError("Pointer argument cannot be accessed from Triton (cpu tensor?)")
    arguments = list(map(unwrapped, arguments))

    def step():
        wide = list(arguments)
        for place, x in enumerate(arguments):
            if getattr(x, "dtype", None) is torch.bfloat16:
                wide[place] = torch.empty_strided(x.shape, x.stride()).copy_(x)
        run_once(interpret, kernel, wide, keywords)
        for own, copy in zip(arguments, wide):
            if own is not copy:
                own.copy_(copy)

    if state.capture:
        return state.capture.steps.append(step)
    with _disable_current_modes(), torch.no_grad():
        step()


def simulate(operation, arguments, keywords):
    tensors = tensors_in((arguments, keywords))
    has_remote, target = any(map(is_remote, tensors)), keywords.get("device")
    to_device = has_remote if target is None else target.type == "sim"
    if not (has_remote or to_device):
        return operation(*arguments, **keywords)
    name = operation.overloadpacket.__name__
    is_upload = name in ("_to_copy", "copy_") and not is_remote(arguments[name == "copy_"])
    if state.capture and is_upload:
        raise RuntimeError("Cannot copy from the host during a capture.")
    if must_wait(operation, arguments, keywords, tensors, to_device):
        count_wait()
    is_random = torch.Tag.nondeterministic_seeded in operation.tags
    if is_random and state.is_random_broken and not state.capture:
        raise RuntimeError("Offset increment outside graph capture encountered unexpectedly.")
    arguments, keywords = map_tensors(unwrapped, (arguments, keywords))
    keywords |= {"device": "cpu"} if target else {}
    result = (state.capture.record if state.capture else compute)(operation, arguments, keywords)
    originals = {id(unwrapped(x)): x for x in tensors}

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

    return map_tensors(returned, result)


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
        "get_device_properties": SimpleNamespace(
            total_memory=1 << 30, shared_memory_per_block_optin=227 * 1024
        ),
        **dict.fromkeys(("Stream", "current_stream", "graph_pool_handle"), "a handle"),
        **dict.fromkeys(("device", "stream"), nullcontext()),
    }
    for name, answer in answers.items():
        patch.setattr(torch.cuda, name, lambda *x, answer=answer, **y: answer)
    patch.setattr(torch.cuda, "CUDAGraph", Graph)
    patch.setattr(torch.cuda, "graph", capturing)
    patch.setattr(torch.cuda, "get_sync_debug_mode", lambda: state.sync_mode)
    patch.setattr(torch.cuda, "set_sync_debug_mode", partial(setattr, state, "sync_mode"))
    if find_spec("triton"):
        from triton.runtime.interpreter import GridExecutor, interpreter_builder

        options = replace(interpreter_builder.options, sanitize_overflow=False)  # for speed
        patch.setattr(interpreter_builder, "options", options)
        interpret = GridExecutor.__call__
        patch.setattr(GridExecutor, "__call__", lambda *x, **y: launch(interpret, *x, **y))
    module = {"get_amp_supported_dtype": lambda: [torch.float16, torch.bfloat16]}
    module |= {"get_rng_state": get_rng_state, "set_rng_state": set_rng_state, "_initialized": True}
    module["device"] = lambda *device: nullcontext()
    vars(torch.sim).update(module)
    loop = Engine.loop

    def loop_on_device(engine):  # a mode holds for one thread
        with Factories():
            loop(engine)

    patch.setattr(Engine, "loop", loop_on_device)
    torch.autograd.set_multithreading_enabled(False)
    # On CUDA, `Module.to` keeps each `Parameter` object, and changes what it holds.
    torch.__future__.set_swap_module_params_on_conversion(True)


@pytest.fixture(scope="module", autouse=True)
def device():
    with pytest.MonkeyPatch.context() as patch, Factories():
        install(patch)
        patch.setattr("minicl.general.writing.OWN_PROMPTS", 12)
        patch.setattr("minicl.general.writing.PROMPT_TOKENS", 4)
        patch.setattr("minicl.general.writing.ANSWER_TOKENS", 3)
        yield patch
