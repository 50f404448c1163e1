"""`plan` in one process."""

import functools
import re
import threading
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, SequenceParallel

import shardwise as sw
from shardwise._modules import module_state
from shardwise._planner.choice import Choice, read_size
from shardwise._planner.communicators import ALL_PAIRS_BYTES, COMMUNICATOR_BYTES
from shardwise._planner.fit import _fewest
from tests.harness.models import Net
from tests.harness.runs import ONE_TRANSPORT

GIB = 2**30


def stack(width=8192, depth=8):
    with torch.device("meta"):
        blocks = (nn.Sequential(nn.Linear(width, width, False), nn.GELU()) for _ in range(depth))
        return nn.Sequential(*blocks)


def planned(model=None, rows=16, **options):
    model = stack() if model is None else model
    inputs = torch.empty(rows, next(model.parameters()).shape[-1], device="meta")
    return sw.plan(model, **{"ranks": 8, "inputs": inputs, "device": "cuda", **options})


class Attention(nn.Module):
    def __init__(self, keys, values, mask):
        super().__init__()
        self.widths, self.mask = [keys, keys, values], mask
        self.project = nn.Linear(64, 8 * sum(self.widths))
        self.bias = nn.Parameter(torch.empty(8, 1, 1))

    def forward(self, x):
        heads = self.project(x).view(1, len(x), 8, -1).transpose(1, 2).split(self.widths, -1)
        masks = {
            "trained": self.bias.expand(1, 8, 1, len(x)),
            "three dims": torch.ones(1, 1, len(x), dtype=torch.bool),
        }
        mask = masks.get(self.mask)
        return nn.functional.scaled_dot_product_attention(*heads, mask, 0.1, mask is None)


def test_attention_is_fused_where_it_is_on_cuda():
    def found(keys, values, mask=None, device="cuda"):
        inputs = torch.empty(4096, 64, device="meta")
        model = Attention(keys, values, mask)
        facts = sw.plan(model, ranks=2, inputs=inputs, device=device, precision="bf16").to_dict()
        assert facts["left_out"] is None
        return facts["peak_bytes"], facts["time_estimate"]["step_seconds"]

    scores, wide, narrow = 2 * 8 * 4096**2, found(192, 192), found(128, 128)
    for between in (found(192, 128), found(128, 192)):
        assert narrow[0] < between[0] < wide[0] < scores and narrow[1] < between[1] < wide[1]
    assert found(192, 192, "three dims")[0] == pytest.approx(wide[0], rel=0.02)
    assert scores < found(192, 192, "trained")[0] < wide[0] + scores  # The mask's own gradient.
    assert found(192, 128, device="cpu")[0] > 3 * scores < found(192, 127)[0]


def test_sizes_that_follow_from_the_model(monkeypatch):
    found = planned(precision="bf16").to_dict()
    block = 8192 * 8192
    assert found["parts"]["shards"] == 8 * block * 4 // 8
    assert found["parts"]["optimizer_state"] == 2 * found["parts"]["shards"] + 4
    assert sum(found["parts"].values()) == found["peak_bytes"]
    # The last two blocks are still gathered in backward, and the first is not needed again.
    assert found["wire_bytes"] == {
        "gathers": 13 * block * 2 * 7 // 8,
        "reduces": 8 * block * 4 * 7 // 8,
    }
    assert [each["gathered_bytes"] for each in found["units"]] == [2 * block] * 8
    offloaded = planned(precision="bf16", offload=True)
    assert offloaded.parts["shards"] == 0
    assert offloaded.to_dict()["host_bytes"] == pytest.approx(4 * found["parts"]["shards"])
    monkeypatch.setenv("SHARDWISE_TRANSPORT", "all-to-all")
    for ranks, itemsize in ((8, 2), (16, 4)):  # Beyond 8 ranks, it reduce-scatters in fp32 too.
        sent = planned(precision="bf16", ranks=ranks).to_dict()["wire_bytes"]["reduces"]
        assert sent == 8 * block * itemsize * (ranks - 1) // ranks


