import collections
import gzip
import hashlib
import http.server
import itertools
import json
import struct
import threading
import tracemalloc

import numpy as np
import platformdirs
import pytest
import torch
from helpers import assert_equal, normal, peak_growth

import opwright as ow
from opwright.data import (
    MNIST,
    DataLoader,
    Dataset,
    Subset,
    TensorDataset,
    TokenDataset,
    random_flip,
    random_shift,
    random_split,
    read_idx,
    write_tokens,
)

Pair = collections.namedtuple("Pair", "left right")


def numbers(count):
    return TensorDataset(np.arange(count))


def listed(batches):
    return [batch[0].numpy().tolist() for batch in batches]


def order(loader):
    return np.concatenate([batch[0].numpy() for batch in loader])


def assert_refused(kind, message, function, *args, **options):
    with pytest.raises(kind, match=message) as caught:
        function(*args, **options)
    assert isinstance(caught.value, ow.Error)


def assert_same_batch(found, expected):
    if isinstance(expected, torch.Tensor):
        assert isinstance(found, ow.Tensor)
        assert found.numpy().flags.c_contiguous
        assert found.dtype == expected.numpy().dtype
        assert_equal(found, expected)
    elif isinstance(expected, dict):
        assert list(found) == list(expected)
        assert_same_batch(list(found.values()), list(expected.values()))
    elif isinstance(expected, str):
        assert found == expected
    else:
        for ours, theirs in zip(found, expected, strict=True):
            assert_same_batch(ours, theirs)


@pytest.fixture
def as_rank(monkeypatch):
    def become(rank, ranks):
        monkeypatch.setenv("RANK", str(rank))
        monkeypatch.setenv("WORLD_SIZE", str(ranks))

    return become


# Datasets and batches


@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize(("length", "size"), [(10, 4), (8, 4), (3, 4), (0, 2), (9001, 3000)])
def test_batches_match_pytorch(length, size, drop_last):
    x, y = np.asfortranarray(normal(length, 3, 2)), np.arange(length)
    ours = DataLoader(TensorDataset(x, y), size, drop_last=drop_last)
    theirs = torch.utils.data.DataLoader(
        torch.utils.data.TensorDataset(torch.tensor(x), torch.tensor(y)), size, drop_last=drop_last
    )
    assert len(ours) == len(theirs)
    assert_same_batch(list(ours), list(theirs))


def test_items_of_any_structure_stack_as_in_pytorch():
    items = [
        {
            "arrays": Pair(normal(2, 3, seed=n).T, torch.full((2,), n, dtype=torch.uint8)),
            "numbers": [n, n > 1, np.float64(n), np.float32(n), np.array(n, np.int32)],
            "name": f"item {n}",
        }
        for n in range(5)
    ]
    batches = list(DataLoader(items, 2))
    assert_same_batch(batches, list(torch.utils.data.DataLoader(items, 2)))
    assert isinstance(batches[0]["arrays"], Pair)
    assert batches[0]["name"] == ["item 0", "item 1"]
    (batch,) = DataLoader([(0.5, 1, ow.ones(2)), (1.5, 2.5, ow.zeros(2))], 2)
    assert type(batch) is tuple
    assert_same_batch(batch, map(torch.tensor, ([0.5, 1.5], [1, 2.5], [[1.0, 1], [0, 0]])))


def test_a_tensor_dataset_takes_any_array_and_hands_out_copies():
    x = np.arange(6.0).reshape(3, 2)
    dataset = TensorDataset(x, torch.arange(3), ow.ones(3), [0.5, 1, 2], x.astype(">f4"))
    assert [part.dtype for part in dataset[0]] == ["f8", "i8", "f4", "f4", "f4"]
    assert len(list(dataset)) == 3
    for index in (-1, slice(1, None), [2, 0], ow.tensor([1]), torch.tensor(1)):
        assert_equal(dataset[index][0], x[index if isinstance(index, slice) else np.asarray(index)])
    dataset[0][0].copy_(9.0)
    next(iter(DataLoader(dataset, 3)))[0].copy_(9.0)
    assert x.max() == 5
    assert np.shares_memory(dataset.tensors[0].numpy(), x)


