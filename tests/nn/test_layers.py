"""Every layer against PyTorch from the same weights, eagerly and under `jit`."""

import inspect
import math

import numpy as np
import pytest
import torch
from helpers import assert_close, assert_equal, direction, normal

import opwright as ow
from opwright import nn
from opwright.frontend.tensor.trees import leaves, map_leaves

TOLERANCE = 1e-5
MODES = pytest.mark.parametrize("compiled", [lambda f: f, ow.jit], ids=["eager", "jit"])

ROWS, SEQUENCE, IMAGES = normal(3, 4), normal(3, 2, 4, seed=1), normal(2, 2, 4, 5, seed=2)
OTHER, NARROW, STATES = normal(3, 2, 4, seed=3), normal(3, 2, 2, seed=4), normal(4, 2, 4, seed=5)
CHANCES, FACTORS = 1 / (1 + np.exp(normal(3, 4, seed=6))), np.float32([0.5, 1, 2, 3])
LABELS = np.array([3, 0, 1])
FUTURE = np.triu(np.ones((3, 3), bool), 1)
PADDING = np.array([[False, False, True], [False, True, False]])
BY_HEAD = (normal(4, 3, 3) > 0) & (np.arange(3) > 0)
SELF = object()
"""Stands for the first input, as the very same array."""


class Case:
    """A layer's constructor call, the inputs of its forward, and that call's keywords."""

    def __init__(self, source, *inputs, **options):
        self.source, self.inputs, self.options = source, inputs, options

    def __str__(self):
        return "-".join([self.source, *self.options])

    def make(self, xn, xp):
        return eval(self.source, vars(xn) | {"factors": xp.tensor(FACTORS)})

    def call(self, layer, inputs, options):
        return layer(*(inputs[0] if x is SELF else x for x in inputs), **options)


def attention(arguments="", x=SEQUENCE, **options):
    return Case(f"MultiheadAttention(4, 2{arguments})", x, SELF, SELF, **options)