@settings(max_examples=12)
@given(st.integers(1, 9), st.integers(1, 3), st.integers(1, 40), st.booleans(), st.booleans())
def test_any_mesh_adds_up_and_leaves_the_model_as_it_was(
    shard, replicate, width, reshard, recompute
):
    model, numbers = stack(width, 3).to_empty(device="cpu").eval(), torch.get_rng_state()
    before = [(each, each.data_ptr()) for each in model.parameters()]
    options = {"reshard_after_forward": reshard, "recompute": recompute}
    found = planned(model, ranks=shard * replicate, mesh=(replicate, shard), **options)
    assert min(found.parts.values()) >= 0 and sum(found.parts.values()) == found.peak_bytes
    assert found.peak_bytes >= 4 * 3 * width * width * 4 / shard
    assert all(p is old and p.data_ptr() == at for p, (old, at) in zip(model.parameters(), before))  # noqa: B905
    assert not model.training and torch.equal(torch.get_rng_state(), numbers)
    assert "<svg" in found.to_html()


def test_optimizers():
    model, shards = stack(), planned().parts["shards"]
    with torch.device("meta"):  # Also with that as the default device.
        states = [
            planned(model, optimizer=each).parts["optimizer_state"] / shards
            for each in (
                torch.optim.SGD,
                functools.partial(torch.optim.SGD, momentum=0.9),
                torch.optim.AdamW(model[:2].parameters()),
                torch.optim.AdamW,
            )
        ]
    assert states[:3] == pytest.approx([0, 1, 0.5], abs=1e-3)
    assert (
        planned(stack(depth=40), optimizer=torch.optim.AdamW).to_dict()["peak_at"].endswith("step")
    )


def test_the_time_follows_the_speeds():
    def time(**speeds):
        cluster = {"tflops": 100, "memory_gbps": 1e9, "latency_us": 1e-6, **speeds}
        return planned(rows=4096, precision="bf16", cluster=cluster).to_dict()["time_estimate"]

    fast, slow = time(link_gbps=1e9), time(link_gbps=0.1)
    assert fast["step_seconds"] == pytest.approx(23 * 2 * 4096 * 8192**2 / 100e12, rel=1e-3)
    assert fast["exposed_seconds"] < 1e-6
    sent = sum(planned(precision="bf16").to_dict()["wire_bytes"].values())
    assert slow["step_seconds"] == pytest.approx(sent / 0.1e9, rel=0.01)
    assert slow["step_seconds"] == pytest.approx(
        slow["exposed_seconds"] + fast["step_seconds"], rel=1e-3
    )


