"""Share a number of atoms among heads, by what each gains from them."""

import numpy as np

LEAST = 2  # atoms in a head: the first token, and the others merged


def sizes_up_to(most: int) -> tuple[int, ...]:
    """List the sizes that a head may have: 2, 4, 8, 12, 16, 24, 32, 48, and so on."""
    sizes = sorted(base << power for base in (8, 12) for power in range(most.bit_length()))
    return tuple(size for size in (LEAST, 4, *sizes) if size <= max(most, LEAST))


def allocate(losses: np.ndarray, sizes: np.ndarray, total: int) -> np.ndarray:
    """Choose each head's size, as an index into `sizes`, so that they sum to `total` at most.

    All start at the first size. Then, while any fits, the jump is taken that lowers a head's loss
    most for each atom that it adds.

    Args:
        losses: Each head's loss at each size, `[heads, sizes]`.
        sizes: In rising order.
        total: At least the first size for every head.
    """
    heads, chosen = np.arange(len(losses)), np.zeros(len(losses), int)
    while True:
        added = sizes[None] - sizes[chosen][:, None]
        fits = (added > 0) & (added <= total - sizes[chosen].sum())
        gains = np.where(fits, (losses[heads, chosen][:, None] - losses) / np.maximum(added, 1), 0)
        if not gains.max() > 0:
            return chosen
        head, size = np.unravel_index(gains.argmax(), gains.shape)
        chosen[head] = size