def test_built_in_datasets_are_not_read_item_by_item(monkeypatch):
    for kind in (TensorDataset, Subset, TokenDataset):
        monkeypatch.setattr(kind, "__getitem__", lambda *_: pytest.fail("one item was read"))
    assert listed(DataLoader(Subset(Subset(numbers(9), range(8, 0, -2)), [3, 0]), 2)) == [[2, 8]]
    assert listed(DataLoader(TokenDataset(np.arange(5), 2), 2)) == [[[0, 1], [2, 3]]]


def test_an_overridden_getitem_is_obeyed():
    class Doubling:
        def __getitem__(self, index):
            return (super().__getitem__(index)[0].numpy() * 2,)

    class Doubled(Doubling, TensorDataset): ...

    class DoubledSubset(Doubling, Subset): ...

    class Squares(Dataset[tuple]):
        def __len__(self):
            return 4

        def __getitem__(self, index):
            assert type(index) is int
            return (index**2,)

    assert listed(DataLoader(Doubled(np.arange(3)), 3)) == [[0, 2, 4]]
    assert listed(DataLoader(Subset(Doubled(np.arange(3)), [2, 1]), 3)) == [[4, 2]]
    assert listed(DataLoader(DoubledSubset(numbers(3), [2, 1]), 3)) == [[4, 2]]
    assert listed(DataLoader(Subset(Squares(), torch.tensor([3, 2])), 3)) == [[9, 4]]


def test_a_collate_fn_gets_the_items():
    assert list(DataLoader(Subset("abcde", [4, -5, 2]), 2, collate_fn="".join)) == ["ea", "c"]
    assert_equal(Subset(numbers(9), range(2, 9))[1:3][0], [3, 4])


@pytest.mark.parametrize(
    ("items", "kind", "message"),
    [
        ([{"x": np.ones(2)}, {"x": np.ones(3)}], ValueError, r"item\['x'\].*\(2,\).*\(3,\)"),
        ([(1, 2), (1,)], ValueError, "sequence of 2.*sequence of 1"),
        ([{"a": 1}, {"b": 1}], ValueError, "'a'.*'b'"),
        ([1, "1"], ValueError, "a number.*a string"),
        ([(1, None), (1, None)], TypeError, r"item\[1\] is a NoneType.*collate_fn"),
    ],
)
def test_items_that_do_not_stack_are_named(items, kind, message):
    assert_refused(kind, message, list, DataLoader(items, 2))


def test_bad_datasets_are_refused():
    assert_refused(ValueError, r"\(3,\) and \(4, 2\)", TensorDataset, np.ones(3), np.ones((4, 2)))
    assert_refused(ValueError, "got none", TensorDataset)
    assert_refused(ValueError, r"got \(\)", TensorDataset, 1.0)
    assert_refused(TypeError, "not supported", TensorDataset, np.array(["a"]))
    assert_refused(IndexError, "index 3 .* 3 items", numbers(3).__getitem__, 3)
    assert_refused(TypeError, "whole number", numbers(3).__getitem__, (0, 1))
    assert_refused(IndexError, "index 3", Subset, numbers(3), [0, 3])
    assert_refused(IndexError, "index -4", Subset, numbers(3), range(-4, 0))
    assert_refused(TypeError, "flatnonzero", Subset, numbers(2), [True, False])
    assert_refused(ValueError, "one axis", Subset, numbers(2), [[0]])
    assert_refused(TypeError, "generator has no __len__", DataLoader, (n for n in range(3)))
    assert_refused(ValueError, "batch_size", DataLoader, numbers(3), 0)
    assert_refused(TypeError, "seed", DataLoader, numbers(3), 1, True, seed=0.5)