class Wide(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = stack(256, 4), nn.Linear(256, 200_000, device="meta")

    def forward(self, x):
        return self.head(self.body(x))


def test_advice():
    def advice(*args, **options):
        return " ".join(planned(*args, precision="bf16", **options).to_dict()["advice"])

    assert advice(stack(depth=64)) == ""
    assert "root unit (Sequential) is oversized" in advice(units=lambda module: False)
    assert "mostly head.weight" in advice(Wide())
    assert "The logits" in advice(Wide(), rows=8192)
    assert "recompute=True" in advice(rows=200_000)
    assert "reshard_after_forward=True" in advice(reshard_after_forward=False)
    assert "0.0.weight, of shape [600, 600], is padded to 1.7" in advice(stack(600), ranks=512)


def test_the_size_that_is_advised_makes_smaller_units():
    with torch.device("meta"):
        model = nn.ModuleList(nn.Linear(64, 64) for _ in range(40))
    whole = sw.plan(model, ranks=8, units=10**9).to_dict()
    count = int(re.search(r"units=([\d_]+)", whole["advice"][0])[1])
    units = sw.plan(model, ranks=8, units=count).to_dict()["units"]
    assert max(each["parameters"] for each in units) <= whole["parameters"] / 4


def test_fit_takes_the_fastest_that_fits_and_its_call_says_so():
    def fit(size, rows=16, **options):
        found = planned(rows=rows, precision="bf16", fit=size, **options)
        return found, found.to_dict()["fit"]

    slow = {"link_gbps": 1}
    assert "mesh=shardwise.mesh(replicate=" in fit("80GB", microbatches=1, cluster=slow)[1]["call"]
    found, answer = fit("11GiB", rows=32768, loss=torch.sum)
    assert "recompute=" in answer["call"] and answer["call"].endswith('precision="bf16")')
    margins = ("allocator_bytes", "runtime_bytes", "communicator_bytes")
    assert found.peak_bytes <= 11 * GIB - sum(answer[each] for each in margins)
    found, answer = fit("2GiB", device="cpu", ranks=2, cluster="h100")
    assert not answer["fits"] and "Nothing fits" in str(found)
    fewest = answer["fewest_ranks"]
    assert fit("2GiB", device="cpu", ranks=fewest)[1]["fits"]
    assert not fit("2GiB", device="cpu", ranks=fewest - 1)[1]["fits"]
    assert "Nor would any number" in str(fit("100MB")[0])


@pytest.mark.parametrize(
    ("options", "axes"),
    [
        ({"ranks": 1}, []),
        ({"ranks": 512}, ["shard"]),
        ({"reshard_after_forward": 8}, ["shard"]),
        ({"reshard_after_forward": False}, ["shard"]),
        ({"mesh": (8, 1)}, ["replicate"]),
        (
            {
                "ranks": 16,
                "mesh": (2, 4, 2),
                "reshard_after_forward": 2,
                "tensor_plan": {"0.0": ColwiseParallel(output_layouts=Replicate())},
            },
            ["shard", "replicate", "tensor", "neighbours"],
        ),
    ],
    ids=range(6),
)
def test_a_communicator_for_each_group_of_several_ranks(options, axes):
    found = planned(stack(64, 2), precision="bf16", **options)
    facts, size = found.to_dict()["communicators"], len(axes) * COMMUNICATOR_BYTES
    assert facts == {"count": len(axes), "axes": axes, "all_pairs": False, "estimated_bytes": size}
    for text in (str(found), found.to_html()):
        assert (f"{len(axes)} communicator" in " ".join(text.split())) == bool(axes)


def test_an_all_to_all_takes_more_where_it_is_used(monkeypatch):
    def facts(**options):
        return planned(stack(64, 2), **options).to_dict()["communicators"]

    monkeypatch.setenv("SHARDWISE_TRANSPORT", "all-to-all")
    assert facts(precision="bf16")["estimated_bytes"] == COMMUNICATOR_BYTES + ALL_PAIRS_BYTES
    assert not facts()["all_pairs"] and not facts(precision="bf16", ranks=16)["all_pairs"]
    assert facts(device="cpu") is None


def test_fit_leaves_room_for_the_communicators():
    def fit(**options):
        return planned(stack(64, 2), fit="4.5GB", **options).to_dict()["fit"]

    # The tensors are tiny. Beside the other margins there is room for one communicator, not two.
    one, two = fit(mesh=(1, 8)), fit(mesh=(2, 4))
    assert one["fits"] and one["communicator_bytes"] == COMMUNICATOR_BYTES
    assert not two["fits"] and two["communicator_bytes"] == 2 * COMMUNICATOR_BYTES


def test_fit_looks_as_far_as_it_says():
    def fit(model, size, **options):
        return planned(model, fit=size, device="cpu", **options).to_dict()["fit"]

    assert fit(stack(2**14, 24), "40GB", mesh={"replicate": 8})["fewest_ranks"] == 4
    assert fit(stack(64, 3), "4MB", ranks=2**14)["fits"]  # Only with less padding.
    shrinking = SimpleNamespace(outcome=lambda choice: SimpleNamespace(needed=1e9 / choice.shard))
    assert _fewest(shrinking, Choice(1, 8, 1, False, 0, False), 1e5) == Choice(
        1, 10_000, 1, False, 0, False
    )


def test_the_call_keeps_the_other_options():
    model = stack(64, 3)
    options = {"ignore": model[0][0].weight, "units": {nn.Linear}, "compile": {"dynamic": False}}
    call = planned(model, fit="8GB", **options).to_dict()["fit"]["call"]
    assert call.endswith("""units=["Linear"], ignore=ignore, compile={'dynamic': False})""")


@pytest.mark.ranks(2, **ONE_TRANSPORT)
def test_the_call_can_be_pasted():
    def pasted(**options):
        """The model that the call shards, its output, and how many forwards of blocks ran."""
        model, forwards = stack(16, 4).to_empty(device="cpu"), []
        call = planned(model, ranks=2, fit="8GB", **options).to_dict()["fit"]["call"]
        eval(call, {"shardwise": sw, "torch": torch, "model": model})
        for block in model:
            block[0].register_forward_pre_hook(lambda *_: forwards.append(None))
        output = model(torch.ones(2, 16))
        output.sum().backward()
        return model, output, len(forwards)

    precision = sw.Precision(torch.bfloat16, torch.float32)
    model, output, forwards = pasted(mesh=(1, 2), precision=precision, recompute=0.5)
    assert model[0][0].weight.to_local().shape == (8, 16)
    assert output.dtype == torch.bfloat16 and forwards == 4 + 2
    assert len(module_state.units_under(model)) == 4

    model, output, forwards = pasted(mesh=(2, 1), units=10**6)
    assert model[0][0].weight.to_local().shape == (16, 16)
    assert output.dtype == torch.float32 and forwards == 4
    assert len(module_state.units_under(model)) == 1


class Routed(Net):
    def forward(self, x):
        x = super().forward(x)
        return x[x > 0]


def test_a_forward_that_depends_on_data_gives_what_can_be_known():
    found, whole = planned(Routed(), rows=5), planned(Net(), rows=5)
    assert "depends on its data (in forward, test_plan.py" in found.to_dict()["left_out"]
    assert found.parts["activations"] == 0 and found.parts["shards"] == whole.parts["shards"]
    assert found.to_dict()["time_estimate"] is None and "at least" in str(found)
    assert "No example inputs" in sw.plan(Net(), ranks=2).to_html()


class Positions(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4, device="meta")
        self.tables = [torch.zeros(4, device="meta")]

    def forward(self, x):
        places = torch.arange(len(x))
        places += 1
        assert places[0] == 1
        distances = places[:, None] - places[None, :]
        return distances.float() @ (self.layer(x) + self.tables[0])


def test_what_does_not_come_from_the_weights_is_counted_and_not_allocated():
    assert planned(Positions(), rows=2**20).parts["activations"] >= 12 * 2**40


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"ranks": 0}, "ranks=0 is impossible"),
        ({"mesh": {"replicate": 3}}, "does not fit 8 ranks"),
        ({"mesh": {"dp": 8}}, "is not understood"),
        ({"mesh": {"tensor": 2}}, "need each other"),
        ({"mesh": {"tensor": 2}, "tensor_plan": {"0": SequenceParallel()}}, "cannot be planned"),
        ({"reshard_after_forward": 3}, "divides the 8"),
        ({"device": "tpu"}, "'cpu' or 'cuda'"),
        ({"cluster": {"link_gbps": 0}}, "link_gbps=0 is impossible"),
        ({"cluster": "h10"}, "Use one of a100"),
        ({"inputs": torch.ones(2, 3)}, "fails on the example inputs"),
        ({"optimizer": torch.optim.LBFGS}, "optimizer cannot be traced"),
        ({"optimizer": lambda _: torch.optim.AdamW(stack().parameters())}, "other parameters"),
        ({"loss": lambda _: 1.0}, "the loss is a float"),
        ({"fit": "80"}, "with its unit"),
    ],
    ids=range(14),
)
def test_bad_input(options, text):
    with pytest.raises(ValueError, match=text):
        planned(stack(64, 2), **options)


def test_a_model_that_cannot_be_copied():
    model = stack(64, 2)
    model.lock = threading.Lock()
    with pytest.raises(ValueError, match=r"deepcopy fails .*lock"):
        planned(model)


@pytest.mark.ranks(2, **ONE_TRANSPORT)
def test_measurements_cannot_be_nested():
    model = sw.shard(Net())
    with sw.memory(model), pytest.raises(RuntimeError, match="nested"), sw.memory(model):
        pass


def test_sizes_as_people_type_them():
    assert {
        read_size(each) for each in ("80GB", " 80 gb ", "80g", "0.08T", "80e9", 80 * 10**9)
    } == {80e9}
    assert {read_size(each) for each in ("80 GiB", "80Gi", "81920MiB")} == {80 * GIB}
