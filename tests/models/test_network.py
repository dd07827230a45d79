"""One view of any network: its logits, its output kind and its features."""

import math
import re
import threading
from collections import namedtuple
from dataclasses import make_dataclass
from types import SimpleNamespace

import pytest
import torch
from monai.networks.nets import BasicUNetPlusPlus, UNet
from tiny_networks import EXACT, Tiny, adapt, calibration_of, scan, tiny
from torch import nn
from torch.nn import functional
from torch.testing import assert_close
from torch.utils import checkpoint

from medtta import InputError
from medtta.adapter.registry import METHODS
from medtta.models.network import Network, weights_hash
from medtta.models.outputs import Output

X = scan(0, slices=2)


class Wrapped(nn.Module):
    """A tiny network with something done to its logits."""

    def __init__(self, finish, outputs=3):
        super().__init__()
        self.inner, self.finish = tiny("batch", outputs), finish

    def forward(self, x):
        return self.finish(self.inner(x))


def view(module, **options):
    return Network(module, **EXACT | options)


def assert_near(found, expected):
    assert_close(found, expected, atol=1e-4, rtol=0)


def coarse(y):
    return y[..., ::2, ::2]


def monai_unet(**options):
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        return UNet(2, 1, 2, channels=(4, 8, 8), strides=(2, 2), **options).eval()


@pytest.mark.parametrize(
    ("finish", "key"),
    [
        pytest.param(lambda y: (y, y.mean((2, 3))), None, id="tuple with a classifier"),
        pytest.param(lambda y: [coarse(y), y], None, id="list by resolution"),
        pytest.param(lambda y: (y, y.softmax(1), y.argmax(1, True)), None, id="said thrice"),
        pytest.param(lambda y: namedtuple("Both", "aux logits")(-y, y), None, id="named tuple"),
        pytest.param(lambda y: make_dataclass("Both", ["aux", "seg"])(-y, y), None, id="dataclass"),
        pytest.param(lambda y: [-y, 2 * y, y], -1, id="stated from the end"),
        pytest.param(lambda y: {"out": [-y, y]}, "out.1", id="stated inside another"),
        pytest.param(lambda y: (None, [y, coarse(y)]), None, id="nested"),
        pytest.param(lambda y: {"aux": -y, "out": y}, None, id="usual key"),
        pytest.param(lambda y: {"low": coarse(y), "high": y}, None, id="finest entry"),
        pytest.param(lambda y: {"logits": y.mean((2, 3)), "masks": y}, None, id="two usual keys"),
        pytest.param(lambda y: ((y > 0).float(), y), None, id="after its own mask"),
        pytest.param(lambda y: {"raw": y, "scores": y.softmax(1)}, None, id="unusual keys"),
        pytest.param(lambda y: {"out": -y, "organ": y}, "organ", id="stated key"),
        pytest.param(lambda y: (-y, y), 1, id="stated index"),
        pytest.param(lambda y: y.view(len(y), -1).view(y.shape), None, id="needs plain layout"),
    ],
)
def test_the_segmentation_is_found_in_what_a_network_returns(finish, key):
    assert_near(view(Wrapped(finish), output_key=key)(X), tiny()(X))


@pytest.mark.parametrize(
    ("finish", "rival"),
    [
        (lambda y: [coarse(y), y, -y], "2 (3×12×10)"),
        (lambda y: (y, y[:, :1]), "1 (1×12×10)"),
        (lambda y: (coarse(y)[:, :2], y), "0 (2×6×5)"),
        (lambda y: (y, coarse(y)[:, :2]), "1 (2×6×5)"),
        (lambda y: {"out": [y, -y]}, "out.1 (3×12×10)"),
        (lambda y: {"out": -y, "seg": y}, "seg (3×12×10)"),
        (lambda y: {"output": -y, "seg_logits": y}, "seg_logits (3×12×10)"),
        (lambda y: [y, -y, 2 * -y], "2 (3×12×10)"),
    ],
)
def test_a_map_that_might_as_well_be_the_segmentation_stops_the_work(finish, rival):
    with pytest.raises(InputError, match=re.escape(rival) + ".*output_key"):
        view(Wrapped(finish))(X)


