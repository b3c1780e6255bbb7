"""The words through which kernels report to the host. It stops at the first two."""

SAW_NAN, FAILED_CHECK, REFUSED_VALUES = range(3)
CHECK_MASK = 1023
"""Index check n leaves the value that it refused in word `REFUSED_VALUES + (n & CHECK_MASK)`."""
WORDS = REFUSED_VALUES + CHECK_MASK + 1


def word_of_check(number: int) -> int:
    return REFUSED_VALUES + (number & CHECK_MASK)