@pytest.mark.parametrize(
    ("length", "lengths"),
    [(10, [3, 7]), (10, [0.8, 0.2]), (11, [0.3, 0.3, 0.4]), (5003, [0.25] * 4), (7, [1])],
)
def test_a_split_has_pytorchs_sizes_and_every_item_once(length, lengths):
    parts = random_split(range(length), lengths, seed=1)
    expected = torch.utils.data.random_split(range(length), lengths)
    assert list(map(len, parts)) == list(map(len, expected))
    items = list(itertools.chain(*parts))
    assert sorted(items) == list(range(length)) != items
    assert items == list(itertools.chain(*random_split(range(length), lengths, seed=1)))
    assert items != list(itertools.chain(*random_split(range(length), lengths, seed=2)))


@pytest.mark.parametrize("lengths", [[3, 3], [0.5, 0.4], [11, -1], [1.5, -0.5], [2.5, 7.5], []])
def test_a_split_must_add_up(lengths):
    assert_refused(ValueError, "dataset's 10 items", random_split, range(10), lengths)


# Order


@pytest.mark.parametrize("length", [1, 2, 67, 4096, 4097, 8192, 20_001])
def test_an_epoch_has_every_item_once_whatever_the_batch_size(length):
    found = order(DataLoader(numbers(length), 1000, True, seed=0))
    assert_equal(np.sort(found), np.arange(length))
    assert_equal(order(DataLoader(numbers(length), 9000, True, seed=0)), found)


def test_all_orders_of_a_tiny_dataset_are_equally_likely():
    loader = DataLoader(range(4), 4, True, collate_fn=tuple, seed=0)
    counts = np.array([*collections.Counter(next(iter(loader)) for _ in range(2400)).values()])
    assert len(counts) == 24
    assert ((counts - 100) ** 2 / 100).sum() < 50  # Chi-squared, at p = 0.001.


def test_a_long_order_is_unrelated_to_place_neighbour_epoch_and_seed():
    length = 25_600
    loader = DataLoader(numbers(length), 4096, True, seed=0)
    first, other_seed = order(loader), order(DataLoader(numbers(length), 4096, True, seed=1))
    for other in (np.arange(length), np.roll(first, 1), order(loader), other_seed):
        for digit in (lambda x: x % 16, lambda x: x // 1600):
            counts = np.bincount(digit(first) * 16 + digit(other), minlength=256)
            assert ((counts - 100) ** 2 / 100).sum() < 310  # Chi-squared, at p = 0.0002.


def test_the_order_never_changes_since_saved_places_rely_on_it():
    def head(length):
        return next(iter(DataLoader(range(length), 4, True, collate_fn=list, seed=7)))

    assert [head(10), head(10**10)] == [
        [6, 4, 8, 7],
        [2302017681, 3441382793, 6120162437, 5358735190],
    ]


def test_the_seed_comes_from_the_random_stream_only_when_shuffling():
    def orders(seed):
        ow.seed(seed)
        return [listed(DataLoader(numbers(20), 20, True)), list(random_split(range(20), [1])[0])]

    assert orders(1) == orders(1)
    assert all(a != b for a, b in zip(orders(1), orders(2), strict=True))
    ow.seed(1)
    DataLoader(numbers(3)), DataLoader(numbers(3), 1, True, seed=5)
    drawn = ow.rand(2)
    ow.seed(1)
    assert_equal(drawn, ow.rand(2))


# Resuming


@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize(("length", "size"), [(10, 4), (20_000, 3000)])
def test_a_state_from_any_moment_continues_the_unbroken_run(length, size, drop_last):
    def make():
        return DataLoader(numbers(length), size, True, drop_last=drop_last)

    loader, batches = make(), []
    states = [(0, loader.state_dict())]
    for _ in range(3):
        for batch in loader:
            batches += listed([batch])
            states.append((len(batches), loader.state_dict()))
        states.append((len(batches), loader.state_dict()))
    for done, state in states[: -len(loader) - 3]:
        assert {type(value) for value in state.values()} == {int, bool}
        resumed = make()
        next(iter(resumed))
        resumed.load_state_dict(json.loads(json.dumps(state)))
        assert resumed.state_dict() == state
        end = (done // len(loader) + 1) * len(loader)
        assert listed(resumed) == batches[done:end]
        assert listed(resumed) == batches[end : end + len(loader)]


def test_each_iter_starts_an_epoch_of_its_own():
    loader, other = (DataLoader(numbers(12), 4, True, seed=0) for _ in range(2))
    epochs = [listed(other) for _ in range(3)]
    first, second = iter(loader), iter(loader)
    assert listed([next(second)]) == epochs[1][:1]
    assert listed(first) == epochs[0]
    assert (loader.state_dict()["epoch"], loader.state_dict()["batches"]) == (1, 1)
    assert listed(loader) == epochs[2]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"dataset_length": 11}, "dataset_length is 11 there and 10 here"),
        ({"global_batch_size": 8}, "global_batch_size is 8 there and 4 here"),
        ({"shuffle": False, "drop_last": True}, "shuffle is False there.*drop_last is True there"),
        ({"batches": 3}, "cannot skip 3 batches"),
        ({"epoch": -1}, "epoch to be 0 or more"),
    ],
)
def test_a_state_that_does_not_fit_changes_nothing(change, message):
    loader = DataLoader(numbers(10), 4, True, seed=0)
    next(iter(loader))
    before = loader.state_dict()
    assert_refused(ValueError, message, loader.load_state_dict, before | {"seed": 5} | change)
    assert_refused(ValueError, "lacks dataset_length", loader.load_state_dict, {"seed": 5})
    assert loader.state_dict() == before


