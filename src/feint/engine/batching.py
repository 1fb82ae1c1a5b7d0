"""How many images go through the model at once."""

import re
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from feint.engine.tape import Tape
from feint.errors import FeintError

_CACHED_VALUES = 2**22
_PADDED_SHARES = 0, 1 / 64, 1 / 16, 1 / 8, 1 / 4, 1 / 2, 3 / 4, 1


class Batching:
    """Splits work into batches, which shrink for good if memory runs out."""

    def __init__(self, size: int) -> None:
        self.size = size

    def padding(self, count: int, device: torch.device) -> Tensor:
        """``range(count)``, with its last place repeated up to one of a few lengths.

        On a GPU, every new shape costs a choice of kernels and a graph.
        """
        rest = count % self.size
        lengths = (int(share * self.size) for share in _PADDED_SHARES)
        padded = count - rest + next(length for length in lengths if length >= rest)
        return torch.arange(padded, device=device).clamp_max_(count - 1)

    def map(self, count: int, work: Callable[[slice], Sequence[Tensor]]) -> list[Tensor]:
        """Join what ``work`` returns for consecutive parts of ``range(count)``."""
        parts, start = [], 0
        while start < count:
            size = min(self.size, count - start)
            try:
                parts.append(work(slice(start, start + size)))
                start += size
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                if size == 1:
                    raise FeintError("The model runs out of memory on a single image.") from error
                self.size = size // 2
        if len(parts) == 1:
            return list(parts[0])
        return [torch.cat(column) for column in zip(*parts, strict=True)]


def is_out_of_memory(error: BaseException) -> bool:
    by_type = isinstance(error, MemoryError | torch.OutOfMemoryError)
    return by_type or re.search("out of memory|can't allocate memory", str(error)) is not None


def batch_size(tape: Tape, images: Tensor) -> int:
    """A power of two, from the size of the activations. Not timed, so that runs repeat."""
    results = [call.result for call in tape.calls if call.result.requires_grad]
    sizes = [result.numel() // len(images) for result in results or [images]]
    if images.is_cuda:
        memory = torch.cuda.get_device_properties(images.device).total_memory
        fitting = min(1024, memory // 4 // (4 * sum(sizes) + 64 * images[0].numel()))
    else:
        # Past the processor's cache, a larger batch is slower per image.
        fitting = min(128, max(2, _CACHED_VALUES // max(*sizes, 1)))
    return 1 << max(fitting, 1).bit_length() - 1
