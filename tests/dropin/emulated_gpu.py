"""Tensors that say they are on a GPU, and lie in memory that the emulator's kernels can reach.

PyTorch's own CUDA layer is not run. Work is done only when the current stream is waited for, which any use of such a
tensor does, so a kernel queued on another stream leaves its output unwritten. Their memory is never freed.
"""

import contextlib
import ctypes
import os
from types import SimpleNamespace

import torch
from ringfill import _library, attention

from harness import BUILD

LIBRARY = BUILD / "lib/libringfill_attention_emulated.so"
NON_BLOCKING = 1


@contextlib.contextmanager
def emulated_gpu(monkeypatch):
    """Yields the function that moves a tensor there."""
    cuda, stream, storages = ctypes.CDLL(os.fspath(LIBRARY)), ctypes.c_void_p(), set()
    assert cuda.cudaStreamCreateWithPriority(ctypes.byref(stream), NON_BLOCKING, 0) == 0

    def move(tensor):
        old = tensor.untyped_storage()
        if old.nbytes() > 0 and old.data_ptr() not in storages:
            address = ctypes.c_void_p()
            assert cuda.cudaMallocHost(ctypes.byref(address), ctypes.c_size_t(old.nbytes())) == 0
            storages.add(address.value)
            ctypes.memmove(address, old.data_ptr(), old.nbytes())
            new = torch.frombuffer((ctypes.c_char * old.nbytes()).from_address(address.value), dtype=tensor.dtype)
            tensor = new.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
        return tensor.as_subclass(OnGpu)

    class OnGpu(torch.Tensor):
        is_cuda, device = True, torch.device("cuda", 0)

        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            cuda.cudaStreamSynchronize(stream)
            with torch._C.DisableTorchFunctionSubclass():
                result = function(*args, **(kwargs or {}))
                if function is torch.Tensor.cpu:
                    return result.as_subclass(torch.Tensor).clone()
                return move(result) if isinstance(result, torch.Tensor) else result

    monkeypatch.setenv("RINGFILL_ATTENTION_LIBRARY", os.fspath(LIBRARY))
    monkeypatch.setattr(torch.cuda, "current_stream", {OnGpu.device: SimpleNamespace(cuda_stream=stream.value)}.get)
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    monkeypatch.setattr(attention, "_operator", attention._launch)  # the dispatcher would know them for the CPU's
    _library._library.cache_clear()
    yield move
    _library._library.cache_clear()
    cuda.cudaStreamDestroy(stream)
