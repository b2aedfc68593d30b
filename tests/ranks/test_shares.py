"""What each rank holds and reads, without starting any."""

import itertools
import math
import os
from dataclasses import replace

import pytest
import torch

from bench.checkpoint import write_checkpoint
from bench.shapes import SHAPES
from monoserve import LLM
from monoserve.core.errors import StartupError
from monoserve.core.flags import make_settings
from monoserve.device.memory import Arena
from monoserve.device.offload import Offload
from monoserve.device.streams import Streams
from monoserve.models import shards
from monoserve.models.matching import match_stored, match_tensors
from monoserve.models.quantization import choose_quantization
from monoserve.models.registry import build_model, read_config
from monoserve.models.share import WHOLE, divide
from monoserve.models.weights import Weights
from tests.checkpoints import USUAL, make_checkpoint
from tests.four_bit import FORMS, make_packable, pack_checkpoint
from tests.quantized import FORMATS, quantize_checkpoint, read_all
from tests.ranks.sizes import sizes
from tests.test_gpt_oss import in_mxfp4

WIDE = {"hidden_size": 256, "head_dim": 128, "intermediate_size": 640, "num_hidden_layers": 1}


def shares_of(folder, divided, flag=None, **others):
    config, settings = read_config(folder, {}), make_settings(sizes(divided) | others)
    first = divide(config, settings.parallel, choose_quantization(config.quantization, flag, None), 16)
    return [replace(first, rank=rank) for rank in range(first.num_ranks)]


def read_share(folder, share, flag=None, is_pushed=False):
    config, device = read_config(folder, {}), torch.device("cpu")
    quantization = choose_quantization(config.quantization, flag, None)
    weights = Weights(config, Arena(device), Offload(device, 0), torch.float32, quantization, torch.float32)
    build_model(config, weights, share)
    if is_pushed:
        for name, given in match_tensors(weights, read_all(folder).items()):
            weights.by_name[name].fill(given)
        return weights
    places = match_stored(weights, shards.index_shards(sorted(folder.glob("*.safetensors"))), whole=True)
    streams = Streams.on(device)
    shards.read_into([(at, weights.by_name[name]) for name, at in places.items()], streams.copy)
    streams.close()
    return weights


def assert_divided(folder, divided, flag=None):
    """The ranks' parts, from files and from memory, are the whole model's, in its formats and with its checksums."""
    whole = read_share(folder, WHOLE, flag)
    ranks = [read_share(folder, share, flag, is_pushed=share.rank == 1) for share in shares_of(folder, divided, flag)]
    for name, weight in whole.by_name.items():
        values, sums = weight.matrix.dequantize(), {}
        covered = torch.zeros(values.shape, dtype=torch.bool)
        for part in (each.by_name[name] for each in ranks if name in each.held):
            assert part.matrix.format == weight.matrix.format, name
            sums |= part.checksums(torch.float32)
            for region in part.regions():
                assert torch.equal(part.place_of(region).dequantize(), values[region]), name
                covered[region] = True
        assert covered.all() and [sum(sums.values()) % 2**64] == [*weight.checksums(torch.float32).values()], name
    return whole, ranks


@pytest.mark.parametrize("architecture", ["Qwen2", "Qwen3", "Mistral", *USUAL])
def test_every_family(tmp_path, architecture):
    folder = make_checkpoint(tmp_path, architecture, linear_num_value_heads=4, intermediate_size=96)
    assert_divided(folder, "tp2 pp2")
    if read_config(folder, {}).mixture:
        assert_divided(folder, "tp4 ep")


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    return make_packable(tmp_path_factory.mktemp("wide") / "plain", **WIDE)


@pytest.mark.parametrize("form", [*FORMS, *FORMATS, "rounded"])
def test_every_encoding(wide, form, with_packed, with_fp8, monkeypatch):
    monkeypatch.setattr(shards, "_PIECE", 2**14)  # so that a rank's slice is read in several pieces
    make = pack_checkpoint if form in FORMS else quantize_checkpoint
    whole, _ = assert_divided(wide, "tp2", "fp8") if form == "rounded" else assert_divided(make(wide, form)[0], "tp2")
    assert whole.by_name["model.layers.0.mlp.down_proj.weight"].matrix.format.name != "dense"


