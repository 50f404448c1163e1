"""One rank reads alone, as it could under DDP, wherever the others are."""

import copy
import gc
import io
import os
import time

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

import shardwise as sw
from shardwise import fsdp
from shardwise._eager import saving
from tests.harness.models import Net, llama, runtime_of
from tests.harness.oracle import assert_same, built, mesh, rank, ranks

pytestmark = pytest.mark.ranks(3, transports=("p2p",))

READS = [
    lambda p: p.norm().item(),
    lambda p: p.detach().cpu().numpy().tolist(),
    lambda p: torch.histc(p.detach().float().cpu(), 4).tolist(),
    lambda p: p.data.abs().mul_(2).max().item(),
    lambda p: (p.pow(2).mean() + p.std()).item(),
    lambda p: p.detach().reshape(-1)[:2].tolist(),
    lambda p: torch.nn.utils.get_total_norm([p, p]).item(),
]


def mean_step(plain):
    for each in range(ranks()):
        (plain(torch.full((3, 6), each + 1.0)).square().mean() / ranks()).backward()


def own_step(model):
    model(torch.full((3, 6), rank() + 1.0)).square().mean().backward()


def assert_reads(actual, expected, reads=READS):
    for read in reads:
        assert_same(torch.tensor(read(actual)), torch.tensor(read(expected)))


def pair(**options):
    plain, model = built(Net), sw.shard(built(Net), **options)
    return plain, model, [torch.optim.SGD(e.parameters(), 0.1, 0.9) for e in (plain, model)]


@pytest.mark.parametrize("reader", [0, -1])
@pytest.mark.parametrize("lagging", ["nobody", "the reader", "the others"])
def test_reading_at_each_point_of_a_step_while_the_others_go_on(reader, lagging):
    plain, model, optimizers = pair()
    reads = rank() == reader % ranks()

    def look():
        time.sleep(0.05 * (lagging == ("the reader" if reads else "the others")))
        for own, other in zip(model.head.parameters(), plain.head.parameters(), strict=True):
            if reads:
                assert_reads(own, other)
            if reads and other.grad is not None:
                assert_reads(own.grad, other.grad)

    for _ in range(2):
        look()
        mean_step(plain), own_step(model), look()
        [torch.nn.utils.clip_grad_norm_(each.parameters(), 0.1) for each in (plain, model)], look()
        [each.step() for each in optimizers], look()
        [each.zero_grad() for each in optimizers]
    assert_same(model(torch.ones(6)), plain(torch.ones(6)))


@pytest.mark.ranks(4, exact=True, transports=("p2p",))
@pytest.mark.parametrize("case", ["replicas", "tensor", "offload"])
def test_on_every_mesh_while_the_others_sit_in_a_barrier(case, tmp_path):
    options = {
        "replicas": lambda: {"mesh": mesh(2, 2, 1)},
        "tensor": lambda: {"mesh": mesh(1, 2, 2), "tensor_plan": "auto"},
        "offload": lambda: {"offload": True},
    }[case]()
    model = sw.shard(built(llama), **options)
    if rank() == 3:
        torch.save(model.state_dict(), tmp_path / "weights")
        state = torch.load(tmp_path / "weights")
        assert {type(each) for each in state.values()} == {torch.Tensor}
        assert_same(state, {k: v.cpu() for k, v in built(llama).state_dict().items()})
    dist.barrier()


@pytest.mark.parametrize("savers", ["one", "all"])
def test_files_hold_full_tensors_with_their_ties(savers, tmp_path):
    def tied():
        model = Net()
        model.blocks[1].up.weight = model.blocks[0].up.weight
        return model

    plain, model = built(tied), sw.shard(built(tied))
    optimizers = [torch.optim.AdamW(each.parameters()) for each in (plain, model)]
    mean_step(plain), own_step(model), [each.step() for each in optimizers]
    expected = {key: each.cpu() for key, each in plain.state_dict().items()}
    if savers == "all" or rank() == 1:
        torch.save(
            {"model": model.state_dict(), "optimizer": optimizers[1].state_dict()},
            file := io.BytesIO(),
        )
        saved = torch.load(io.BytesIO(file.getvalue()))
        assert_same(dict(saved["model"]), expected)
        assert saved["model"]["blocks.1.up.weight"].is_set_to(saved["model"]["blocks.0.up.weight"])
        assert_same(
            saved["optimizer"]["state"][1]["exp_avg"],
            optimizers[0].state_dict()["state"][1]["exp_avg"].cpu(),
        )
        path = tmp_path / f"{rank()}.safetensors"
        halves = {key: each.to("cpu", torch.float64) for key, each in model.state_dict().items()}
        safetensors.torch.save_file(halves, path)
        assert_same(safetensors.torch.load_file(path), {k: v.double() for k, v in expected.items()})
        safetensors.torch.save_model(model, path)
        assert len(safetensors.torch.load_file(path)) == len(expected) - 1
    own_step(model)