# Sharding


@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize("length", [12, 13, 14, 16, 17])
def test_three_processes_together_see_what_one_does(as_rank, length, drop_last):
    alone, ranks = DataLoader(numbers(length), 6, True, drop_last=drop_last, seed=3), []
    for rank in range(3):
        as_rank(rank, 3)
        ranks.append(DataLoader(numbers(length), 2, True, drop_last=drop_last, seed=3))
    for _ in range(2):
        for (whole,), *parts in zip(alone, *ranks, strict=True):
            shares = np.array_split(whole.numpy(), 3)
            for loader, (part,), share in zip(ranks, parts, shares, strict=True):
                assert_equal(part, share if len(share) else whole[:1])
                assert (loader.counts.own, loader.counts.total) == (len(share), len(whole))
                assert (len(loader), loader.state_dict()) == (len(alone), alone.state_dict())
            assert alone.counts == (len(whole), len(whole))


def test_sharding_can_be_off(as_rank):
    expected = listed(DataLoader(numbers(20), 4, True, seed=0))
    as_rank(1, 2)
    assert listed(DataLoader(numbers(20), 4, True, seed=0, shard=False)) == expected
    as_rank(2, 2)
    assert_refused(ValueError, "RANK=2 with WORLD_SIZE=2", DataLoader, numbers(20))


# Token files


@pytest.mark.parametrize(("vocab_size", "dtype"), [(65_536, np.uint16), (65_537, np.uint32)])
def test_a_token_file_is_what_numpy_would_save(tmp_path, vocab_size, dtype):
    long = np.arange(2_100_000) % 1000
    pieces = [[vocab_size - 1], [], np.uint16([1, 2]), torch.tensor([3]), ow.tensor([4]), long[::2]]
    expected = np.concatenate([[vocab_size - 1, 1, 2, 3, 4], long[::2]]).astype(dtype)
    assert write_tokens(tmp_path / "ours.npy", iter(pieces), vocab_size) == len(expected)
    np.save(tmp_path / "theirs.npy", expected)
    assert (tmp_path / "ours.npy").read_bytes() == (tmp_path / "theirs.npy").read_bytes()


