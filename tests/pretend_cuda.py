"""Two GPUs that exist only as rules, so that the CUDA path can be tested without one.

All the arithmetic runs on the CPU. A tensor is on a GPU when its storage is marked so, which its
views share. Each of torch's Python calls is then held to CUDA's rules about mixing devices. This
shows nothing about CUDA's own kernels, memory or speed, nor about the inside of a backward pass.
"""

import sys
import threading
from collections import Counter
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch
import torch._dynamo  # which optimisers import late, and which must not see the patches
from torch import Tensor
from torch.overrides import TorchFunctionMode

CPU = torch.device("cpu")
# These take only a shape or a type from their other tensor, or copy across devices.
ACROSS = {"copy_", "fill_", "view_as", "expand_as", "reshape_as", "is_same_size", "__set__"}
ACROSS |= {"_has_compatible_shallow_copy_type", "backward"}
# Elsewhere, a tensor of no dimensions on the CPU counts as a plain number.
NO_NUMBERS = {"cat", "stack", "vstack", "equal"}
ROUNDED_BY_TF32 = {"conv2d", "conv3d", "conv_transpose2d", "conv_transpose3d", "backward", "grad"}


def device_of(tensor):
    return getattr(tensor.untyped_storage(), "pretended", CPU)


def tensors_in(*values):
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += tensors_in(*value)
    return found


def marked(tensor, device):
    if device != CPU:
        tensor.untyped_storage().pretended = device
    return tensor


def resolved(device):
    device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    return torch.device("cuda", device.index or 0) if device.type == "cuda" else CPU


def moved(tensor, device):
    return tensor if device_of(tensor) == device else marked(tensor.clone(), device)


def tf32_is_on():
    cudnn = torch.backends.cudnn
    return cudnn.conv.fp32_precision == "tf32" if hasattr(cudnn, "conv") else cudnn.allow_tf32


class CudaRules(TorchFunctionMode):
    def __init__(self, gpus):
        super().__init__()
        self.gpus = gpus

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(function, "__name__", "")
        if name == "__get__":
            return self.attribute(function, args[0])
        if name in ("to", "cpu", "cuda", "type_as"):
            return self.transfer(name, *args, **kwargs)
        if name == "pin_memory":
            assert device_of(args[0]) == CPU, "only a CPU tensor can be pinned"
            return args[0].clone()
        given = tensors_in(args[:1] if name == "__deepcopy__" else args, *kwargs.values())
        if kwargs.get("device") is not None and name != "_parse_to":
            device, kwargs["device"] = resolved(kwargs["device"]), CPU
            check_generator(kwargs, device)
            return moved(function(*args, **kwargs), device)
        device = self.common_device(name, args, given)
        check_generator(kwargs, device)
        result = function(*args, **kwargs)
        if device != CPU and name not in ACROSS:
            old = {id(tensor.untyped_storage()) for tensor in given}
            for tensor in tensors_in(result):
                marked(tensor, CPU if id(tensor.untyped_storage()) in old else device)
        return result

    def attribute(self, getter, tensor):
        name, device = getattr(getter.__self__, "__name__", ""), device_of(tensor)
        answers = {"device": device, "is_cuda": device != CPU, "is_cpu": device == CPU}
        if name in answers and device != CPU:
            return answers[name]
        value = getter(tensor)
        return marked(value, device) if isinstance(value, Tensor) else value

    def transfer(self, name, tensor, *args, **kwargs):
        if name in ("cpu", "cuda"):
            return moved(tensor, resolved(args[0] if args and args[0] is not None else name))
        copy = kwargs.pop("copy", False)
        if args and isinstance(args[0], Tensor):
            device, dtype = device_of(args[0]), args[0].dtype
        else:
            device, dtype, *_ = torch._C._nn._parse_to(*args, **kwargs)
            device = resolved(device) if device else device_of(tensor)
        layout = kwargs.get("memory_format", torch.preserve_format)
        copy |= device != device_of(tensor)
        return marked(tensor.to(dtype or tensor.dtype, copy=copy, memory_format=layout), device)

    def common_device(self, name, args, given):
        """Where a call's result lies. Raises where CUDA would."""
        if name in ("__getitem__", "__setitem__"):
            given = compared_in_indexing(*args)
        elif name in ("tensor", "as_tensor") and not isinstance(args[0], Tensor):
            return CPU  # a list's numbers are fetched one by one
        gpus = set(map(device_of, given)) - {CPU}
        if not gpus:
            return CPU
        self.gpus.calls[name] += 1
        if name in ROUNDED_BY_TF32 and tf32_is_on():
            self.gpus.rounded.add(name)
        if name in ("numpy", "__array__"):
            raise TypeError("can't convert a cuda tensor to numpy")
        in_place = (name.endswith("_") and not name.endswith("__")) or name in (
            "__iadd__",
            "__imul__",
        )
        strays = [t for t in given if device_of(t) == CPU and (t.dim() or name in NO_NUMBERS)]
        if name not in ACROSS and (gpus != {device := min(gpus, key=str)} or strays):
            raise RuntimeError(f"{name}: expected all tensors to be on the same device, {device}")
        if name not in ACROSS and in_place and device_of(given[0]) == CPU:
            raise RuntimeError(f"{name}: expected the tensor that it changes on {min(gpus)}")
        return gpus.pop()


def compared_in_indexing(tensor, index, *value):
    """Indices may stay on the CPU, and plain slices may be assigned from anywhere."""
    indices = [one for one in tensors_in(index) if one.dim()]
    on_gpu = [one for one in indices if device_of(one) != CPU]
    return [tensor, *on_gpu, *(tensors_in(value) if indices else ())]


def check_generator(kwargs, device):
    generator = kwargs.get("generator")
    if generator is not None and getattr(generator, "pretended", CPU).type != device.type:
        raise RuntimeError(f"expected a generator on the same device, {device}")


class Generator(torch.Generator):
    def __new__(cls, device="cpu"):
        return super().__new__(cls)

    def __init__(self, device="cpu"):
        self.pretended = resolved(device)


ANSWERS = {
    "is_available": True,
    "device_count": 2,
    "current_device": 0,
    "is_bf16_supported": True,
    "get_device_properties": SimpleNamespace(total_memory=16 * 2**30),
}


def told_to_medtta(real, answer):
    """torch itself would go on to look for a driver."""

    def function(*args, **kwargs):
        asker = sys._getframe(1).f_globals.get("__name__", "")
        return answer if asker.startswith("medtta.") else real(*args, **kwargs)

    return function


@contextmanager
def pretend_cuda():
    """Gives `calls`, which counts what ran on a GPU, and `rounded`, what ran there with TF32 on."""
    gpus = SimpleNamespace(calls=Counter(), rounded=set())
    start, autocast = threading.Thread.start, torch.autocast

    def start_under_the_rules(thread):
        def run(run=thread.run):
            with CudaRules(gpus):
                run()

        thread.run = run
        start(thread)

    with pytest.MonkeyPatch.context() as patch, CudaRules(gpus):
        for name, answer in ANSWERS.items():
            patch.setattr(torch.cuda, name, told_to_medtta(getattr(torch.cuda, name), answer))
        patch.setattr(torch, "Generator", Generator)
        patch.setattr(
            torch, "autocast", lambda _, *args, **kwargs: autocast("cpu", *args, **kwargs)
        )
        patch.setattr(threading.Thread, "start", start_under_the_rules)
        yield gpus