def test_fully_shard_keeps_torchs_meaning_and_a_shallow_copy_stays_a_shard():
    assert isinstance(copy.copy(sw.shard(Net()).head.weight), DTensor)
    model = fsdp.fully_shard(Net())
    if rank() == 0:
        torch.save(model.state_dict(), file := io.BytesIO())
        assert type(torch.load(io.BytesIO(file.getvalue()))["head.weight"]) is DTensor


def test_a_save_that_would_not_fit_is_refused():
    model, before = sw.shard(Net()), saving._host_memory
    saving._host_memory = lambda: (10**9, 10**11)
    try:
        with pytest.raises(MemoryError, match=r"shardwise\.save or shardwise\.export"):
            torch.save(model.state_dict(), io.BytesIO())
    finally:
        saving._host_memory = before


def test_a_hook_that_only_one_rank_has_reads_the_mean_of_each_backward():
    plain, model, _ = pair()
    seen, totals = [], []
    if rank() == 1:
        model.head.weight.register_hook(lambda grad: seen.append([read(grad) for read in READS]))
        model.head.bias.register_post_accumulate_grad_hook(
            lambda p: totals.append(p.grad.abs().max().item())
        )
    own_step(model), own_step(model), mean_step(plain)
    if rank() == 1:
        for values in seen:
            for value, read in zip(values, READS, strict=True):
                assert_same(torch.tensor(value), torch.tensor(read(plain.head.weight.grad)))
        most = plain.head.bias.grad.abs().max()
        assert len(seen) == 2 and torch.allclose(torch.tensor(totals), most * torch.tensor([1, 2]))
    assert_same(model.head.weight.grad, plain.head.weight.grad * 2)


def test_a_gradient_that_is_not_reduced_yet():
    plain, model, _ = pair()
    with sw.no_sync(model):
        own_step(model), mean_step(plain)
    if rank() == 0:
        assert_same(model.head.weight.grad.full_tensor(), plain.head.weight.grad)
    own_step(model)


def test_an_average_that_all_ranks_keep():
    plain, model, optimizers = pair()
    averages = [each.head.weight.detach().clone() for each in (plain, model)]
    for _ in range(3):
        mean_step(plain), own_step(model), [each.step() for each in optimizers]
        for average, each in zip(averages, (plain, model), strict=True):
            average.sub_(0.3 * (average - each.head.weight.detach()))
    own_step(model)
    if rank() == 0:
        assert_reads(averages[1], averages[0])
    dist.barrier()


@pytest.mark.parametrize("source", ["gradient", "state"])
def test_a_copy_of_one_ranks_own_is_refused_once_its_source_has_changed(source, tmp_path):
    _, model, (_, optimizer) = pair()
    own_step(model), optimizer.step()
    weight = model.head.weight
    tensor = {
        "gradient": weight.grad,
        "state": optimizer.state[weight]["momentum_buffer"],
    }
    kept = tensor[source].detach().clone() if rank() == 0 else None
    own_step(model), optimizer.step()
    if rank() == 0:
        with pytest.raises(RuntimeError, match=r"reads a sharded tensor alone.*full_tensor"):
            (tmp_path / "old").write_text("An earlier save")
            torch.save({"kept": [kept]}, tmp_path / "old")
        assert (tmp_path / "old").read_text() == "An earlier save"
    own_step(model)


def test_ranks_that_read_different_weights():
    plain, model, _ = pair()
    own, expected = (list(each.parameters())[rank() + 1] for each in (model, plain))
    norm = own.norm()
    assert_same(norm.item(), expected.norm().item())
    model(torch.ones(6))
    with pytest.raises(RuntimeError, match=r"computed with .* alone"):
        norm.backward()


def test_the_others_have_dropped_the_model():
    plain, model = built(Net), sw.shard(built(Net))
    if rank() == 0:
        time.sleep(0.7)
        assert_reads(model.head.weight, plain.head.weight)
    del model
    gc.collect()
    dist.barrier()


def test_the_others_wait_for_a_file(tmp_path):
    plain, model, _ = pair()
    runtime_of(model).comm.watchdog.timeout = 8
    if rank() == 0:
        assert_reads(model.head.weight.detach(), plain.head.weight)
        (tmp_path / "done").touch()
    while not (tmp_path / "done").exists():
        time.sleep(0.02)