def test_two_heads_that_agree_only_on_the_first_scan_are_still_rivals():
    class Twins(nn.Module):
        def __init__(self):
            super().__init__()
            self.organ, self.edge = (nn.Conv2d(1, 2, 1, bias=False) for _ in "ab")

        def forward(self, x):
            return self.edge(x), self.organ(x)

    with pytest.raises(InputError, match="output_key"):
        view(Twins())(0 * X)


@pytest.mark.parametrize("order", [1, -1])
def test_the_features_that_the_logits_come_from_are_no_rival(order):
    class WithFeatures(Wrapped):
        def forward(self, x):
            features = self.inner.body(x)
            return (self.inner.head(features), features)[::order]

    if order == 1:
        assert_near(view(WithFeatures(None))(X), tiny()(X))
    else:  # the second may as well be an edge map that is drawn from the first
        with pytest.raises(InputError, match="output_key"):
            view(WithFeatures(None))(X)


def test_of_ever_deeper_heads_the_last_is_the_result():
    module = BasicUNetPlusPlus(2, 1, 2, features=(2,) * 6, deep_supervision=True).eval()
    x = scan(0, slices=1, size=(32, 32))
    assert_near(view(module)(x), module(x)[-1])
    assert_near(view(module, output_key=0)(x), module(x)[0])
    module.register_forward_hook(lambda _, __, heads: heads[::-1])
    assert_near(view(module)(x), module(x)[0])


@pytest.mark.parametrize(
    ("shrink", "shape", "mode"),
    [
        (nn.Conv2d(1, 3, 4, 4), (16, 24), "bilinear"),
        (nn.Conv2d(1, 3, 7, 4, 3), (13, 22), "bilinear"),
        (nn.Conv3d(1, 3, (1, 2, 2), (1, 2, 2)), (3, 8, 6), "trilinear"),
    ],
)
def test_coarse_logits_are_upsampled(shrink, shape, mode):
    network = view(shrink)
    for x in (torch.randn(2, 1, *shape), torch.randn(1, 1, *shape[:-1], 32)):
        assert_near(network(x), functional.interpolate(shrink(x), x.shape[2:], mode=mode))


def checkpointed(reentrant):
    class Saving(Tiny):
        def forward(self, x):
            if not getattr(self, "use_checkpoint", True):
                return super().forward(x)
            return self.head(checkpoint.checkpoint(self.body, x, use_reentrant=reentrant))

    module = tiny()
    module.__class__ = Saving
    return module


def adapts_as_the_plain_network(module, method):
    settings = {"every": 2} if method == "note" else {}
    calibration, volume = calibration_of(), 2 * scan(1, slices=8) + 1
    found, expected = (
        adapt(one, method, batch_size=2, calibration=calibration, **settings).predict_volume(volume)
        for one in (module, tiny())
    )
    assert_near(found, expected)


@pytest.mark.parametrize("method", METHODS)
def test_gradient_checkpointing_changes_no_result(method):
    adapts_as_the_plain_network(checkpointed(reentrant=False), method)


@pytest.mark.filterwarnings("ignore:None of the inputs")
def test_reentrant_checkpointing_is_switched_off_or_else_refused_a_gradient():
    module = checkpointed(reentrant=True)
    adapts_as_the_plain_network(module, "bn")
    for method in ("tent", "harmonize"):
        with pytest.raises(InputError, match="use_reentrant=False"):
            adapts_as_the_plain_network(module, method)
    module.use_checkpoint = True
    adapts_as_the_plain_network(module, "tent")
    assert module.use_checkpoint


def test_a_network_that_cuts_its_gradient_predicts_but_is_refused_a_gradient_step():
    module = Wrapped(torch.Tensor.detach)
    assert_near(adapt(module, "source")(X), tiny()(X))
    with pytest.raises(InputError, match="No gradient passes"):
        adapt(module, "tent")(X)


