"""How many images go through the model at once."""

import re
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from feint.engine.tape import Tape
from feint.errors import FeintError

_CACHED_VALUES, _VALUES_PER_UNIT = 2**22, 2**21
_PADDED_SHARES = 0, 1 / 64, 1 / 16, 1 / 8, 1 / 4, 1 / 2, 3 / 4, 1


class Batching:
    """Splits work into batches, which shrink for good if memory runs out."""

    def __init__(self, size: int, cheap: int = 1) -> None:
        self.size = size
        self.cheap = cheap
        """Up to this many images, a GPU's pass takes about a millisecond."""

    @classmethod
    def suited_to(cls, tape: Tape, images: Tensor) -> "Batching":
        """Powers of two, from the size of the activations. Not timed, so that runs repeat."""
        results = [call.result for call in tape.calls if call.result.requires_grad]
        sizes = [result.numel() // len(images) for result in results or [images]]
        if not images.is_cuda:
            # Past the processor's cache, a larger batch is slower per image.
            return cls(_power_of_two(min(128, max(2, _CACHED_VALUES // max(*sizes, 1)))))
        gpu = torch.cuda.get_device_properties(images.device)
        values = sum(sizes) + images[0].numel()
        size = _power_of_two(min(1024, gpu.total_memory // 16 // (values + 16 * images[0].numel())))
        return cls(size, _power_of_two(gpu.multi_processor_count * _VALUES_PER_UNIT // values))

    def padded(self, count: int) -> int:
        """One of a few lengths: on a GPU, every new shape costs a choice of kernels and a graph."""
        rest = count % self.size
        lengths = (int(share * self.size) for share in _PADDED_SHARES)
        return count - rest + next(length for length in lengths if length >= rest)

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


def repeating_last(count: int, length: int, device: torch.device) -> Tensor:
    """``range(count)``, with its last place repeated up to the length."""
    return torch.arange(length, device=device).clamp_max_(count - 1)


def _power_of_two(most: int) -> int:
    return 1 << max(most, 1).bit_length() - 1


def is_out_of_memory(error: BaseException) -> bool:
    by_type = isinstance(error, MemoryError | torch.OutOfMemoryError)
    return by_type or re.search("out of memory|can't allocate memory", str(error)) is not None