CASES = [
    Case("Identity(3, unused=1)", ROWS),
    Case("Flatten()", IMAGES),
    Case("Flatten(0, -2)", SEQUENCE),
    Case("Linear(4, 4)", ROWS),
    Case("Embedding(4, 4, padding_idx=-1)", LABELS),
    Case("ReLU(inplace=False)", ROWS),
    Case("LeakyReLU(0.3)", ROWS),
    Case("Sigmoid()", ROWS),
    Case("Tanh()", ROWS),
    Case("GELU('tanh')", ROWS),
    Case("SiLU()", ROWS),
    Case("Softplus(2.0, 1.0)", ROWS),
    Case("Softmax(0)", ROWS),
    Case("LogSoftmax(-1)", ROWS),
    Case("Conv1d(2, 4, 2, stride=2, padding=1, bias=False)", SEQUENCE),
    Case("Conv1d(2, 2, 2, padding='same', dilation=3, padding_mode='circular')", SEQUENCE[0]),
    Case("Conv1d(2, 2, 2, padding=2, groups=2, padding_mode='replicate')", SEQUENCE),
    Case("Conv2d(2, 4, (2, 1), (1, 2), (1, 2), padding_mode='reflect')", IMAGES),
    Case("Conv3d(2, 3, 2, padding=(1, 0, 1), padding_mode='circular')", IMAGES),
    Case("ConvTranspose1d(2, 4, 3, 2, 1, 1, groups=2)", SEQUENCE),
    Case("ConvTranspose2d(2, 3, 3, 3, dilation=(1, 2))", IMAGES, output_size=[13, 19]),
    Case("ConvTranspose3d(2, 1, 2, 2, bias=False)", IMAGES),
    Case("MaxPool3d(2, ceil_mode=True)", IMAGES),
    Case("AvgPool3d(2, 1, 1, count_include_pad=False)", IMAGES),
    Case("AvgPool2d(2, divisor_override=3)", IMAGES),
    Case("AdaptiveAvgPool1d(3)", SEQUENCE),
    Case("AdaptiveAvgPool3d((1, None, 2))", IMAGES),
    Case("MaxPool1d(2, 2, 1, 2, ceil_mode=True)", SEQUENCE),
    Case("MaxPool2d((1, 2), ceil_mode=True)", IMAGES),
    Case("AvgPool1d(2, 1, 1, count_include_pad=False)", ROWS),
    Case("AvgPool2d(2, padding=(1, 0), ceil_mode=True)", IMAGES),
    Case("AdaptiveAvgPool2d((2, 3))", IMAGES),
    Case("AdaptiveAvgPool2d((None, 1))", IMAGES[0]),
    Case("LayerNorm((2, 4), elementwise_affine=False)", SEQUENCE),
    Case("RMSNorm(4)", ROWS),
    Case("RMSNorm((2, 4), 0.1, False)", SEQUENCE),
    Case("GroupNorm(2, 4, 0.1)", ROWS),
    Case("MSELoss()", ROWS, CHANCES),
    Case("L1Loss(reduction='none')", ROWS, CHANCES),
    Case("BCELoss(factors, reduction='sum')", CHANCES, CHANCES[::-1].copy()),
    Case("BCEWithLogitsLoss(factors, pos_weight=factors + 1)", ROWS, CHANCES),
    Case("CrossEntropyLoss(factors, ignore_index=1, label_smoothing=0.1)", ROWS, LABELS),
    # The last two axes are equally long, so the wrong one for classes would raise no error.
    Case("CrossEntropyLoss(reduction='none')", normal(2, 4, 4), np.arange(8).reshape(2, 4) % 3),
    Case("CrossEntropyLoss()", SEQUENCE, abs(OTHER)),
    Case("NLLLoss(factors, ignore_index=1)", normal(2, 4, 4), np.arange(8).reshape(2, 4) % 3),
    Case("MultiMarginLoss()", ROWS, LABELS),
    Case("MultiMarginLoss(2, 0.5, factors, reduction='none')", ROWS, LABELS),
    # Whole numbers put scores exactly on the margin.
    Case("MultiMarginLoss(weight=factors)", np.float32([1, 2, 0, 2]), LABELS[:1]),
    attention(attn_mask=FUTURE, is_causal=True),
    attention(attn_mask=BY_HEAD, key_padding_mask=PADDING, need_weights=False),
    attention(", bias=False", ROWS, attn_mask=normal(2, 3, 3), average_attn_weights=False),
    Case("MultiheadAttention(4, 2, batch_first=True)", SEQUENCE, OTHER, SELF, need_weights=False),
    Case("MultiheadAttention(4, 2, kdim=2)", SEQUENCE, NARROW[:2], OTHER[:2], need_weights=False),
    Case("TransformerEncoderLayer(4, 2, 4, 0.0)", SEQUENCE, src_mask=FUTURE, is_causal=True),
    Case(
        "TransformerEncoder(TransformerEncoderLayer(4, 2, 4, 0.0, 'gelu', 0.1, norm_first=True), "
        "2, LayerNorm(4), enable_nested_tensor=False)",
        SEQUENCE,
        mask=FUTURE,
        src_key_padding_mask=PADDING,
    ),
    Case("RNN(4, 4, 2, bidirectional=True)", SEQUENCE, STATES),
    Case("RNN(4, 4, 1, 'relu', False)", ROWS, ROWS[:1]),
    Case("GRU(4, 4, batch_first=True)", SEQUENCE.swapaxes(0, 1).copy()),
    Case("LSTM(4, 4, 2)", SEQUENCE, (STATES[:2], STATES[2:])),
]


def tensors(xp, tree, dtype, requires_grad=False):
    def convert(x):
        if not isinstance(x, np.ndarray):
            return x
        if x.dtype.kind != "f":
            return xp.tensor(x)
        return xp.tensor(x, dtype=dtype, requires_grad=requires_grad)

    return map_leaves(convert, tree)


def pair(case):
    """Ours and PyTorch's in float64, with equal weights, none of which is left at 0 or 1."""
    ours, theirs = case.make(nn, ow), case.make(torch.nn, torch)
    assert list(ours.state_dict()) == list(theirs.state_dict())
    assert list(dict(ours.named_parameters())) == list(dict(theirs.named_parameters()))
    assert list(dict(ours.named_modules())) == list(dict(theirs.named_modules()))
    for n, parameter in enumerate(theirs.parameters()):
        parameter.detach().copy_(torch.tensor(normal(*parameter.shape, seed=n) / 2))
    ours.load_state_dict(theirs.state_dict())
    return ours, theirs.double()


