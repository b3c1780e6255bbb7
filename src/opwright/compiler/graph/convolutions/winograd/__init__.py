"""Winograd's convolution: 16 products give four outputs of a 3x3 filter, in place of 36.

`transforms.py` has the algebra, `tiles.py` the layouts, and `lowering.py` puts them together.
"""