@pytest.mark.filterwarnings("ignore")
def test_compiled_forms_are_refused_by_name():
    program = torch.export.export(tiny(), (X,))
    for module, form in [
        (torch.jit.trace(tiny(), X), "network is TorchScript"),
        (nn.Sequential(torch.jit.script(tiny())), "`0` is TorchScript"),
        (program, "torch.export program"),
        (program.module(), "torch.export graph"),
    ]:
        with pytest.raises(InputError, match=form):
            view(module)
    assert_near(view(Wrapped(torch.jit.script(nn.Identity())))(X), tiny()(X))


@pytest.mark.parametrize(
    ("finish", "outputs", "kind"),
    [
        (nn.Identity(), 3, "softmax"),
        (nn.Identity(), 1, "sigmoid"),
        (nn.Softmax(1), 3, "softmax"),
        (nn.Softmax2d(), 3, "softmax"),
        (nn.Sigmoid(), 1, "sigmoid"),
        (torch.sigmoid, 3, "sigmoid"),
        (torch.Tensor.sigmoid_, 1, "sigmoid"),
        (lambda y: {"out": functional.softmax(y, dim=1)}, 3, "softmax"),
        (lambda y: (y, y.sigmoid()), 3, "sigmoid"),
    ],
)
def test_a_head_gives_its_logits_whether_or_not_it_applies_its_activation(finish, outputs, kind):
    network = view(Wrapped(finish, outputs))
    assert_near(network(X), tiny("batch", outputs)(X))
    assert network.output == Output(kind, outputs)


def sigmoid_as_a_statement(y):
    y.sigmoid_()
    return y


def with_background(p):
    return torch.cat([1 - p, p], 1)


def cleared_in_place(y):
    p = y.sigmoid()
    p[..., :3] = 0
    return p


@pytest.mark.parametrize(
    ("finish", "outputs", "kind"),
    [
        (lambda y: (y.softmax(1) + y.flip(-1).softmax(1)) / 2, 3, "softmax"),
        (lambda y: functional.interpolate(coarse(y).sigmoid(), (12, 10)), 1, "sigmoid"),
        (lambda y: y.movedim(1, -1).softmax(-1).movedim(-1, 1), 3, "softmax"),
        (sigmoid_as_a_statement, 1, "sigmoid"),
        (cleared_in_place, 1, "sigmoid"),
        (lambda y: 1 / (1 + (-y).exp()), 3, "sigmoid"),
        (lambda y: y.exp() / y.exp().sum(1, keepdim=True), 3, "softmax"),
        (lambda y: torch.sigmoid(input=y), 1, "sigmoid"),
        (lambda y: (y.tanh() + 1) / 2, 1, "sigmoid"),
        (lambda y: y.clamp(0, 1), 1, "sigmoid"),
        (lambda y: y.softmax(1)[:, 1:], 2, "sigmoid"),
        (lambda y: with_background(y.sigmoid()), 1, "softmax"),
    ],
)
def test_probabilities_are_not_activated_a_second_time(finish, outputs, kind):
    module = Wrapped(finish, outputs)
    network = view(module)
    logits = network(X)
    assert network.output.kind == kind
    assert_near(network.output.probabilities(logits), module(X))


@pytest.mark.parametrize(
    ("finish", "outputs", "kind"),
    [
        (nn.LogSoftmax(1), 3, "softmax"),
        (nn.LogSigmoid(), 1, "sigmoid"),
        (nn.LogSigmoid(), 3, "sigmoid"),
        (lambda y: (y.sigmoid() + 1e-8).log(), 2, "sigmoid"),
        (lambda y: y.log_softmax(1)[:, 1:], 2, "sigmoid"),
    ],
)
def test_log_probabilities_are_read_as_such(finish, outputs, kind):
    module = Wrapped(finish, outputs)
    network = view(module)
    logits = network(X)
    assert network.output.kind == kind
    assert_near(network.output.probabilities(logits), module(X).exp())


