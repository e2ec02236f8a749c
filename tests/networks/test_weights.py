"""Checkpoints as training tools leave them. The swatch network shows which weights it got."""

import argparse
import collections
import dataclasses
import enum
import pathlib
import pickle
import random

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

from tests import swatches
from tests.swatches import Swatches
from yolo_deploy.errors import InputError
from yolo_deploy.networks.checkpoint import open_checkpoint
from yolo_deploy.networks.weights import load_weights, read_tensors

pytestmark = pytest.mark.slow

OPTIONS = swatches.OPTIONS | {"model": f"{swatches.__file__}:Swatches"}
OLD_FORMAT = {"_use_new_zipfile_serialization": False}


def trained(seed):
    """Unlike a new network in every tensor."""
    torch.manual_seed(seed)
    network = Swatches()
    for tensor in network.state_dict().values():
        if tensor.is_floating_point():
            tensor.copy_(torch.randint(1, 64, tensor.shape) / 16)
    return network


RAW, EMA = trained(0).state_dict(), trained(1).state_dict()
EMA_PARAMETERS = {key: value.detach() for key, value in trained(1).named_parameters()}


def under(prefix, state=RAW):
    return {prefix + key: value for key, value in state.items()}


class AttributeDict(dict):
    """As EasyDict, yacs and mmengine keep their configs."""

    def __init__(self, **items):
        super().__init__(items)
        vars(self).update(items)


class Node:
    """As OmegaConf keeps its config."""

    class Kind(enum.Enum):
        SGD = 1

    def __init__(self, parent=None):
        self.parent, self.kinds = parent, {Node.Kind.SGD: {1, 2}}
        self.children = [] if parent else [Node(self)]


class Schedule(list):
    pass


@dataclasses.dataclass(slots=True)
class Slots:
    rate: float = 0.1


class Tagged(torch.Tensor):
    pass


class Averager:
    def __init__(self):
        self.ema, self.decay = trained(1), 0.99


EXTRAS = {
    "best": np.float64(0.5),
    "history": np.arange(3),
    "loss": torch.tensor(0.5),
    "args": argparse.Namespace(lr=0.1, data=pathlib.Path("voc")),
    "losses": collections.defaultdict(list, train=collections.deque([1.0, 2.0], 5)),
    "version": torch.__version__,
    "cfg": AttributeDict(model=AttributeDict(depth=3), kind=int, make=np.mean),
    "states that are no dict": [Slots(), random.Random(0), np.random.default_rng(0)],
    "hyper_parameters": Node(),
    "optimizer": {"state": {0: {"exp_avg": RAW["head.weight"]}}},
}


@pytest.fixture
def load(tmp_path):
    def call(saved, how=None, **options):
        torch.save(saved, tmp_path / "checkpoint", **how or {})
        return open_checkpoint(tmp_path / "checkpoint", OPTIONS | options).network.state_dict()

    return call


def assert_same(found, wanted):
    torch.testing.assert_close(dict(found), dict(wanted), rtol=0, atol=0)


FORMS = {
    "bare": RAW,
    "any key": {"epoch": 3, "net": RAW},
    "deep": {"run": {"best": [RAW]}, "model": "yolov1"},
    "beside configs": {"state_dict": RAW} | EXTRAS,
    "DataParallel": under("module."),
    "compiled": {key.replace("y.", "y.module."): v for key, v in under("_orig_mod.").items()},
    "Lightning": {"state_dict": under("model._orig_mod.") | {"loss.weight": torch.ones(3)}},
    "AveragedModel": torch.optim.swa_utils.AveragedModel(trained(0)).state_dict(),
    "wrapped layers": {k.replace("y.", "y._checkpoint_wrapped_module."): v for k, v in RAW.items()},
    "figures of the run": RAW | {"best_mAP": torch.tensor(0.5), "images_seen": torch.tensor(640)},
    "thop": RAW
    | {f"{at}total_{n}": torch.zeros(1) for at in ("", "body.") for n in ("ops", "params")},
    "half": {key: value.half() for key, value in RAW.items() if "num_batches" not in key},
    "a dict a part": {name: part.state_dict() for name, part in trained(0).named_children()},
    "whole module": trained(0),
    "the same twice": {"model": RAW, "state_dict": trained(0).state_dict()},
    "beside another network": {"model": RAW, "critic": nn.Linear(2, 2).state_dict()},
}