def step_of(case, layer, xp, dtype, compiled=lambda f: f):
    """Gives the outputs, the gradients of inputs and parameters, and the buffers."""

    @compiled
    def forward_and_backward(inputs, options):
        outputs = leaves(case.call(layer, inputs, options))
        weighted = (
            (y * xp.tensor(direction(y.shape, n), dtype=dtype)).sum()
            for n, y in enumerate(outputs)
            if y is not None
        )
        sum(weighted, start=next(weighted)).backward()
        return outputs

    def step(arrays):
        layer.zero_grad()
        inputs = tensors(xp, arrays, dtype, requires_grad=True)
        outputs = forward_and_backward(inputs, tensors(xp, case.options, dtype))
        tracked = [x for x in leaves(inputs) if getattr(x, "requires_grad", False)]
        return [*outputs, *(x.grad for x in (*tracked, *layer.parameters())), *layer.buffers()]

    return step


def assert_all_close(found, expected, tolerance=TOLERANCE):
    for ours, theirs in zip(found, expected, strict=True):
        assert (ours is None) == (theirs is None)
        if theirs is not None:
            assert_close(ours, theirs, tolerance)


@pytest.mark.parametrize("case", CASES, ids=str)
@MODES
def test_values_and_gradients(case, compiled):
    ours, theirs = pair(case)
    expected = step_of(case, theirs, torch, torch.float64)(case.inputs)
    assert_all_close(step_of(case, ours, ow, ow.float32, compiled)(case.inputs), expected)


@pytest.mark.parametrize(
    "case",
    [
        Case("BatchNorm1d(4, 0.1, 0.3)", ROWS),
        Case("BatchNorm1d(4, momentum=None, bias=False)", ROWS),
        Case("BatchNorm1d(2, affine=False, track_running_stats=False)", SEQUENCE),
        Case("BatchNorm2d(2)", IMAGES),
    ],
    ids=str,
)
@MODES
def test_running_statistics_through_training_and_evaluation(case, compiled):
    ours, theirs = pair(case)
    our_step = step_of(case, ours, ow, ow.float32, compiled)
    their_step = step_of(case, theirs, torch, torch.float64)
    for n, training in enumerate([True, True, False, True, False]):
        ours.train(training), theirs.train(training)
        batch = [normal(*case.inputs[0].shape, seed=n) + n]
        assert_all_close(our_step(batch), their_step(batch))


@pytest.mark.parametrize(
    "case",
    [
        Case("Dropout(0.5)", SEQUENCE),
        attention(", 0.5"),
        attention(", 0.5", need_weights=False),
        Case("TransformerEncoderLayer(4, 2, 4, 0.5)", SEQUENCE),
        Case("RNN(4, 4, 2, dropout=0.5)", SEQUENCE),
    ],
    ids=str,
)
def test_dropout_acts_only_in_training_and_draws_alike_under_jit(case):
    ours, theirs = pair(case)
    inputs = tensors(ow, case.inputs, ow.float32)

    @ow.no_grad()
    def eager():
        return leaves(case.call(ours, inputs, case.options))[0]

    compiled, draws = ow.jit(eager), []
    for run in (eager, compiled):
        ow.seed(0)
        draws.append(run())
    assert_close(*draws, TOLERANCE)
    ours.eval()
    expected = case.call(theirs.eval(), tensors(torch, case.inputs, torch.float64), case.options)
    assert_close(compiled(), leaves(expected)[0], TOLERANCE)
    assert abs(draws[0].numpy() - compiled().numpy()).max() > 0.01


def test_recurrent_dropout_spares_the_input_and_the_last_layer():
    case = Case("RNN(4, 4, 2, dropout=1.0)", SEQUENCE)
    ours, theirs = pair(case)
    with ow.no_grad():
        assert_all_close(ours(ow.tensor(SEQUENCE)), theirs(torch.tensor(SEQUENCE).double()))