@pytest.mark.parametrize(
    ("piece", "kind", "message"),
    [
        ([3, 10], IndexError, "id 10 as token 3.*vocabulary of 10"),
        ([-1], IndexError, "id -1 as token 2"),
        ([1.0], TypeError, "integers, not float64"),
        (5, ValueError, "each piece to have one axis"),
        ("text", TypeError, "Encode it"),
    ],
)
def test_a_bad_piece_leaves_the_old_file(tmp_path, piece, kind, message):
    path = tmp_path / "tokens.npy"
    write_tokens(path, [[7]], 10)
    assert_refused(kind, message, write_tokens, path, [[1, 2], piece], 10)
    assert np.load(path).tolist() == [7]
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize(("context", "stride"), [(4, None), (5, None), (4, 1), (3, 7), (20, 2)])
def test_windows_are_slices_of_the_tokens(tmp_path, context, stride):
    ids = (np.arange(21) * 3001).astype(np.uint16)
    np.save(tmp_path / "ids.npy", ids)
    ids.tofile(tmp_path / "ids.bin")
    starts = range(0, len(ids) - context, stride or context)
    expected = [
        torch.tensor([ids[start + shift :][:context].tolist() for start in starts]).int()
        for shift in (0, 1)
    ]
    for tokens, dtype in [
        (tmp_path / "ids.npy", None),
        (tmp_path / "ids.npy", "uint16"),
        (str(tmp_path / "ids.bin"), np.uint16),
        (np.memmap(tmp_path / "ids.bin", np.uint16, "r")[:], None),
        (ids.astype(">u4"), None),
        (ids.tolist(), None),
    ]:
        dataset = TokenDataset(tokens, context, stride=stride, dtype=dtype)
        assert_same_batch(list(DataLoader(dataset, 100)), [expected])
        assert_same_batch(list(dataset), list(zip(*expected, strict=True)))


def test_bad_token_files_are_refused(tmp_path):
    good, cut, raw, empty = (tmp_path / name for name in ("a.npy", "b.npy", "c.bin", "d.bin"))
    write_tokens(good, [range(8)], 8)
    cut.write_bytes(good.read_bytes()[:-1])
    raw.write_bytes(bytes(21))
    empty.touch()
    assert_refused(ValueError, "at least 9 tokens.*only 8 in .*a.npy", TokenDataset, good, 8)
    assert_refused(ValueError, "only 0", TokenDataset, empty, 2, dtype="uint16")
    assert_refused(ValueError, "b.npy is cut short", TokenDataset, cut, 2)
    assert_refused(ValueError, 'c.bin is not a .npy.*dtype="uint16"', TokenDataset, raw, 2)
    assert_refused(ValueError, "21 bytes", TokenDataset, raw, 2, dtype="uint16")
    assert_refused(TypeError, "found uint16", TokenDataset, good, 2, dtype="uint32")
    assert_refused(TypeError, "integer dtype", TokenDataset, raw, 2, dtype="float32")
    assert_refused(TypeError, "integers, not float64", TokenDataset, np.ones(9), 2)
    assert_refused(ValueError, "one axis", TokenDataset, np.ones((9, 2), int), 2)
    assert_refused(ValueError, "stride", TokenDataset, good, 2, stride=0)
    assert_refused(ValueError, "int32", list, TokenDataset(np.uint32([1, 2**31]), 1))
    assert_refused(ValueError, "at most", write_tokens, good, [], 2**31 + 1)


