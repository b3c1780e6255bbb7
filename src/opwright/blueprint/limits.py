"""What a blueprint may ask for. Each keeps validation quick, and is far above a real model."""

FILE_BYTES = 64 << 20
NODES = 100_000
NAME_LENGTH = 200
NODE_INPUTS = 1024
AXES = 16
NAMED_SIZES = 32
NESTED_SCANS = 8
ELEMENTS = 1 << 40
"""In one value, not counting its named axes."""
PARAMETERS = 1 << 34
OPTION_DEPTH = 8
OPTION_ITEMS = 4096
OPTION_TOTAL = 1 << 22
"""The whole numbers of one option, added up. An op may loop or allocate by them."""
NODE_CORE_OPS = 20_000
CORE_OPS = 2_000_000