@pytest.mark.parametrize("others", ["go on", "are in a barrier", "step"])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_calling_the_model_alone_without_gradients(others, mode):
    plain, model, optimizers = pair()
    mean_step(plain), own_step(model)
    if rank() == 1:
        with mode():
            for size in (1, 2):
                assert_same(model(torch.ones(size, 6)), plain(torch.ones(size, 6)))
    if others == "are in a barrier":
        dist.barrier()
    elif others == "step":
        [each.step() for each in optimizers]
    mean_step(plain), own_step(model)
    assert_same(model.head.weight.grad, plain.head.weight.grad)


@pytest.mark.parametrize("options", [{"precision": "bf16"}, {"offload": True}])
def test_generating_alone_gives_what_all_ranks_get_together(options):
    model = sw.shard(built(llama), recompute=True, **options).eval()
    settings = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    tokens = torch.arange(4, device=runtime_of(model).comm.device)[None]
    together = model.generate(tokens, **settings)
    if rank() == 0:
        assert torch.equal(
            *(torch.stack(e.logits) for e in (model.generate(tokens, **settings), together))
        )
    model(tokens)


@pytest.mark.parametrize("how", ["data", "in place"])
def test_a_call_alone_that_edits_a_weight_is_refused(how):
    def edit(layer, _):
        (layer.weight.data if how == "data" else layer.weight).mul_(2)

    plain, model, _ = pair()
    if rank() == 0:
        hook = model.head.register_forward_pre_hook(edit)
        with hook, torch.no_grad(), pytest.raises(RuntimeError, match="calls the model alone"):
            model(torch.ones(6))
    assert_same(model(torch.ones(6)), plain(torch.ones(6)))


def test_moving_the_model_on_one_rank_before_reading_it():
    plain, model, _ = pair()
    if rank() == 0:
        assert_reads(model.to("cpu:0").head.weight, plain.head.weight.cpu())
    dist.barrier()


@pytest.mark.parametrize("action", ["call", "edit", "load"])
def test_training_or_editing_alone_fails_at_once_and_changes_nothing(action):
    plain, model, _ = pair()
    if rank() == 0:
        with pytest.raises(RuntimeError, match=r"is in a barrier.*shardwise\.gathered"):
            {
                "call": lambda: model(torch.ones(6)),
                "edit": lambda: model.head.weight.data.zero_(),
                "load": lambda: model.load_state_dict(Net().state_dict()),
            }[action]()
    dist.barrier()
    assert_same(model(torch.ones(6)), plain(torch.ones(6)))


@pytest.mark.ranks(3, transports=("p2p",), alone=True, dies=[2])
def test_a_dead_owner_is_named(tmp_path):
    model = sw.shard(Net())
    dist.barrier()
    if rank() == 2:
        time.sleep(0.3)
        os._exit(1)
    with pytest.raises(RuntimeError, match="Rank 2 did not arrive"):
        model.head.weight.norm() if rank() == 0 else model(torch.ones(6))


@pytest.mark.parametrize("how", ["deepcopy", "clone"])
def test_one_rank_keeps_the_best_weights(how):
    plain, model, (_, optimizer) = pair()
    if rank() == 0:
        state = model.state_dict()
        best = {
            k: copy.deepcopy(v) if how == "deepcopy" else v.cpu().clone() for k, v in state.items()
        }
    own_step(model), optimizer.step()
    if rank() == 0:
        assert_same(*({k: v.cpu() for k, v in e.items()} for e in (best, plain.state_dict())))
    own_step(model)


def test_reading_between_two_runs_of_edits():
    plain, model, _ = pair()
    averages = [each.head.weight.detach().clone() for each in (plain, model)]
    for _ in range(2):
        mean_step(plain), own_step(model)
        for edit in (lambda e: e.mul_(2), lambda e: e.mul_(3), lambda e: e.clamp_(-1, 1)):
            [edit(p.data) for each in (plain, model) for p in each.parameters()]
            if rank() == 0:
                assert_reads(model.head.weight, plain.head.weight, READS[:2])
                assert_reads(averages[1], averages[0], READS[:2])
        [each.mul_(0.5) for each in averages]
    own_step(model)


def test_the_others_have_returned_from_the_function_that_made_an_average():
    plain, model, (_, optimizer) = pair()
    average = model.head.weight.detach().clone()
    own_step(model), optimizer.step(), average.mul_(2)
    if rank() == 0:
        time.sleep(0.2)
        assert_reads(average, plain.head.weight.detach() * 2)
    del average
    dist.barrier()


def test_reading_after_a_join():
    plain, model, _ = pair()
    with sw.join(model):
        [model(torch.ones(6)) for _ in range(rank())]
    if rank() == 0:
        assert_reads(model.head.weight, plain.head.weight, READS[:1])
    own_step(model)
