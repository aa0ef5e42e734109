"""`prepare` on models as people write them."""

import copy
import pickle
from collections import OrderedDict, namedtuple

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import qemu_tidl as qt
from qemu_tidl.nn.recording import record
from tests.networks import Function, Join
from tests.test_exactness import assert_all_agree

Pair = namedtuple("Pair", "near far")


class Model(nn.Module):
    """A convolution, and whatever `body(self, x)` does with its output."""

    def __init__(self, body, **modules):
        super().__init__()
        self.stem, self.body = nn.Conv2d(3, 8, 3, padding=1), body
        for name, module in modules.items():
            setattr(self, name, module)
        for module in self.modules():
            if isinstance(module, nn.modules.batchnorm._BatchNorm):
                nn.init.normal_(module.running_mean, 0, 0.2)
                nn.init.uniform_(module.running_var, 0.3, 1)

    def forward(self, x, unused=None):
        return self.body(self, self.stem(x))


class NormAct(nn.BatchNorm2d):
    def forward(self, x):
        assert x.ndim == 4
        return F.relu(F.batch_norm(x, self.running_mean, self.running_var, self.weight, self.bias, self.training))


class FrozenNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("weight", torch.rand(8) + 0.5)
        self.register_buffer("mean", torch.randn(8) / 4)

    def forward(self, x):
        scale = self.weight.reshape(1, -1, 1, 1).rsqrt()
        return x * scale + (-self.mean[None, :, None, None] * scale)


def residual(m, x):
    out = m.conv(m.relu(x))  # which changes x too
    out += x
    return m.relu(out)


def by_shape(m, x):
    if x.shape[2] > 4 and len(x.shape) == 4:
        x = F.max_pool2d(x, 2)
    _, _, height, width = x.size()
    return m.fc(F.avg_pool2d(x, (int(height), width)).view(len(x), -1))


def conv(*args, **kwargs):
    return nn.Conv2d(8, 8, *args, **kwargs)


def deconv(*args, **kwargs):
    return Model(lambda m, x: m.up(x).relu(), up=nn.ConvTranspose2d(8, 4, *args, **kwargs))


# Each with the layers that the device runs behind the input.
MODELS = {
    "residual": (lambda: Model(residual, conv=conv(1), relu=nn.ReLU(inplace=True)), "Conv Conv Scale Eltwise"),
    "shapes": (lambda: Model(by_shape, fc=nn.Linear(8, 4)), "Conv GlobalPool Dense"),
    "view": (
        lambda: Model(lambda m, x: m.fc(x.view(x.size(0), -1).relu_()), fc=nn.Linear(512, 4)),
        "Conv Flatten Dense",
    ),
    "mean": (lambda: Model(lambda m, x: x.mean((2, 3)).softmax(-1)), "Conv GlobalPool Softmax"),
    "two means": (
        lambda: Model(lambda m, x: x.mean(3).mean(2) + x.flatten(2).mean(-1)),
        "Conv GlobalPool GlobalPool Eltwise",
    ),
    "two squeezes": (
        lambda: Model(lambda m, x: F.adaptive_max_pool2d(x, 1).squeeze(-1).squeeze(-1)),
        "Conv GlobalPool",
    ),
    "norm subclass": (lambda: Model(lambda m, x: m.norm(x), norm=NormAct(8)), "Conv"),
    "frozen norm": (lambda: Model(lambda m, x: m.norm(x).clamp(0, 6), norm=FrozenNorm()), "Conv"),
    "scale chain": (
        lambda: Model(lambda m, x: F.relu(1 - m.norm(x.relu()) * 2 / 3), norm=nn.BatchNorm2d(8)),
        "Conv Scale",
    ),
    "pool then relu": (lambda: Model(lambda m, x: F.relu(F.dropout2d(F.max_pool2d(x, 2), 0.2, m.training))), "Conv"),
    "norm1d": (
        lambda: Model(
            lambda m, x: m.head(x), head=nn.Sequential(nn.Flatten(), nn.Linear(512, 8), nn.BatchNorm1d(8), nn.ReLU())
        ),
        "Conv Flatten Dense",
    ),
    "shared conv": (lambda: Model(lambda m, x: m.conv(m.conv(x).relu()), conv=conv(1)), "Conv Conv Conv"),
    "difference": (lambda: Model(lambda m, x: sum([x, x]) - m.conv(x), conv=conv(1)), "Conv Eltwise Conv Eltwise"),
    "uneven pad": (lambda: Model(lambda m, x: m.conv(F.pad(x, (0, 1, 0, 1))), conv=conv(3, 2)), "Conv Conv"),
    "same pad": (lambda: Model(lambda m, x: m.conv(x), conv=conv((2, 3), padding="same")), "Conv Conv"),
    "nearest": (lambda: Model(lambda m, x: F.interpolate(x, size=(32, 32))), "Conv Deconv Deconv"),
    "chunks": (
        lambda: Model(lambda m, x: torch.cat([*reversed(x.chunk(2, 1)), x[:, 2:5]], 1)),
        "Conv Slice Slice Concat",
    ),
    "crop": (lambda: Model(lambda m, x: x[..., 1:-2, 3:]), "Conv Conv"),
    "deconv 4": (lambda: deconv(4, 2, 1), "Conv Deconv Conv"),
    "deconv 3": (lambda: deconv(3, 2, 1, 1, groups=2), "Conv Deconv Conv"),
    "deconv 2": (lambda: deconv(2, 2), "Conv Deconv Conv"),
    "deconv unpadded": (lambda: deconv(3, 2), "Conv Deconv Conv"),
    "deconv stride 1": (lambda: deconv(3), "Conv Conv"),
    "drop-in inside": (lambda: Model(lambda m, x: m.conv(x) + x, conv=qt.nn.Conv2d(8, 8, 1)), "Conv Conv Eltwise"),
}