@pytest.mark.parametrize("finish", [lambda y: -y.square(), lambda y: y - y.amax(1, keepdim=True)])
def test_scores_that_are_never_positive_are_still_a_softmaxs_logits(finish):
    module = Wrapped(finish)
    network = view(module)
    assert_near(network(X), module(X))
    assert network.output.kind == "softmax" and not network.kind_is_assumed


def test_logits_that_stay_within_0_and_1_on_the_first_scan_are_still_logits():
    head = nn.Conv2d(1, 1, 1)
    head.weight.data[:], head.bias.data[:] = 3, 0.5
    network = view(nn.Sequential(head, Gate()))
    assert 0 < network(0 * X).min() < network(0 * X).max() + 0.1 < 1
    assert_near(network(X), Gate()(head(X)))


@pytest.mark.parametrize("width", [1, 2, 3])
def test_a_tiny_input_is_enough_to_tell_logits_from_probabilities(width):
    x = torch.full((1, 1, 1, width), 0.3)
    assert_near(view(nn.Identity())(x), x)


class Gate(nn.Module):
    def forward(self, y):
        return y * y.sigmoid() - 0.1 * y


def test_a_method_learns_the_same_through_a_head_that_applies_its_activation():
    settings = {"norm": "source", "predict": "after", "lr": 0.02}
    logits = adapt(Wrapped(nn.Softmax(1)), "tent", **settings)(X)
    assert_near(logits, adapt(tiny(), "tent", **settings)(X))


def test_softmax_and_sigmoid_are_read_as_choices():
    logits = torch.tensor([0, math.log(3)]).view(1, 2, 1, 1)
    uneven = 0.25 * math.log(4) + 0.75 * math.log(4 / 3)
    for kind, choices, decided, entropy in [
        ("softmax", [[0.25, 0.75]], [1], uneven),
        ("sigmoid", [[0.5, 0.5], [0.25, 0.75]], [0, 1], (math.log(2) + uneven) / 2),
    ]:
        output = Output(kind, 2)
        assert_near(output.choices(logits)[0, ..., 0, 0], torch.tensor(choices))
        assert output.decide(logits).flatten().tolist() == decided
        assert output.entropy(logits).item() == pytest.approx(entropy)
        assert output.entropy(1e4 * logits).isfinite().all()
        again = output.from_choices(output.choices(logits))
        assert_near(output.probabilities(again), output.probabilities(logits))


def test_the_features_are_what_enters_the_classifier_unless_a_layer_is_named():
    assert_near(view(tiny()).with_features(X)[1], tiny().body(X))
    assert_near(view(tiny(), features="body.4").with_features(X)[1], tiny().body[:4](X))


