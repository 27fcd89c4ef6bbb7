"""The adapters for plain modules, MONAI and Cellpose, with prices that tiny nets can pay."""

import sys
import threading
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils import mkldnn

import stridewise as sw
from onednn_net import CPnet
from stridewise.exec import payback
from stridewise.torch.snapshots import Snapshots
from versions import needs_monai, needs_torchscript

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning", "ignore:Guards may run slower")

X = torch.randn(1, 2, 8, 8, generator=torch.Generator().manual_seed(0))
FLOPS = 2 * 8 * 8 * 2 * 4 * 9


class Net(nn.Module):
    def __init__(self, step=torch.relu):
        super().__init__()
        torch.manual_seed(0)
        self.conv, self.step = nn.Conv2d(2, 4, 3, padding=1), step
        self.eval()

    def forward(self, x):
        return self.step(self.conv(x))


@pytest.fixture(autouse=True)
def price(monkeypatch):
    """Sets the price of a compile, in calls of `Net`."""

    def set_price(calls):
        monkeypatch.setattr(payback, "WARM_START_FLOPS", calls * FLOPS / torch.get_num_threads())

    monkeypatch.setattr(payback, "FEWEST_FLOPS", 1000)
    set_price(0.9)
    return set_price


def reported(work, *arguments):
    """The report of some work, whose result must be that of PyTorch."""
    with torch.no_grad():
        with sw.accelerated(quiet=True) as report:
            ours = work(*arguments)
        torch.testing.assert_close(ours, work(*arguments))
    return report


def test_a_net_is_compiled_once_its_work_repays_that(price):
    net, stock = Net(), nn.Module._call_impl
    assert reported(net, X).ran == {"Net": {"calls": 1}}
    price(2.9)
    report = reported(lambda: [net(X) for _ in range(5)])
    assert report.ran == {"Net": {"calls": 3}} and report.left == [("Net", payback.TOO_SMALL)]
    assert nn.Module._call_impl is stock and vars(net).keys() == vars(Net()).keys()


@pytest.mark.parametrize(
    ("work", "reason"),
    [
        (lambda: Net().train()(X), "It is in training mode."),
        (lambda: torch.enable_grad()(Net())(X), "It is called with gradients"),
        (lambda: Net().to("meta")(X.to("meta")).shape, "It is not on the CPU."),
        (lambda: list(map(Net(), [X[..., :1, :1]] * 200)), payback.TOO_SMALL),
    ],
)
def test_what_is_left_alone(work, reason, monkeypatch):
    monkeypatch.delattr(Snapshots, "snapshot")
    report = reported(work)
    ((name, said),) = report.left
    assert not report.ran and name == "Net" and said.startswith(reason)


def test_a_net_of_matrix_products_is_left_alone():
    net = Net(nn.Linear(8, 512))
    assert "no conv net" in dict(reported(net, X).left)["Net"]


def test_the_parts_get_their_turn():
    outer = nn.Sequential(Net())
    assert reported(outer, X).ran == {"Net": {"calls": 1}}  # Only the outer one is training.
    kept = []
    outer.eval().register_forward_hook(lambda module, given, y: kept.append(y))
    report = reported(outer, X)
    assert report.ran == {"Net": {"calls": 1}} and len(kept) == 2
    assert "forward hook" in dict(report.left)["Sequential"]


def test_weights_that_keep_changing_cost_few_compiles():
    def work():
        net = Net()
        return [net.conv.bias.add_(1) is None or net(X) for _ in range(31)]

    assert reported(work).ran == {"Net": {"calls": 5}}


def test_a_failure_of_ours_does_not_fail_the_call(monkeypatch):
    monkeypatch.setattr(Snapshots, "snapshot", lambda *_, **__: 1 / 0)
    report = reported(Net(), X)
    assert not report.ran and "ZeroDivisionError" in dict(report.left)["Net"]


def test_a_failure_of_theirs_is_raised_as_it_was():
    with sw.accelerated(quiet=True), torch.no_grad():
        with pytest.raises(RuntimeError, match="to have 2 channels"):
            Net()(torch.zeros(1, 3, 8, 8))


def test_other_threads_never_meet_a_module_that_is_being_traced(own_cache):
    net, done = Net(), threading.Event()

    @torch.no_grad()
    def small_calls():
        kinds = set()
        while not done.wait(0.001):
            kinds.add(type(net(X[..., :1, :1])))
        return kinds

    with ThreadPoolExecutor(1) as pool:
        with sw.accelerated(quiet=True) as report, torch.no_grad():
            other = pool.submit(small_calls)
            try:
                net(X)
            finally:
                done.set()
            assert other.result() == {torch.Tensor}
    assert report.ran == {"Net": {"calls": 1}}


def test_dynamo_traces_through_it():
    net = Net()
    assert not reported(torch.compile(lambda x: net(x), backend="eager", fullgraph=True), X).ran


@needs_monai
def test_monai_function_inferer_and_bundle():
    from monai import bundle, inferers

    image, net = X.repeat(1, 1, 1, 2), Net()

    def work():
        parser = bundle.ConfigParser({"it": {"_target_": "SlidingWindowInferer", "roi_size": 8}})
        return [
            inferers.sliding_window_inference(image, 8, 2, predictor=net, mode="gaussian"),
            inferers.SlidingWindowInfererAdapt(8)(image, net),
            parser.get_parsed_content("it")(image, net),
        ]

    report = reported(work)
    assert report.ran == {"Net in MONAI": {"windows": 9}} and not report.left
    report = reported(inferers.SliceInferer(roi_size=(8, 8)), torch.stack([X, -X], 2), net)
    assert report.ran == {"Net": {"calls": 2}}


@needs_torchscript
@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this build has no oneDNN")
@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
def test_cellpose(monkeypatch, price):
    def forward(net, x):
        net = mkldnn.to_mkldnn(net) if isinstance(net, CPnet) else net
        return tuple(y.numpy() for y in net(torch.from_numpy(x))[:2])

    core = types.ModuleType("cellpose.core")
    core._forward, tiles = forward, np.concatenate([X, -X, 2 * X])
    monkeypatch.setitem(sys.modules, core.__name__, core)
    for net, counts in ((CPnet(), (3, 2)), (CPnet(), (1, 3, 2))):  # One tile repays nothing.
        report = reported(lambda: [core._forward(net, tiles[:n]) for n in counts])  # noqa: B023
        assert report.ran == {"Cellpose": {"tiles": 5}}
    report = reported(lambda: core._forward(Net(), tiles))
    assert not report.ran and "transformer" in dict(report.left)["Cellpose"]