def layer_kinds(model, data):
    return " ".join(type(layer.op).__name__ for layer in record(model, [data]).exact().graph.layers[1:])


def relative_error(actual, expected):
    return float((actual - expected).norm() / expected.norm())


@pytest.fixture
def data():
    return torch.randn(32, 3, 8, 8)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("name", MODELS)
@torch.no_grad()
def test_prepared_model_follows_the_float_one(name, data, tmp_path):
    build, kinds = MODELS[name]
    model = build().eval()
    prepared = qt.calibrate(qt.prepare(model, data[:2]), [data], methods=())
    assert layer_kinds(prepared, data) == kinds
    assert_all_agree(prepared, data[:1], tmp_path)
    if name != "drop-in inside":
        assert relative_error(prepared(data), model(data)) < 0.06
        prepared.load_state_dict(model.state_dict())
        assert [key for key, _ in prepared.named_parameters()] == [key for key, _ in model.named_parameters()]


def test_the_float_model_is_left_as_it_was(data):
    model = MODELS["norm1d"][0]()
    before, random_state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    prepared = qt.calibrate(qt.prepare(model, data), [data])
    assert torch.equal(random_state, torch.get_rng_state())
    assert all(module.training for module in [*model.modules(), *prepared.modules()])
    assert all(torch.equal(value, prepared.state_dict()[key]) for key, value in before.items())
    prepared(data).sum().backward()
    assert all(torch.equal(value, before[key]) for key, value in model.state_dict().items())
    assert all(parameter.grad is None for parameter in model.parameters())
    assert not list(model.stem.children())


def test_normalization_in_forward_runs_on_the_device(tmp_path):
    class Normalizing(Model):
        def forward(self, pixels):
            return self.stem((pixels.float() / 255 - torch.tensor([0.4, 0.5, 0.6]).view(3, 1, 1)) / 0.25)

    model, pixels = Normalizing(None), torch.randint(0, 250, (8, 3, 8, 8), dtype=torch.uint8)
    prepared = qt.calibrate(qt.prepare(model, pixels), [pixels]).eval()
    assert layer_kinds(prepared, pixels) == "Scale Conv"
    assert relative_error(prepared(pixels).detach(), model(pixels).detach()) < 0.03
    assert assert_all_agree(prepared, pixels[:1], tmp_path)[0].values.tolist() == pixels[0].tolist()