def test_an_auxiliary_head_is_passed_over():
    class Supervised(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner, self.auxiliary = tiny(), nn.Conv2d(6, 3, 1)

        def forward(self, x):
            return self.inner(x), self.auxiliary(self.inner.body[0](x))

    assert_near(view(Supervised(), output_key=0).with_features(X)[1], tiny().body(X))


@pytest.mark.parametrize("units", [0, 1])
def test_an_awkward_size_is_padded_for_the_network_and_cropped_for_the_caller(units):
    module, x = monai_unet(num_res_units=units), scan(0, size=(13, 21))
    logits, features = view(module).with_features(x)
    assert_near(logits, module(functional.pad(x, (0, 3, 0, 3)))[..., :13, :21])
    assert features.shape == (4, 8, 7, 11)


def test_a_size_that_fits_is_not_padded():
    module, x = monai_unet(), scan(0, size=(12, 20))
    assert_near(view(module)(x), module(x))


@pytest.mark.parametrize("method", ["tent", "tsd"])
def test_monais_default_unet_adapts(method):
    module, x = monai_unet(), scan(0, size=(16, 16))
    adapter = adapt(module, method, norm="source", predict="before", parameters="norm", lr=0.01)
    assert_near(adapter(x), module(x))
    assert not torch.allclose(adapter(x), module(x), atol=1e-3)


def test_a_network_that_works_in_place_leaves_the_input_alone():
    x = X.clone()
    view(nn.Sequential(nn.ReLU(inplace=True), tiny()))(x)
    assert torch.equal(x, X)


def test_a_refused_input_changes_nothing_for_the_next():
    network = view(tiny())
    before = network(X)
    with pytest.raises(InputError, match=r"takes 1 channel.*input has 3"):
        network(scan(0, channels=3))
    assert torch.equal(network(X), before)


def test_the_hash_follows_the_weights_and_not_their_wrapping():
    changed = tiny()
    changed.body[1].running_mean[0] += 1e-3
    assert weights_hash(tiny()) == weights_hash(Wrapped(None)) != weights_hash(changed)
    assert view(nn.DataParallel(tiny()), features="head").original_keys == [*tiny().state_dict()]


def test_bfloat16_is_used_on_request_and_stays_near_float32():
    gap = (view(tiny(), precision="bf16")(X) - view(tiny())(X)).abs().max()
    assert 1e-3 < gap < 0.5


@pytest.mark.parametrize(
    ("module", "options", "message"),
    [
        (tiny().state_dict(), {}, "Expected a torch.nn.Module; got OrderedDict"),
        (tiny(), {"output": "argmax"}, "expected auto, softmax or sigmoid"),
        (tiny(), {"precision": "fp16"}, "expected auto, fp32 or bf16"),
        (tiny(), {"device": "gpu"}, "expected cpu, cuda or cuda:N"),
        (tiny(), {"device": "cuda:99"}, r"finds \d+ GPUs"),
        (tiny(), {"features": "haed"}, "The nearest: head"),
        (tiny("batch", 1), {"output": "softmax"}, "set output to sigmoid"),
        (Wrapped(nn.Sigmoid()), {"output": "softmax"}, "ends in a sigmoid"),
        (Wrapped(nn.LogSoftmax(1)), {"output": "sigmoid"}, "ends in a softmax"),
        (Wrapped(lambda y: y.softmax(1)[:, 1:]), {}, "only some of the channels"),
        (Wrapped(lambda y: y.argmax(1, keepdim=True).float()), {}, "returns labels"),
        (Wrapped(lambda y: {"a": 1}), {}, r"\['a'\]: set output_key"),
        (Wrapped(lambda y: {"a": y}), {"output_key": "c"}, r"returns \['a'\]"),
        (Wrapped(lambda y: SimpleNamespace(mask=y)), {}, "returns.*SimpleNamespace"),
        (Wrapped(lambda y: y.mean((2, 3))), {}, r"shape \(1, 3\), which is not the input's size"),
        (nn.Conv2d(1, 3, 5), {}, "one that crops"),
        (Wrapped(lambda y: y[..., 32:-32, 32:-32]), {}, "one that crops"),
        (Wrapped(nn.AdaptiveAvgPool2d(4)), {}, "nor a whole fraction"),
        (Wrapped(lambda y: y.argmax(1, keepdim=True)), {}, "Leave out its last argmax"),
        (Wrapped(lambda y, prompt: y), {}, "missing 1 required.*prompt"),
        (Wrapped(threading.Lock()), {}, "cannot be copied"),
        (nn.LazyConv2d(3, 1), {}, "Load its weights first"),
        (tiny(), {"device": "mps"}, "lacks operations"),
        (nn.Conv2d(1, 257, 1), {}, "the limit is 256"),
        (nn.Conv2d(1, 256, 1), {"output": "sigmoid"}, "their limit is 255"),
        (nn.Conv2d(1, 3, 1), {}, "set `features`"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_read_is_refused_with_the_remedy(module, options, message):
    with pytest.raises(InputError, match=message):
        view(module, **options).with_features(X)