@pytest.mark.parametrize("need_weights", [True, False])
@ow.no_grad()
def test_attention_is_causal_without_a_mask_and_a_blind_query_gives_the_bias(need_weights):
    (ours, theirs), x = pair(attention()), ow.tensor(SEQUENCE)
    their_x = torch.tensor(SEQUENCE).double()
    expected, _ = theirs(their_x, their_x, their_x, attn_mask=torch.tensor(FUTURE))
    assert_close(ours(x, x, x, need_weights=need_weights, is_causal=True)[0], expected, TOLERANCE)
    blind, _ = ours(x, x, x, np.ones((2, 3), bool), need_weights)
    assert_close(blind, np.broadcast_to(ours.out_proj.bias, SEQUENCE.shape))


@pytest.mark.parametrize("shape", [(3, 4), (3, 2, 4)])
@pytest.mark.filterwarnings("ignore:Implicit dimension")
def test_softmax_without_a_dim_takes_pytorchs(shape):
    x = normal(*shape)
    assert_close(nn.Softmax()(x), torch.nn.Softmax()(torch.tensor(x)))


@pytest.mark.parametrize(
    "dtype, tolerance", [("float64", 1e-12), ("float32", 1e-6), ("float16", 1e-3)]
)
def test_rms_norms_default_eps_follows_the_dtype(dtype, tolerance):
    x = (ROWS * 1e-3).astype(dtype)
    expected = torch.nn.RMSNorm(4, elementwise_affine=False)(torch.tensor(x))
    assert_close(nn.RMSNorm(4, elementwise_affine=False)(x), expected, tolerance)