def test_outputs_keep_their_structure(data, tmp_path):
    model = Model(lambda m, x: {"pair": Pair(x, F.max_pool2d(x, 2)), "labels": [x.argmax(1)], "none": None})
    prepared = qt.calibrate(qt.prepare(model, data), [data]).eval()
    result = copy.deepcopy(prepared)(data[:3])
    assert result["none"] is None
    assert torch.equal(result["pair"].far, F.max_pool2d(result["pair"].near, 2))
    assert torch.equal(result["labels"][0], 7 - result["pair"].near.flip(1).argmax(1))  # the last of equals
    assert result["pair"].near.is_contiguous()
    qt.export(prepared, data, tmp_path)
    assert [tensor.values.shape for tensor in qt.load(tmp_path).run(torch.zeros(3, 8, 8)).outputs] == [
        (8, 8, 8),
        (8, 4, 4),
        (1, 8, 8),
    ]


class TwoInputs(nn.Module):
    def __init__(self):
        super().__init__()
        self.colour, self.depth = nn.Conv2d(3, 4, 1), nn.Conv2d(1, 4, 1)

    def forward(self, colour, depth):
        return self.depth(depth) + self.colour(colour)


def test_several_inputs(data, tmp_path):
    inputs = data, torch.rand(32, 1, 8, 8)
    prepared = qt.calibrate(qt.prepare(TwoInputs(), inputs), [(*inputs, torch.zeros(32))]).eval()
    prepared = pickle.loads(pickle.dumps(prepared))
    qt.export(prepared, inputs, tmp_path)
    program = qt.load(tmp_path)
    formats = [program.network.formats[data_id] for data_id in program.graph.inputs]
    frames = [(x[5] * f.inverse_scale + 0.5).floor().numpy() for x, f in zip(inputs, formats, strict=True)]
    assert program.run(frames).outputs[0].real.tolist() == prepared(*inputs)[5].tolist()


def gated(m, x):
    x = m.conv(x)
    return m.head(x).view(x.size(0), 8, -1).sigmoid()


@pytest.mark.parametrize("cut", [{"host": ["head"]}, {"cut_after": ["conv"]}], ids=["host", "cut_after"])
def test_the_rest_stays_on_the_host(cut, data, tmp_path):
    model = Model(gated, conv=conv(1), head=nn.Sequential(nn.GroupNorm(2, 8), conv(1)))
    prepared = qt.calibrate(qt.prepare(model, data[:2], **cut), [data])
    assert layer_kinds(prepared, data) == "Conv Conv"
    assert relative_error(prepared(data).detach(), model(data).detach()) < 0.02
    prepared(data).square().sum().backward()
    assert all(parameter.grad.abs().sum() > 0 for parameter in prepared.parameters())
    assert qt.export(prepared, data, tmp_path).values_checked == (3 + 8 + 8) * 64


def test_preprocessing_stays_on_the_host(data):
    model = nn.Sequential(nn.Tanh(), nn.Conv2d(3, 4, 1))
    prepared = qt.calibrate(qt.prepare(model, data, host=["0"]), [data]).eval()
    assert layer_kinds(prepared, data) == "Conv"
    assert relative_error(prepared(data).detach(), model(data).detach()) < 0.02


def test_every_refusal_is_listed_at_once_by_module(data):
    layers = {
        "gate": nn.Sigmoid(),
        "wide": conv(3, padding=8, dilation=8),
        "mirror": conv(3, padding=1, padding_mode="reflect"),
    }
    layers |= {
        "mean": nn.AvgPool2d(3, 1, 1, count_include_pad=False),
        "smooth": nn.Upsample(scale_factor=2, mode="bilinear"),
    }
    model = Model(lambda m, x: m.smooth(m.mean(m.mirror(m.wide(m.gate(x))))).flip(1), **layers)
    with pytest.raises(qt.TidlError) as raised:
        qt.prepare(model, data)
    assert {line.split(":")[0] for line in str(raised.value).splitlines()[1:]} == {
        f"- {name}" for name in [*layers, "flip"]
    }


