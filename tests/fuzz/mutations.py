"""Random damage to bytes, to JSON, to safetensors files and to program text."""

import copy
import json
import math
import re
import struct
import zlib

import numpy as np

import opwright as ow

NUMBERS = [0, 1, -1, 2, 3, 7, 255, 65536, 10**6, 2**31, -(2**31), 2**32, 2**40, 2**63, 2**64]
NUMBERS += [10**400, -(10**400), 0.5, -0.5, 1.0, 1e308, 5e-324, math.inf, -math.inf, math.nan]
TEXTS = ["", " ", "x", ".", "..", "a.b", "0", "-1", "inf", "\0", "\n", "\ud800", "語", "x" * 10**5]
ODD = [*NUMBERS, *TEXTS, None, None, True, False, [], [], [[]], [None], [1, 2], {}, {}, {"x": 1}]
BYTES = [b"\0", b"\xff", b"\xff" * 8, b"\x7f\xff\xff\xff", b"\x80\0\0\0", b"\0" * 8, b"\xc3"]
BYTES += [b"\xef\xbb\xbf", b"\r", b"\n", b'"', b"\\", b"[", b"{", b"}", b"-", b"9" * 20]
_RAW = "<raw>"
_RAW_JSON = [
    *("[" * n + "]" * n for n in (50, 300, 900, 100_000)),
    *('{"list": [' * n + "]}" * n for n in (150, 400)),
    *("9" * 5000, "1e999", "-0", '{"x": 1, "x": 2}', '"\\ud800"'),
]


def of_bytes(rng, data):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 1, 2, 5])):
        # Headers come first and directories last, so the ends get more of it.
        near = int(rng.expovariate(1 / 24)) % (len(data) + 1)
        at = rng.choice(
            [rng.randint(0, len(data)), rng.randint(0, len(data)), near, len(data) - near]
        )
        end, odd = at + int(rng.expovariate(1 / 8)) + 1, rng.choice(BYTES)
        match rng.randrange(8):
            case 0:
                del data[at:]
            case 1:
                del data[at:end]
            case 2:
                data[at:at] = odd
            case 3 | 4:
                data[at : at + len(odd)] = odd
            case 5:
                data[at:at] = data[at:end][:16] * rng.choice([1, 2, 50, 2000])
            case _:
                data[at : at + 1] = bytes(x ^ 1 << rng.randrange(8) for x in data[at : at + 1])
    return bytes(data)


def _places(holder, depth=0):
    for key in list(holder) if isinstance(holder, dict) else range(len(holder)):
        yield depth, holder, key
        if isinstance(holder[key], dict | list):
            yield from _places(holder[key], depth + 1)


def _copied(value):
    if isinstance(value, dict):
        return {key: _copied(x) for key, x in value.items()}
    return [_copied(x) for x in value] if isinstance(value, list | tuple) else value


def _near(rng, value, words):
    """Of the same kind, so that it gets past the checks of types."""
    if isinstance(value, ow.Tensor):
        array = value.numpy()
        choices = [array.ravel()[1:], array[None], array.T, np.zeros((0, 2**40)), np.float32(1)]
        choices += [np.zeros(array.shape, x) for x in ("int64", "bool", "complex64", "float16")]
        return ow.tensor(rng.choice([*choices, np.full(array.shape, np.nan, "float32")]))
    if isinstance(value, str):
        return rng.choice([rng.choice(words), rng.choice(words), rng.choice(TEXTS), value[:-1]])
    if isinstance(value, list):
        return rng.choice([value[::-1], value[1:], value * 2, value[:2] * 200, [value]])
    return rng.choice(NUMBERS)


def of_tree(rng, tree, words=(), odd=ODD):
    """A copy in which a few values are dropped, renamed, moved or replaced."""
    root = [_copied(tree)]
    for _ in range(rng.choice([1, 1, 1, 2, 3])):
        places = list(_places(root))
        level = rng.choice(sorted({x[0] for x in places}) + [None] * 4)
        _, holder, key = rng.choice([x for x in places if level in (None, x[0])])
        known = [*words, *(x for _, y, k in places for x in (k, y[k]) if isinstance(x, str)), "x"]
        match rng.randrange(10):
            case 0 if holder is not root:
                del holder[key]
            case 1 if isinstance(holder, dict):
                new = rng.choice([rng.choice(known), rng.choice(TEXTS), 0])
                holder[new] = holder.pop(key) if rng.random() < 0.5 else rng.choice(NUMBERS)
            case 2:
                _, other, name = rng.choice(places)
                holder[key] = _copied(other[name])
            case 3 | 4 | 5:
                holder[key] = copy.deepcopy(rng.choice(odd))
            case _:
                holder[key] = _copied(_near(rng, holder[key], known))
    return root[0]


