from torch.nn import functional

import opwright as ow
from cases.row import Case, called

IMAGES, VOLUMES = (2, 4, 13, 18), (2, 3, 5, 6, 7)


def dynamic_conv(x, weights, causal=True):
    (batch, time, channels), taps = x.shape, weights.shape[-1]
    before = taps - 1 if causal else (taps - 1) // 2
    windows = functional.pad(x, (0, 0, before, taps - 1 - before)).unfold(1, taps, 1)
    filters = weights.reshape(batch, time, -1, taps)
    return (windows * filters.repeat_interleave(channels // filters.shape[2], 2)).sum(-1)


def conv1d(label, shapes, **options):
    return called(f"conv1d {label}", functional.conv1d, shapes, **options)


def conv2d(label, shapes, **options):
    return called(f"conv2d {label}", functional.conv2d, shapes, **options)


CASES = [
    conv1d(
        "plain",
        [(2, 5, 40), (7, 5, 3), (7,)],
        rejects=[
            [(2, 5, 40), (7, 4, 3)],
            [(2, 5, 2), (7, 5, 3)],
            [(5,), (7, 5, 3)],
            [(5, 9), (7, 5, 3), (5,)],
        ],
    ),
    conv1d("moved", [(6, 41), (4, 3, 4)], stride=3, padding=5, dilation=2, groups=2),
    conv1d("depthwise", [(2, 5, 40), (5, 1, 5)], padding="same", groups=5),
    conv1d("long", [(2, 2, 150), (2, 1, 70)], stride=2, padding=9, groups=2),
    conv2d(
        "plain",
        [IMAGES, (6, 4, 3, 3), (6,)],
        padding=1,
        rejects=[
            [IMAGES, (6, 4, 3, 3), None, 0],
            [IMAGES, (6, 4, 3, 3), None, 2, "same"],
            [IMAGES, (6, 4, 3, 3), None, [1, 1, 1]],
            [IMAGES, (5, 2, 3, 3), None, 1, 0, 1, 2],
        ],
    ),
    conv2d(
        "moved", [IMAGES, (6, 2, 3, 2)], stride=(2, 3), padding=(2, 0), dilation=(1, 2), groups=2
    ),
    conv2d("pointwise", [IMAGES, (5, 4, 1, 1)], stride=2),
    conv2d("depthwise", [IMAGES, (8, 1, 2, 3), (8,)], stride=(1, 2), padding=1, groups=4),
    conv2d("large", [IMAGES, (3, 4, 9, 8)], stride=(4, 1), padding="valid"),
    conv2d("of no images", [(0, 4, 5, 5), (3, 4, 2, 2)]),
    called("conv3d", functional.conv3d, [VOLUMES, (5, 3, 2, 3, 3), (5,)], (1, 2, 1), 1),
    called(
        "conv_transpose1d",
        functional.conv_transpose1d,
        [(4, 9), (4, 3, 2), (6,)],
        *(3, 1, 2, 2, 3),
        rejects=[
            [(4, 9), (3, 3, 2)],
            [(4, 9), (4, 3, 2), None, 2, 0, 2],
            [(4, 1), (4, 3, 2), None, 1, 1],
        ],
    ),
    called("conv_transpose2d", functional.conv_transpose2d, [IMAGES, (4, 5, 4, 3), (5,)], 2, 1),
    called("conv_transpose3d", functional.conv_transpose3d, [VOLUMES, (3, 2, 2, 2, 2)], stride=2),
    called("max_pool1d", functional.max_pool1d, [(2, 3, 70)], 30, 7, 5),
    called("max_pool3d", functional.max_pool3d, [VOLUMES], 2, ceil_mode=True),
    called("avg_pool1d", functional.avg_pool1d, [(20, 70)], 20, 3, 5),
    called("avg_pool3d", functional.avg_pool3d, [VOLUMES], 3, 2, 1, True, False),
    *(
        called(f"grid_sample {options}", functional.grid_sample, shapes, *options)
        for shapes, options in [
            ([(2, 9, 5, 6), (2, 4, 7, 2)], ("bilinear", "zeros", False)),
            ([(2, 3, 5, 6), (2, 4, 7, 2)], ("bilinear", "reflection", True)),
            ([(2, 3, 5, 6), (2, 4, 7, 2)], ("nearest", "reflection", False)),
            ([VOLUMES, (2, 2, 3, 4, 3)], ("bilinear", "border", False)),
        ]
    ),
    called(
        "max_pool2d", functional.max_pool2d, [IMAGES], 2, rejects=[[IMAGES, 2, 1, 2], [IMAGES, 14]]
    ),
    called(
        "max_pool2d moved", functional.max_pool2d, [IMAGES[1:]], (3, 2), (2, 3), 1, (1, 2), True
    ),
    called("max_pool2d large", functional.max_pool2d, [IMAGES], 9, 4, 2),
    Case(
        "max_pool2d tied",
        lambda x: functional.max_pool2d(x - x.detach() + x.detach().round(), 2),
        [IMAGES],
        lambda x: ow.max_pool2d(x - x.detach() + ow.round(x.detach()), 2),
    ),
    called("avg_pool2d", functional.avg_pool2d, [IMAGES], 2, rejects=[[(4, 4), 2]]),
    called("avg_pool2d padded", functional.avg_pool2d, [IMAGES], (2, 3), 2, 1, True),
    called("avg_pool2d uncounted", functional.avg_pool2d, [IMAGES], (2, 3), 2, 1, True, False),
    called("avg_pool2d global", functional.avg_pool2d, [IMAGES], (13, 18)),
    Case(
        "dynamic_conv",
        dynamic_conv,
        [(2, 19, 20), (2, 19, 3)],
        rejects=[[(2, 19, 20), (2, 18, 3)], [(2, 19, 20), (2, 19, 3, 3)]],
    ),
    called("dynamic_conv by heads", dynamic_conv, [(2, 19, 20), (2, 19, 5, 4)], causal=False),
]