def test_a_branch_on_values_names_its_line(data):
    def body(m, x):
        return x if x.mean() > 0 else -x

    with pytest.raises(
        qt.TidlError, match=r"module 'inner'.*test_prepare.py:\d+, `return x if x.mean.*host=\['inner'\]"
    ):
        qt.prepare(nn.Sequential(OrderedDict(inner=Model(body))), data)


def test_a_write_through_a_view_is_caught(data):
    def body(m, x):
        x[:, :4].mul_(3)
        return x

    with pytest.raises(qt.TidlError, match="changed in place through a view"):
        qt.prepare(Model(body), data)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"host": ["stme"]}, "Did you mean 'stem'"),
        ({"target": "eve"}, "qt.targets.Eve"),
        ({"example": torch.ones(1, 5, 8, 8)}, r"fails on an example of \(1, 5, 8, 8\)"),
        ({"example": [[1.0]]}, "must be a tensor"),
        ({"input_range": (1, 0)}, "lowest, highest"),
        ({"host": ["stem"]}, "Nothing of this model would run on the device"),
    ],
)
def test_bad_arguments(arguments, message, data):
    with pytest.raises(qt.TidlError, match=message):
        qt.prepare(Model(lambda m, x: x), **({"example": data} | arguments))


def test_converting_to_sync_batch_norm_keeps_the_layers_connected(data):
    prepared = qt.calibrate(qt.prepare(MODELS["scale chain"][0](), data), [data]).eval()
    expected = prepared(data)
    converted = nn.SyncBatchNorm.convert_sync_batchnorm(prepared.train())
    assert torch.equal(converted.eval()(data), expected)


def test_conversion_layers_count_toward_the_limit(data):
    blocks = [Join(conv(1), nn.Identity(), Function(lambda a, b: (a + b).relu())) for _ in range(100)]
    with pytest.raises(qt.TidlError, match="limit is 256"):
        qt.prepare(nn.Sequential(nn.Conv2d(3, 8, 1), *blocks), data)
    assert len(record(qt.prepare(nn.Sequential(nn.Conv2d(3, 8, 1), *blocks[:60]), data), [data]).nodes) == 122


def test_no_layer_of_the_device_may_depend_on_the_batch_s_size(data):
    with pytest.raises(qt.TidlError, match="depends on the batch's size"):
        qt.prepare(Model(lambda m, x: x / x.size(0)), data)


def test_the_host_s_part_trains_and_assigns_as_in_float(data):
    def body(m, x):
        x = m.norm(m.gate(x))
        x[:, :2] = x[:, :2].exp()
        x[:, 2:4] += 1
        return m.drop(x)

    model = Model(body, gate=nn.SiLU(), norm=nn.BatchNorm2d(8), drop=nn.Dropout())
    prepared = qt.calibrate(qt.prepare(model, data, host=["gate"]), [data])
    assert relative_error(prepared.eval()(data).detach(), model.eval()(data).detach()) < 0.03
    assert (prepared.train()(data) == 0).float().mean() > 0.4
    assert not torch.equal(prepared.norm.running_mean, model.norm.running_mean)


def test_a_frozen_backbone_stays_frozen(data):
    class Frozen(Model):
        def forward(self, x):
            with torch.no_grad():
                x = self.norm(self.stem(x))
            return self.head(x.relu())

        def train(self, mode=True):
            super().train(mode)
            self.norm.eval()
            return self

    model = Frozen(None, norm=nn.BatchNorm2d(8), head=conv(1))
    with torch.inference_mode():
        prepared = qt.calibrate(qt.prepare(model.double(), data.double()), [data])
    prepared.eval().train()(data).sum().backward()
    assert [name for name, value in prepared.named_parameters() if value.grad is not None] == [
        "head.weight",
        "head.bias",
    ]
    assert prepared.norm.num_batches_tracked == 0
    with pytest.raises(qt.TidlError, match=r"Call model.float"):
        prepared.half()(data)