def test_experts_in_the_layout_of_gpt_oss(tmp_path, with_packed):
    folder, _ = in_mxfp4(make_checkpoint(tmp_path / "floats", "GptOss", intermediate_size=160), seed=0)
    assert_divided(folder, "tp2")


def test_a_slice_that_cuts_a_group_is_held_dense(tmp_path, with_packed):
    folder, exact = pack_checkpoint(make_packable(tmp_path / "plain", intermediate_size=256), "gptq")
    name, second = "model.layers.0.self_attn.o_proj.weight", shares_of(folder, "tp2")[1]
    assert torch.equal(read_share(folder, second).by_name[name].values, read_all(exact)[name][:, 64:])


def test_a_rank_reads_only_the_rows_of_its_slices(tiny, monkeypatch):
    counts, preadv = [], os.preadv
    monkeypatch.setattr(os, "preadv", lambda *given: counts.append(preadv(*given)) or counts[-1])
    weights = read_share(tiny, shares_of(tiny, "tp2 pp2")[1])
    assert sum(counts) == sum(4 * len(each.values) * math.prod(each.shape[1:]) for each in weights.held.values())
    assert not any(name.startswith(("model.layers.1", "lm_head")) for name in weights.held)


def test_a_checksum_sees_one_value_and_a_swap(tiny):
    weight = read_share(tiny, WHOLE).by_name["model.layers.0.mlp.down_proj.weight"]
    values, seen = weight.values, [weight.checksums(torch.float32)]
    for change in (
        lambda: values[3, 5].neg_(),
        lambda: values.copy_(values.roll(1, 0)),
        lambda: values.copy_(values.roll(2, 1)),
    ):
        change()
        seen.append(weight.checksums(torch.float32))
    assert all(one != other for one, other in itertools.combinations(seen, 2))


@pytest.mark.parametrize(
    ("shape", "divided", "others", "message"),
    [
        ("qwen2.5-7b", "tp8", {}, "28 attention heads cannot be divided evenly. The sizes that fit are 1, 2, 4, 28$"),
        ("qwen2.5-7b", "tp7", {}, "4 KV heads can be neither divided nor copied"),
        ("qwen3.5-35b-a3b-fp8", "tp8", {}, "MLP of 512 has too few parts of 128. The sizes that fit are 1, 2, 4$"),
        ("qwen3-8b", "tp8 dcp2", {}, "8 KV heads for --tensor-parallel-size 8.* The sizes that fit are 1$"),
        ("qwen3-30b-a3b", "tp16 dcp8", {}, "The sizes that fit are 1, 2, 4$"),
        ("qwen3-8b", "pp37", {}, "it has 36 layers. The sizes that fit are 1 to 36"),
        ("qwen3-8b", "pp2", {"pipeline_layer_partition": "20,20"}, "36 layers among 2 stages, as 19,17 does"),
        ("qwen3-8b", "tp2", {"nnodes": 3}, "--nnodes 3 does not divide the 2 ranks"),
        ("qwen3-8b", "tp2", {"nnodes": 2, "node_rank": 2}, "--node-rank 2 must be below"),
        ("qwen3-8b", "tp2", {"nnodes": 2, "node_rank": 1}, "run `monoserve serve`"),
        ("qwen3-8b", "tp2", {"headless": True}, "--headless is for"),
        ("qwen3-8b", "tp2", {"distributed_executor_backend": "external_launcher"}, "each process has one GPU"),
    ],
)
def test_sizes_that_do_not_fit_are_refused(tmp_path, shape, divided, others, message):
    write_checkpoint(tmp_path, SHAPES[shape], weights=False)
    with pytest.raises(StartupError, match=message):
        LLM(tmp_path, device="cpu", **sizes(divided), **others)


def test_stages(tmp_path, monkeypatch):
    gemma = make_checkpoint(tmp_path / "gemma", "Gemma4Text")
    assert shares_of(gemma, "pp3")[0].cuts == (1, 2)
    with pytest.raises(
        StartupError, match=r"those from 2 on share KV and stay together\. The sizes that fit are 1 to 3"
    ):
        shares_of(gemma, "pp4")
    given = shares_of(make_checkpoint(tmp_path / "llama", num_hidden_layers=5), "pp2", pipeline_layer_partition="1,4")
    assert [share.layers(5) for share in given] == [range(1), range(1, 5)]
