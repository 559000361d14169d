"""Sizes, rounded up to what tiles and blocks need."""

SMALLEST_SIDE = 16  # of a product on tensor cores


def ceil_div(size: int, block: int) -> int:
    return -(-size // block)


def rounded_up(size: int, multiple: int) -> int:
    return ceil_div(size, multiple) * multiple


def padded(size: int, least: int = SMALLEST_SIDE) -> int:
    """The next power of two."""
    return max(1 << (size - 1).bit_length(), least)