def of_json(rng, tree, words=()):
    """Bytes, since some damage has no Python value: deep nesting, or a key given twice."""
    if rng.random() < 0.15:
        return of_bytes(rng, json.dumps(tree).encode())
    text = json.dumps(of_tree(rng, tree, words, [*ODD, *[_RAW] * 12]))
    return text.replace(f'"{_RAW}"', rng.choice(_RAW_JSON)).encode()


def split_safetensors(data):
    end = 8 + struct.unpack("<Q", data[:8])[0]
    return json.loads(data[8:end]), data[end:]


def joined_safetensors(header, arrays):
    header = header if isinstance(header, bytes) else json.dumps(header).encode()
    return struct.pack("<Q", len(header)) + header + arrays


def of_stored(rng, source, target, within=()):
    """Most damage comes with right checksums, or nothing behind them would ever see it."""
    header, arrays = split_safetensors(whole := source.read_bytes())
    metadata, way = header.get("__metadata__", {}), rng.random()
    if way < 0.1:
        target.write_bytes(of_bytes(rng, whole))
    elif way < 0.2 or not metadata.keys() & {"opwright", "opwright.save"}:
        dtypes = ["BOOL", "U8", "I16", "U32", "F8_E4M3", "F8_E8M0", "F4", "BF16", "I32", "C64"]
        target.write_bytes(joined_safetensors(of_json(rng, header, dtypes), arrays))
    elif way < 0.25 or "opwright" in metadata:
        ((key, text),) = metadata.items()
        metadata[key] = of_json(rng, json.loads(text)).decode(errors="replace")
        target.write_bytes(joined_safetensors(header, arrays))
    elif way < 0.4:
        facts = json.loads(metadata["opwright.save"])
        facts["tree"] = of_json(rng, json.loads(facts["tree"])).decode(errors="replace")
        facts["crc32"][0] = zlib.crc32(facts["tree"].encode())
        metadata["opwright.save"] = json.dumps(facts)
        target.write_bytes(joined_safetensors(header, arrays))
    else:
        state = ow.load(source)
        if within:
            key = rng.choice(within)
            state[key] = of_tree(rng, state[key])
        try:
            ow.save(state if within else of_tree(rng, state), target)
        except ow.Error:  # Such a value cannot be stored.
            target.write_bytes(of_bytes(rng, whole))


_TOKEN = re.compile(r'"[^"\n]*"|//.*|\w+|:=|::|\*\*|\.\.|[^\w ]')
_WORDS = r"""
    let func if else while for in return break continue true false null := :: : ; , . .. ... -> = ==
    [ ] ( ) { } | ^ + - * / % @ ** ! && || += /* */ // " \ ∇ ∂ ⊗ 0 -1 0.5 1e9 1e18 1e308 1e999
    1e-400 "" "\q" [] {} [[]] len str range push pop keys split substring max round sum tensor zeros
    jit
    """.split()  # noqa: SIM905
_NESTS = [("[", "]"), ("(", ")"), ("{1:", "}"), ("f[", "]"), ("-", ""), ("1+", ""), ("2**", "")]
_NESTS += [("", "[0]"), ("", ".a"), ("if [1] |", "^"), ("func f[] {", "}"), ("/*", ""), ('"', "")]


def of_program(rng, text):
    if rng.random() < 0.15:
        return of_bytes(rng, text.encode())
    for _ in range(rng.choice([1, 1, 1, 2, 4])):
        tokens = list(_TOKEN.finditer(text)) or [re.match("", text)]
        token, lines = rng.choice(tokens), text.split("\n")
        kin = [x[0] for x in tokens if x[0][:1].isalnum() == token[0][:1].isalnum()]
        match rng.randrange(12):
            case 0:
                new = ""
            case 1:
                new = f"{token[0]} {rng.choice(_WORDS)} "
            case 2 | 3 | 4:
                new = rng.choice(_WORDS)
            case 5:
                (before, after), count = rng.choice(_NESTS), rng.choice([2, 2, 90, 190, 390, 1100])
                new = before * count + token[0] + after * count * (rng.random() < 0.8)
            case 6:
                new = token[0][:8] * rng.choice(
                    [2, 2, 400, 400, 20_000 if token[0].isalnum() else 3]
                )
            case 7:
                new = f"\n{rng.choice(lines)}\n{token[0]}"
            case _:
                new = rng.choice(kin)
        text = text[: token.start()] + new + text[token.end() :]
    return text.encode()