@pytest.mark.parametrize("form", FORMS)
def test_weights_load_as_people_save_them(load, form):
    assert_same(load(FORMS[form]), RAW)


@pytest.mark.parametrize("form", [form for form in FORMS if form != "whole module"])
def test_the_format_from_before_pytorch_1_6(load, form):
    assert_same(load(FORMS[form], OLD_FORMAT), RAW)


def test_weights_inside_a_config_object(load):
    assert_same(load(AttributeDict(run=argparse.Namespace(weights=RAW))), RAW)


@pytest.mark.skipif(
    not torch.__version__.startswith("2.14."), reason="2.9 and 2.15 append only to plain lists"
)
def test_a_subclass_of_list_beside_the_weights(load):
    assert_same(load({"model": RAW, "steps": Schedule([1, 2])}), RAW)


def test_the_stand_ins_do_not_outlive_the_load(load, tmp_path):
    load(FORMS["beside configs"])
    with pytest.raises(pickle.UnpicklingError):
        torch.load(tmp_path / "checkpoint", weights_only=True)


@pytest.mark.parametrize("key", [None, "model", "best"])
@pytest.mark.parametrize("form", ["bare", "a dict a part", "whole module"])
def test_one_set_under_two_keys_is_under_both(load, form, key):
    assert_same(load({"model": FORMS[form], "best": FORMS[form]}, weights_key=key), RAW)


def test_two_sets_may_share_a_frozen_part(load):
    parts = FORMS["a dict a part"]
    head = {key: value + 1 for key, value in parts["head"].items()}
    found = load({"last": parts, "best": parts | {"head": head}}, weights_key="best")
    assert_same(found, RAW | {f"head.{key}": value for key, value in head.items()})


def test_an_object_with_one_of_a_modules_attributes_is_no_module(load):
    assert_same(load({"model": RAW, "search": argparse.Namespace(_parameters=["lr"])}), RAW)


def test_objects_that_all_refer_to_each_other_are_passed_over(load):
    nodes = [{} for _ in range(30)]
    for node in nodes:
        node.update(enumerate(nodes))
    assert_same(load({"model": RAW, "callbacks": nodes}), RAW)


def test_a_single_number_that_may_have_been_learnt_is_not_passed_over(load):
    with pytest.raises(InputError, match="unused: temperature"):
        load(RAW | {"temperature": torch.tensor(0.5)})


@pytest.mark.parametrize(
    ("saved", "how"),
    [
        (RAW, {"pickle_protocol": 4}),
        (RAW, {"pickle_protocol": 5} | OLD_FORMAT),
        (FORMS["beside configs"], {"pickle_protocol": 3}),
        (FORMS["whole module"], OLD_FORMAT),
        ({"model": RAW, "sample": torch.ones(1).as_subclass(Tagged)}, {}),
    ],
    ids=["protocol 4", "protocol 5", "bytes in protocol 3", "old module", "tensor subclass"],
)
def test_what_pytorch_cannot_read_safely_is_to_be_saved_again(load, saved, how):
    with pytest.raises(InputError, match=r"cannot read without running.*model\.state_dict\(\)"):
        load(saved, how)


def test_safetensors_from_elsewhere(tmp_path):
    safetensors.torch.save_file(under("net."), tmp_path / "w.safetensors")
    assert_same(open_checkpoint(tmp_path / "w.safetensors", OPTIONS).network.state_dict(), RAW)


@pytest.mark.parametrize(
    ("saved", "raw", "averaged", "wanted"),
    [
        ({"model": RAW, "ema": EMA}, "model", "ema", EMA),
        (RAW | under("ema.module.", EMA), ".", "ema", EMA),
        ({"sd": under("net.") | under("ema.module.", EMA)}, "sd.net", "sd.ema", EMA),
        ({"model": RAW, "ema": EMA | {"decay": torch.tensor(0.9)}}, "model", "ema", EMA),
        ({"model": RAW, "averager": Averager()}, "model", "averager.ema", EMA),
        ({"model": RAW, "shadow": EMA_PARAMETERS}, "model", "shadow", RAW | EMA_PARAMETERS),
        ({"w": RAW, "ema": [*EMA_PARAMETERS.values()]}, "w", "ema", RAW | EMA_PARAMETERS),
    ],
)
def test_of_several_sets_the_user_chooses(load, saved, raw, averaged, wanted):
    with pytest.raises(InputError, match=f": {raw}, {averaged}. Choose one with `weights_key`"):
        load(saved)
    assert_same(load(saved, weights_key=raw), RAW)
    assert_same(load(saved, weights_key=averaged), wanted)


