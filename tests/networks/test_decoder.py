"""Attaching the user's decode function, and the errors for one that is wrong."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

from tests import anchors
from tests.anchors import NAMES, decode, probed, rows_by_loops
from yolo_deploy import InputError
from yolo_deploy.networks.decoder import with_decoder
from yolo_deploy.spec.dialects import read_dialect, to_toml

PLANES = np.random.default_rng(0).random((3, 3, 32, 48), np.float32)


class Head(nn.Module):
    def forward(self, output):
        return decode(output)


@pytest.mark.parametrize("function", [decode, Head(), f"{anchors.__file__}:decode"])
def test_the_rows_are_those_of_plain_loops(function):
    bare = probed()
    decoded, raw = with_decoder(bare, function), bare.run(PLANES)
    wanted = [rows_by_loops(output.reshape(bare.shape)).ravel() for output in raw]
    np.testing.assert_allclose(decoded.run(PLANES), wanted, atol=1e-5)
    np.testing.assert_allclose(decoded.decode_rows(raw), wanted, atol=1e-5)
    np.testing.assert_array_equal(raw, bare.run(PLANES))  # though the function works in place


def test_the_dialect_gives_only_the_preprocessing_and_the_rules_of_nms():
    spec = with_decoder(probed(dialect="holocron"), decode).spec()
    dialect = spec.dialect
    assert (dialect.mean[0], dialect.nms_scope, dialect.iou) == (0.485, "all", 0.7)
    assert (dialect.min_box_conf, dialect.box_activation) == (None, "none")
    assert (spec.candidate_count, spec.output_width) == (48, 288)
    assert str(spec) == "dialect holocron, 48x32 px, 48 boxes from a decode function, 3 classes"


def test_the_dialect_can_come_later():
    decoded = with_decoder(probed(dialect=None), decode)
    assert decoded.known is None
    known = read_dialect("aladdinpersson")._replace(names=NAMES)
    assert replace(decoded, known=known).spec() == with_decoder(probed(), decode).spec()


def test_its_dialect_file_reads_back_and_needs_the_function(tmp_path):
    spec = with_decoder(probed(dialect="nsoul97"), decode).spec()
    (path := tmp_path / "nsoul97.toml").write_text(to_toml(spec))
    network = probed(dialect=path, imgsz=None, names=None)
    assert with_decoder(network, decode).spec() == spec
    with pytest.raises(InputError, match="Name that function with `decode="):
        network.spec()


def then(change):
    return lambda output: change(*decode(output))


def only_confident(boxes, scores, ids):
    kept = scores[0] > 0.2
    return boxes[:, kept], scores[:, kept], ids[:, kept]


MISTAKES = {
    r"three PyTorch tensors.*returns a tensor \[1, 48, 4\]\.": then(lambda b, s, c: b),
    r"returns a tensor \[1, 4, 48\], a": then(lambda b, s, c: (b.mT, s, c)),
    r"returns a tensor \[48, 4\], a": then(lambda b, s, c: (b[0], s[0], c[0])),
    r"For N = 3, it returns a tensor \[1, 48": then(lambda b, s, c: (b[:1], s[:1], c[:1])),
    "returns ndarray": then(lambda b, s, c: (b.numpy(), s, c)),
    r"not fractions.*48x32": then(lambda b, s, c: (b * 48, s, c)),
    "class id 0.*in that order": then(lambda b, s, c: (b, c, s)),
    "class id -1": then(lambda b, s, c: (b, s, c - 1)),
    "ids up to 3, and there are 3 class names": then(lambda b, s, c: (b, s, c + 1)),
    "other boxes in a batch": then(lambda b, s, c: (b, s / s.max(), c)),
    "another number of boxes": then(only_confident),
    r"fails on.*\[1, 16, 4, 6\].*test_decoder.py, line": lambda output: output.view(5, 7),
    r"cannot be traced.*numpy.*line": then(lambda b, s, c: (b, torch.tensor(s.numpy()), c)),
    "cannot be traced.*data-dependent": then(lambda b, s, c: (b, s if s.max() > 0 else -s, c)),
    "cannot be traced.*batch of any size": then(lambda b, s, c: (torch.stack(list(b)), s, c)),
    "4800 boxes.*at most 4096": then(lambda *all: [x.repeat_interleave(100, 1) for x in all]),
    "takes a function or FILE.py:NAME, not int": 3,
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_named(message, capfd):
    with pytest.raises(InputError, match=message) as error:
        with_decoder(probed(), MISTAKES[message])
    assert len(str(error.value)) < 700
    assert capfd.readouterr() == ("", "")


def test_three_classes_do_not_get_the_names_of_voc():
    with pytest.raises(InputError, match=r"ids up to 2.*VOC's 20.*`names`"):
        with_decoder(probed(names=None), decode)
