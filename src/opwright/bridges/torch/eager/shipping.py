"""An exported function as text, which a `torch.export` file keeps as the name of our op."""

import base64
import json
import zlib
from functools import partial

import numpy as np

from opwright.frontend.exported import MOST_TEXT
from opwright.frontend.exported.reading import as_primitive
from opwright.frontend.exported.writing import Writer
from opwright.frontend.tracing.primitive import Primitive
from opwright.ir.dtypes import as_dtype
from opwright.ir.encoding import UnexportableError
from opwright.storage import reading

MARK = " graphs:"


def packed(writer: Writer) -> str:
    arrays = [
        [x.array.dtype.name, x.array.shape, base64.b64encode(x.array.tobytes()).decode()]
        for x in writer.arrays
    ]
    if len(text := json.dumps(writer.contents() | {"arrays": arrays})) > MOST_TEXT:
        raise UnexportableError("Its graphs and constants are over the limit of 64 MiB.")
    return MARK + base64.b64encode(zlib.compress(text.encode())).decode()


def unpacked(name: str) -> Primitive:
    title, _, data = name.partition(MARK)
    while_reading = partial(reading, f"The op {title[:80]}")
    with while_reading():
        try:
            text = zlib.decompressobj().decompress(base64.b64decode(data), MOST_TEXT + 1)
        except zlib.error as error:
            raise ValueError(error) from None
        if len(text) > MOST_TEXT:
            raise ValueError("its graphs and constants are over the limit of 64 MiB")
        contents = json.loads(text)
        arrays = [
            np.frombuffer(base64.b64decode(values), as_dtype(str(dtype))).reshape(shape)
            for dtype, shape, values in contents["arrays"]
        ]
    return as_primitive(contents, arrays, while_reading)