def sinusoidal(x, positions, layer):
    columns = torch.arange(x.shape[-1])
    angles = positions[..., None] / 100.0 ** (columns // 2 * 2 / x.shape[-1]).double()
    return x + torch.where(columns % 2 == 0, angles.sin(), angles.cos())


def learned(x, positions, layer):
    return x + torch.tensor(layer.weight.numpy())[positions]


def rotary(x, positions, layer):
    turns = torch.exp(1j * positions[..., None] * torch.tensor([1, 0.1], dtype=torch.float64))
    return torch.view_as_real(torch.complex(x[..., ::2], x[..., 1::2]) * turns).flatten(-2)


@pytest.mark.parametrize(
    "make, reference, width",
    [
        (lambda: nn.SinusoidalPositions(3, base=100), sinusoidal, 3),
        (lambda: nn.LearnedPositions(9, 4), learned, 4),
        (lambda: nn.RotaryPositions(4, base=100, interleaved=True), rotary, 4),
    ],
    ids=["sinusoidal", "learned", "rotary"],
)
@pytest.mark.parametrize("positions", [None, np.array([[5, 6, 7], [8, 0, 0]])], ids=["", "given"])
@MODES
def test_positions_follow_their_formulas(make, reference, width, positions, compiled):
    layer, x = make(), normal(2, 2, 3, width)
    case = Case("", x, positions)
    found = step_of(case, layer, ow, ow.float32, compiled)(case.inputs)
    places = torch.arange(3) if positions is None else torch.tensor(positions)[:, None]
    leaf, incoming = torch.tensor(x).double().requires_grad_(), direction(x.shape, 0)
    (y := reference(leaf, places, layer)).backward(torch.tensor(incoming).double())
    expected = [y, leaf.grad]
    if reference is learned:
        expected.append(np.zeros((9, 4)))
        np.add.at(expected[-1], np.broadcast_to(places, x.shape[:-1]), incoming)
    assert_all_close(found, expected)


@pytest.mark.parametrize(
    "source",
    [
        "Conv1d(64, 64, 4, groups=4)",
        "Embedding(64, 64, 3)",
        "MultiheadAttention(64, 2)",
        "MultiheadAttention(64, 2, vdim=16)",
        "GRU(16, 64)",
        "BatchNorm1d(64)",
    ],
)
def test_first_values_have_pytorchs_distributions(source):
    ow.seed(0), torch.manual_seed(0)
    ours, theirs = Case(source).make(nn, ow), Case(source).make(torch.nn, torch)
    for found, expected in zip(*(x.state_dict().values() for x in (ours, theirs)), strict=True):
        found, expected = found.numpy(), expected.numpy()
        assert found.dtype == expected.dtype
        assert_equal(found == 0, expected == 0)
        assert_same_spread(found, expected)


def assert_same_spread(found, expected):
    """The mean and a high quantile of the sizes, which together tell uniform from normal."""
    for measure in (np.mean, lambda x: np.quantile(x, 0.95)):
        ours, theirs = measure(abs(found)), measure(abs(expected))
        assert ours == pytest.approx(theirs, rel=5 / math.sqrt(expected.size))


@pytest.mark.parametrize(
    "name, arguments",
    [
        ("ones_", ()),
        ("constant_", (0.3,)),
        ("xavier_uniform_", (2.0,)),
        ("xavier_normal_", ()),
        ("kaiming_uniform_", (2,)),
        ("kaiming_normal_", (0, "fan_out", "tanh")),
    ],
)
def test_initialisers_have_pytorchs_distributions(name, arguments):
    ow.seed(0), torch.manual_seed(0)
    weight = nn.Parameter(ow.zeros((64, 16, 4)))
    assert getattr(nn.init, name)(weight, *arguments) is weight
    expected = getattr(torch.nn.init, name)(torch.empty(weight.shape), *arguments)
    assert_same_spread(weight.numpy(), expected.numpy())


def test_gains_are_pytorchs():
    for name in ("linear", "conv2d", "sigmoid", "tanh", "relu", "leaky_relu", "selu"):
        for slope in (None, 0.2):
            assert nn.init.calculate_gain(name, slope) == torch.nn.init.calculate_gain(name, slope)


def arguments_of(function):
    found = inspect.signature(function).parameters.values()
    return [(x.name, x.default) for x in found if x.kind is x.POSITIONAL_OR_KEYWORD]


SHARED_NAMES = {*nn.__all__} & {*dir(torch.nn)} - {"init", "utils", "Module", "Parameter"}


@pytest.mark.parametrize("name", sorted(SHARED_NAMES))
def test_arguments_have_pytorchs_names_order_and_defaults(name):
    ours, theirs = getattr(nn, name), getattr(torch.nn, name)
    different = {"activation", "enable_nested_tensor"}
    for method in ("__init__", "forward"):
        expected = arguments_of(getattr(theirs, method))
        found = arguments_of(getattr(ours, method))
        if method == "__init__" and name in ("RNN", "GRU", "LSTM"):
            expected = arguments_of(torch.nn.RNNBase.__init__)[2:]
            found = [x for x in found[1:] if x[0] != "nonlinearity"]
        assert len(found) <= max(len(expected), 1)
        for (our_name, our_default), (their_name, default) in zip(found, expected, strict=False):
            assert our_name == their_name or their_name == "x"
            assert our_default == default or our_name in different


X, IDS = ow.tensor(SEQUENCE), ow.zeros((3, 2), ow.int64)
REJECTED = [
    ("Sigmoid(True)", "takes no arguments"),
    ("GELU('erf')", "'none', 'tanh'"),
    ("Dropout(1.5)", "from 0 to 1, not 1.5"),
    ("Flatten(2, 1)(X)", "start_dim 2 after end_dim 1"),
    ("Embedding(4, 4, 4)", "padding_idx cannot be 4"),
    ("Conv1d(3, 4, 1, groups=2)", "3 input and 4 output channels into 2 groups"),
    ("Conv1d(2, 2, 2, 2, 'same')", "stride of 1"),
    ("Conv2d(2, 2, 2, padding_mode='edge')", "'replicate'"),
    ("Conv1d(4, 4, 1)(X)", r"\(batch, 4, length\) or \(4, length\), not \(3, 2, 4\)"),
    ("MaxPool2d(2, return_indices=True)", "does not support return_indices"),
    ("MaxPool1d((2, 2))", "MaxPool1d needs one number or 1 as kernel_size"),
    ("AvgPool1d(2)(X[None])", r"\(batch, channels, length\)"),
    ("AdaptiveAvgPool2d((1, 2, 3))", "one output_size or 2"),
    ("ConvTranspose1d(2, 2, 2, 2)(X, [20])", r"gives \(8,\), or more"),
    ("ConvTranspose1d(2, 2, 2, padding_mode='reflect')", "'zeros'"),
    ("BatchNorm2d(2)(X)", r"\(batch, 2, height, width\)"),
    ("RMSNorm(3)(X)", r"ends in \(3,\)"),
    ("GroupNorm(3, 4)", "4 channels into 3 groups"),
    ("LearnedPositions(1, 4)(X)", "max_length of 1, but got 2"),
    ("LearnedPositions(2, 4)(X, IDS + 2)", "id 2"),
    ("SinusoidalPositions(4)(X, IDS[:, 0])", r"positions of shape \(2,\)"),
    ("SinusoidalPositions(5)(X)", r"time, 5\)"),
    ("RotaryPositions(3)", "head_dim cannot be 3"),
    ("MultiheadAttention(4, 3)", "4 does not split into 3 heads"),
    ("MultiheadAttention(4, 2, add_zero_attn=True)", "does not support add_zero_attn"),
    ("MultiheadAttention(4, 2)(X, X[:, :1], X)", r"a key of shape \(keys, 2, 4\)"),
    ("MultiheadAttention(4, 2)(X, X, X[:2])", r"a value of shape \(3, 2, 4\)"),
    ("MultiheadAttention(4, 2)(X, X, X, IDS)", r"key_padding_mask of shape \(2, 3\)"),
    ("MultiheadAttention(4, 2)(X, X, X, IDS.T)", "boolean or float masks, not int64"),
    ("MultiheadAttention(4, 2)(X, X, X, attn_mask=X)", r"\(3, 3\) or \(4, 3, 3\)"),
    ("TransformerEncoderLayer(4, 2, activation='silu')", "'relu', 'gelu'"),
    ("TransformerEncoder(Identity(), 1, None, True)", "not support enable_nested_tensor"),
    ("RNN(4, 4, nonlinearity='gelu')", "'tanh', 'relu'"),
    ("GRU(3, 4)(X)", r"\(time, batch, 3\)"),
    ("GRU(4, 4)(X, X)", r"h_0 of shape \(1, 2, 4\)"),
    ("LSTM(4, 4)(X, X[:2])", r"the pair \(h_0, c_0\)"),
    ("MSELoss(False)", "does not support size_average"),
    ("L1Loss(reduction='average')", "'mean', 'sum', 'none'"),
    ("CrossEntropyLoss()(X, IDS)", r"classes on axis 1.*\(3, 4\), not \(3, 2\)"),
    ("CrossEntropyLoss(ignore_index=0)(X, X)", "only with integer labels"),
    ("MultiMarginLoss(3)", "p of 1 or 2, not 3"),
    ("MultiMarginLoss()(X, IDS)", r"classes on axis 1.*ow.multi_margin_loss"),
    ("FocalLoss(gamma=-1)", "gamma of 0 or more"),
    ("FocalLoss()(X, IDS)", r"classes on axis 1.*ow.focal_loss"),
    ("init.xavier_normal_(X[0, 0])", r"\(outputs, inputs, ...\)"),
    ("init.kaiming_normal_(X, mode='fan')", "'fan_in', 'fan_out'"),
    ("init.calculate_gain('gelu')", "not 'gelu'"),
    ("utils.clip_grad_norm_([], 1.0, 0)", "norm_type above 0"),
    ("utils.clip_grad_value_([], -1.0)", "0 or more"),
]


@pytest.mark.parametrize("source, message", REJECTED, ids=[source for source, _ in REJECTED])
def test_bad_input_names_its_cause(source, message):
    with pytest.raises(ow.Error, match=message):
        eval(source, vars(nn) | {"X": X, "IDS": IDS})


def test_a_rejected_batch_is_not_counted():
    layer = nn.BatchNorm1d(4)
    with pytest.raises(ow.ShapeError, match="two or more values"):
        layer(ow.ones((1, 4)))
    assert layer.num_batches_tracked.item() == 0


@pytest.mark.parametrize("name", ["LayerNorm", "RMSNorm"])
def test_norms_without_weights_follow_the_dtype_of_a_pytorch_tensor(name):
    x = torch.tensor(ROWS).double() * 1e-4
    ours, theirs = (getattr(xn, name)((3, 4), elementwise_affine=False) for xn in (nn, torch.nn))
    assert_close(ours(x), theirs(x), 1e-12)