def test_ten_billion_windows_shuffle_in_little_memory(tmp_path):
    code = f"""
        import numpy as np
        import opwright as ow
        from opwright.data import DataLoader, Subset, TokenDataset, write_tokens

        path, length = {str(tmp_path / "tokens")!r}, 10**10

        def work():
            write_tokens(path, (np.ones(10**6, np.uint8) for _ in range(40)), 2)
            with open(path, "wb") as file:  # Sparse: 20 GB, of which only the end is stored.
                file.seek(2 * length)
                file.write(np.uint16([1, 2, 3, 4]).tobytes())
            dataset = TokenDataset(path, 4, stride=1, dtype="uint16")
            assert len(dataset) == length and dataset[-1][1].numpy().tolist() == [1, 2, 3, 4]
            loader = DataLoader(Subset(dataset, range(length)), 4, True)
            loader.load_state_dict(loader.state_dict() | dict(batches=len(loader) - 2))
            assert [inputs.shape for inputs, _ in loader] == [(4, 4)] * 2

        def check(): ...
    """
    assert peak_growth(code) < 60e6
    (tmp_path / "tokens").unlink()


# Augmentation


def shift_between(image, moved, pixels):
    """The one shift that turns `image` into `moved`."""
    padded = np.pad(image, [(0, 0)] * (image.ndim - 2) + [(pixels, pixels)] * 2)
    height, width = image.shape[-2:]
    (found,) = (
        (top, left)
        for top, left in itertools.product(range(2 * pixels + 1), repeat=2)
        if np.array_equal(padded[..., top : top + height, left : left + width], moved)
    )
    return found


def test_each_sample_gets_one_shift_and_all_are_equally_likely():
    images = normal(450, 2, 3, 5)
    moved = random_shift(images, 1, key=0)
    counts = collections.Counter(map(shift_between, images, moved, itertools.repeat(1)))
    assert len(counts) == 9
    assert sum((count - 50) ** 2 / 50 for count in counts.values()) < 26  # At p = 0.001.


@pytest.mark.parametrize("dtype", [np.uint8, bool, np.float16])
def test_a_shift_keeps_the_dtype_and_fills_with_zeros(dtype):
    images = np.full((8, 3, 4), np.inf if dtype is np.float16 else 255).astype(dtype)
    moved = random_shift(images, 2, key=1)
    assert moved.dtype == dtype
    assert len(set(map(shift_between, images, moved, itertools.repeat(2)))) > 1


def test_a_shift_of_nothing_or_of_more_than_the_image():
    images = np.ones((50, 1, 2), np.float32)
    assert_equal(random_shift(images, 0), images)
    assert set(random_shift(images, 1, key=0).sum((1, 2))) == {0, 1, 2}
    assert random_shift(images[:0], 1).shape == (0, 1, 2)


@pytest.mark.parametrize(("p", "axis"), [(0.0, -1), (0.25, -1), (1.0, -1), (0.5, 1)])
def test_a_share_of_the_samples_is_flipped(p, axis):
    images = np.arange(12_000, dtype=np.int32).reshape(2000, 2, 3)
    found = random_flip(images, p, axis, key=0)
    flipped = (found == np.flip(images, axis)).all((1, 2))
    assert found.dtype == np.int32
    assert_equal(found[~flipped], images[~flipped])
    assert abs(flipped.mean() - p) <= 4 * np.sqrt(p * (1 - p) / 2000)


def test_augmentation_follows_the_random_stream_or_its_key_compiled_or_not():
    def augment(images, key=None):
        return random_flip(random_shift(images, 1, key=key), key=key)

    images, runs = ow.tensor(normal(16, 4, 4)), []
    for function in (augment, ow.jit(augment)):
        ow.seed(0)
        runs.append([function(images).numpy() for _ in range(2)])
    assert_equal(runs[0], runs[1])
    assert not np.array_equal(*runs[0])
    assert_equal(augment(images, 5), augment(images, 5))
    assert not np.array_equal(augment(images, 5), augment(images, 6))
    leaf = torch.tensor(images.numpy(), requires_grad=True)
    (augment(leaf, 5) ** 2 / 2).sum().backward()
    kept = np.isin(images.numpy(), augment(images, 5).numpy())
    assert_equal(leaf.grad, np.where(kept, images.numpy(), 0))