def test_a_key_may_stop_short_of_the_weights_or_name_their_wrapper(load):
    saved = {"model": RAW, "ema": {"decay": 0.9, "state": under("module.", EMA)}}
    assert_same(load(saved, weights_key="ema"), EMA)
    assert_same(load(saved, weights_key="ema.state.module"), EMA)
    with pytest.raises(InputError, match=r"nothing under `weights_key='em'`, .* model, ema\.state"):
        load(saved, weights_key="em")


def test_the_chosen_set_is_never_swapped_for_one_that_fits(load):
    with pytest.raises(InputError, match=r"under ema, do not fit.*missing: body"):
        load({"model": RAW, "ema": nn.Linear(2, 2).state_dict()}, weights_key="ema")


def test_a_block_that_repeats_the_last_layers_name_is_no_second_set(tmp_path):
    def network():
        return nn.Sequential(nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)), nn.Linear(2, 2))

    torch.save(wanted := network().state_dict(), tmp_path / "w.pt")
    load_weights(module := network(), read_tensors(tmp_path / "w.pt"), "")
    assert_same(module.state_dict(), wanted)


def test_a_set_with_a_stray_tensor_is_still_offered(load):
    with pytest.raises(InputError, match=r"model, ema\. Choose"):
        load({"model": RAW, "ema": EMA | {"warmup": torch.tensor(0.9)}})


def test_a_wrappers_own_layer_is_not_dropped_unasked(load):
    saved = under("net.") | {"refine.weight": torch.ones(13, 13)}
    with pytest.raises(InputError, match=r"unused: refine\.weight.*`weights_key='net'`"):
        load(saved)
    assert_same(load(saved, weights_key="net"), RAW)


@pytest.mark.parametrize(
    ("saved", "message"),
    [
        ({k: v for k, v in RAW.items() if k != "head.bias"}, r"missing: head\.bias.*`model`"),
        (RAW | {"scale": torch.tensor(2.0)}, "unused: scale"),
        (under("net.", RAW | {"extra.bias": torch.ones(1)}), r"unused: net\.extra\.bias"),
        (RAW | {"head.bias": torch.ones(2)}, r"wrong shape: head\.bias \[2\] for \[13\]"),
        (RAW | {"module.head.bias": torch.ones(13)}, r"head\.bias twice"),
        ({"net": nn.Sequential(nn.Linear(1, 1)).state_dict()}, r"unused: net\.0\.weight"),
        ({"epoch": 3}, "holds no weights"),
    ],
)
def test_a_weight_out_of_place_is_named(load, saved, message):
    with pytest.raises(InputError, match=message):
        load(saved)


@pytest.mark.parametrize("zipped", [True, False])
def test_a_pickle_runs_no_code(load, tmp_path, zipped):
    class Writes:
        def __reduce__(self):
            return open, (str(tmp_path / "written"), "w")

    saved = {"state_dict": RAW, "extra": Writes()}
    assert_same(load(saved, {"_use_new_zipfile_serialization": zipped}), RAW)
    assert not (tmp_path / "written").exists()


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
def test_files_that_are_no_checkpoint_get_no_unsafe_advice(tmp_path):
    torch.jit.save(torch.jit.trace(nn.Linear(1, 1), torch.ones(1)), tmp_path / "script.pt")
    torch.save({"model": RAW} | EXTRAS, tmp_path / "cut.pt")
    (tmp_path / "cut.pt").write_bytes((tmp_path / "cut.pt").read_bytes()[:900])
    (tmp_path / "page.pt").write_text("<html>Not found</html>")
    for name, cause in {"script": "TorchScript", "cut": "truncated", "page": "not a check"}.items():
        with pytest.raises(InputError, match=cause) as raised:
            open_checkpoint(tmp_path / f"{name}.pt", OPTIONS)
        assert "weights_only" not in str(raised.value)
