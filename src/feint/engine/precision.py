"""Which number formats a search may use on this device."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import torch

from feint.engine.kernels import FrozenConv, Geometry

# A change under this many roundings drowns in those of the activations: at 0.2/255, a search in
# bfloat16 gained 6% less margin on a ResNet-18 than one in float32.
_VISIBLE = 0.45


def short_formats(device: torch.device, finest_change: float) -> list[torch.dtype]:
    """The 16-bit formats that are faster here and can show such a change, best first."""
    formats = [torch.float16] if device.type == "cuda" else []
    formats += [torch.bfloat16] if bfloat16_is_faster(device) else []
    return [dtype for dtype in formats if finest_change >= _VISIBLE * torch.finfo(dtype).eps]


@contextmanager
def tf32(device: torch.device, convolutions: bool = False) -> Iterator[None]:
    """By default, a GPU's float32 is real float32 within this context."""
    wanted = {}
    if device.type == "cuda":
        conv = torch.backends.cudnn.conv  # type: ignore[attr-defined]
        wanted = {torch.backends.cuda.matmul: "ieee", conv: "tf32" if convolutions else "ieee"}
    before = {backend: backend.fp32_precision for backend in wanted}
    try:
        for backend, precision in wanted.items():
            backend.fp32_precision = precision
        yield
    finally:
        for backend, precision in before.items():
            backend.fp32_precision = precision


@cache
def bfloat16_is_faster(device: torch.device) -> bool:
    """Whether this processor has real bfloat16 arithmetic. Emulating it is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    if device.type != "cpu" or not torch.backends.mkldnn.is_available():
        return False
    if not torch.ops.mkldnn._is_mkldnn_bf16_supported():
        return False
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # threads that wait for a busy core would swamp the timing
    try:
        return _seconds(torch.bfloat16) < 0.85 * _seconds(torch.float32)
    finally:
        torch.set_num_threads(threads)


def _seconds(dtype: torch.dtype) -> float:
    layer = FrozenConv(torch.ones(64, 64, 3, 3), None, Geometry(padding=(1, 1)), False, dtype)
    x = torch.ones(1, 64, 16, 16, dtype=dtype).contiguous(memory_format=torch.channels_last)
    times = []
    for _ in range(8):
        start = time.perf_counter()
        layer(x)
        times.append(time.perf_counter() - start)
    return min(times)