def test_bad_augmentations_are_refused():
    images = np.ones((2, 3, 3))
    assert_refused(ValueError, r"batch.*\(3, 3\)", random_shift, images[0], 1)
    assert_refused(ValueError, "pixels to be 0 or more", random_shift, images, -1)
    assert_refused(TypeError, "pixels", random_shift, images, 1.5)
    assert_refused(ValueError, "probability", random_flip, images, 1.5)
    assert_refused(ValueError, "batch axis", random_flip, images, axis=-3)
    assert_refused(ValueError, "axis 3", random_flip, images, axis=3)


# IDX files and MNIST


def idx_header(code, *shape):
    return struct.pack(f">HBB{len(shape)}I", 0, code, len(shape), *shape)


IMAGES, LABELS = (np.arange(3 * 784) % 256).reshape(3, 28, 28), [7, 0, 9]
FILES = {
    "images-idx3-ubyte": idx_header(8, 3, 28, 28) + bytes(IMAGES.ravel().tolist()),
    "labels-idx1-ubyte": idx_header(8, 3) + bytes(LABELS),
}
SMALL = idx_header(8, 2, 3) + bytes(6)
PACKED = gzip.compress(SMALL)


def assert_is_the_sample(dataset):
    expected = torch.tensor(IMAGES).float() / 255, torch.tensor(LABELS)
    assert_same_batch(list(DataLoader(dataset, 3)), [expected])


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize(
    ("code", "letter", "dtype", "last"),
    [
        (0x08, "B", np.uint8, 255),
        (0x09, "b", np.int8, -128),
        (0x0B, "h", np.int32, -300),
        (0x0C, "i", np.int32, -70_000),
        (0x0D, "f", np.float32, 1.5),
        (0x0E, "d", np.float64, 0.1),
    ],
)
def test_every_idx_dtype_is_read(tmp_path, pack, code, letter, dtype, last):
    data = idx_header(code, 2, 3) + struct.pack(f">6{letter}", 1, 2, 3, 4, 5, last)
    (tmp_path / "file").write_bytes(pack(data))
    found = read_idx(tmp_path / "file")
    assert (found.tolist(), found.dtype) == ([[1, 2, 3], [4, 5, last]], dtype)
    assert found.flags.writeable


BAD_IDX = {
    "empty": (b"", "cut short: its magic number has 0 of 4 bytes"),
    "web page": (b"<html></html>", "magic number is 3c 68 74 6d"),
    "unknown type": (idx_header(0x0A, 1) + bytes(1), "magic number is 00 00 0a 01"),
    "cut header": (SMALL[:9], "its shape has 5 of 8 bytes"),
    "cut data": (SMALL[:-1], r"shape \(2, 3\) has 5 of 6 bytes"),
    "trailing": (SMALL + b"\n", "trailing bytes"),
    "cut gzip": (PACKED[:-3], "damaged gzip"),
    "wrong checksum": (PACKED[:-8] + bytes(4) + PACKED[-4:], "damaged gzip.*CRC"),
    "wrong stream": (PACKED[:10] + b"\xff" * 20, "damaged gzip"),
    "huge": (idx_header(0x0D, 2**28 + 1), "limit of 1 GiB"),
    "huge and empty": (idx_header(8, 0, *[2**32 - 1] * 3), "limit of 1 GiB"),
    "large and absent": (idx_header(8, 2**30), "has 0 of"),
    "bomb": (PACKED + gzip.compress(bytes(2**20)) * 2000, "trailing bytes"),
}


