"""A function apart from its source: graphs with symbolic sizes, and when each of them holds.

`writing.py` traces until the sizes are covered, and `reading.py` makes a primitive of the result.
"""

FORMAT = 1
MOST_TEXT = 1 << 26
"""Bytes of JSON for one function's graphs."""