@pytest.mark.parametrize("case", BAD_IDX)
def test_a_bad_idx_file_is_refused_in_little_memory(tmp_path, case):
    data, message = BAD_IDX[case]
    (tmp_path / "file").write_bytes(data)
    tracemalloc.start()
    try:
        assert_refused(ValueError, message, read_idx, tmp_path / "file")
        assert tracemalloc.get_traced_memory()[1] < 5e6
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("folder", "spelling", "suffix"),
    [(".", "-idx", ".gz"), (".", ".idx", ""), ("MNIST/raw", "-idx", ""), ("raw", ".idx", ".gz")],
)
def test_mnist_is_found_in_each_layout(tmp_path, folder, spelling, suffix):
    (tmp_path / folder).mkdir(parents=True, exist_ok=True)
    for name, data in FILES.items():
        path = tmp_path / folder / f"t10k-{name.replace('-idx', spelling)}{suffix}"
        path.write_bytes(gzip.compress(data) if suffix else data)
    assert_is_the_sample(MNIST(str(tmp_path), train=False))
    assert_refused(ValueError, "no train-images-idx3-ubyte.gz.*download=True", MNIST, tmp_path)


def test_files_that_are_not_like_mnist_are_refused(tmp_path):
    images, labels = (tmp_path / f"train-{name}" for name in FILES)
    images.write_bytes(FILES["images-idx3-ubyte"])
    labels.write_bytes(idx_header(8, 2) + bytes(2))
    assert_refused(ValueError, r"3 images.*shape \(2,\)", MNIST, tmp_path)
    images.write_bytes(SMALL)
    assert_refused(ValueError, r"28 by 28.*shape \(2, 3\)", MNIST, tmp_path)
    assert_refused(ValueError, "is a file", MNIST, images)


def test_the_real_mnist_loads(mnist):
    images, labels = (tensor.numpy() for tensor in MNIST(mnist, train=False).tensors)
    assert (images.shape, images.min(), images.max()) == ((10_000, 28, 28), 0, 1)
    assert labels[:10].tolist() == [7, 2, 1, 0, 4, 1, 4, 9, 5, 9]
    assert len(MNIST(mnist)) == 5000


class Mirror(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        data, fault = self.server.files[self.path[1:]], self.server.fault
        self.server.requests.append(self.path)
        if fault == "silence":
            self.rfile.read()  # Until the client gives up.
            return
        self.send_response(404 if fault == "absent" else 200)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write({"cut": data[:20], "altered": data[::-1]}.get(fault, data))

    def log_message(self, *_): ...


@pytest.fixture
def mirror(monkeypatch):
    files = {f"train-{name}.gz": gzip.compress(data) for name, data in FILES.items()}
    checksums = {name: hashlib.md5(data).hexdigest() for name, data in files.items()}
    with http.server.HTTPServer(("127.0.0.1", 0), Mirror) as server:
        server.files, server.fault, server.requests = files, None, []
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(
            "opwright.data.mnist._SOURCE", f"http://127.0.0.1:{server.server_port}/"
        )
        monkeypatch.setattr("opwright.data.mnist._MD5", checksums)
        thread = threading.Thread(target=server.serve_forever, args=[0.01])
        thread.start()
        yield server
        server.shutdown()
        thread.join()


def test_only_missing_files_are_downloaded(mirror, tmp_path, monkeypatch):
    monkeypatch.setattr(platformdirs, "user_data_path", lambda name: tmp_path / name)
    assert_refused(ValueError, "download=True", MNIST)
    assert_is_the_sample(MNIST(download=True))
    (tmp_path / "opwright" / "mnist" / "train-labels-idx1-ubyte.gz").unlink()
    assert_is_the_sample(MNIST(download=True))
    assert [path.split("-")[1] for path in mirror.requests] == ["images", "labels", "labels"]


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("altered", "checksum is .* not the published"),
        ("cut", "connection was cut"),
        ("absent", "404"),
        ("silence", "timed out"),
    ],
)
def test_a_failed_download_leaves_nothing(mirror, tmp_path, monkeypatch, fault, message):
    mirror.fault = fault
    if fault == "silence":
        monkeypatch.setattr("opwright.data.mnist._TIMEOUT_SECONDS", 0.05)
    assert_refused(ValueError, message, MNIST, tmp_path, download=True)
    assert list(tmp_path.iterdir()) == []
