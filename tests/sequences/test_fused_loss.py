"""`fused_loss=True` and `linear_cross_entropy` give the loss and gradients of whole logits."""

import copy
import gc
import types
import weakref
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

import shardwise as sw
from shardwise._engine.all_gather import AllGather
from shardwise._engine.reduce_scatter import ReduceScatter
from shardwise._transforms.fused_loss.head import HeadCall
from tests.harness.devices import DEVICE
from tests.harness.oracle import (
    BF16,
    assert_same,
    assert_same_model,
    built,
    check,
    if_sharded,
    rank,
)
from tests.harness.runs import ONE_TRANSPORT, first_rank_only
from tests.quantized.common import assert_trains_alike

pytestmark = pytest.mark.ranks(2, **ONE_TRANSPORT)

VOCABULARY = 53
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "initializer_range": 0.2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
FAMILIES = {
    "Llama": {"tie_word_embeddings": True},
    "Gemma2": {"final_logit_softcapping": 1.5, "head_dim": 8},
    "Cohere": {"logit_scale": 0.3},
    "Granite": {"logits_scaling": 4.0},
    "Phi": {},  # Its head has a bias.
    "Mixtral": {"num_local_experts": 2, "output_router_logits": True, "router_aux_loss_coef": 0.5},
}


def language_model(family="Llama", **changes):
    import transformers

    kind = getattr(transformers, f"{family}ForCausalLM")
    return kind(kind.config_class(**{**SIZES, **FAMILIES[family], **changes}))


def batch(rank):
    """Rank 0 has two chunks of tokens, and rank 1 has one."""
    tokens = torch.randint(3, VOCABULARY, (9 if rank == 0 else 2, 31))
    return {"input_ids": tokens, "labels": tokens.masked_fill(tokens < 9, -100)}


def step(model, rank, step):
    counted = {"num_items_in_batch": torch.tensor(70)} if step else {}
    loss = model(**batch(rank), **counted).loss
    (loss * 0.5).backward()
    return loss


class Own(nn.Module):
    """`finish` goes from the head's output and the labels to the loss."""

    def __init__(self, finish=None):
        super().__init__()
        self.embedding, self.head = nn.Embedding(VOCABULARY, 8), nn.Linear(8, VOCABULARY)
        self.gain, self.finish = nn.Parameter(torch.rand(VOCABULARY)), finish or shifted

    def get_output_embeddings(self):
        return self.head

    def forward(self, input_ids, labels=None, num_items_in_batch=None):
        logits = self.head(self.embedding(input_ids))
        loss = None if labels is None else self.finish(self, logits, labels)
        return types.SimpleNamespace(loss=loss, logits=logits)


def shifted(model, logits, labels):
    logits = logits[..., :-1, :].contiguous()
    return nn.CrossEntropyLoss()(logits.view(-1, VOCABULARY), labels[..., 1:].reshape(-1))


def edited(model, logits, labels):
    logits /= 3
    return shifted(model, 1 + logits * model.gain, labels)


def masked(model, logits, labels):
    keep = (labels > 20) & (labels < 40)
    return functional.cross_entropy(logits[keep][:, :40], labels[keep], label_smoothing=0.1)


def with_z_loss(model, logits, labels):
    return logits.logsumexp(-1).mean() + shifted(model, logits, labels)


@pytest.mark.needs("transformers")
@pytest.mark.parametrize("family", FAMILIES)
def test_families(family):
    check(lambda: language_model(family), step, steps=2, fused_loss=True)


@pytest.mark.parametrize("finish", [shifted, edited, masked])
def test_follows_what_the_model_does(finish):
    check(lambda: Own(finish), step, fused_loss=True)


@pytest.mark.needs("transformers")
@pytest.mark.parametrize(
    "options",
    [
        {"on": (1, 1, 2), "tensor_plan": "auto", "recompute": "offload"},
        {"precision": "bf16", "tolerance": BF16, "recompute": True},
    ],
    ids=["tensor", "bf16"],
)
def test_composes(options):
    def build():
        return language_model(vocab_size=54, tie_word_embeddings=False)

    check(build, step, steps=1, fused_loss=True, **options)


@pytest.mark.needs("peft")
@pytest.mark.parametrize("is_late", [False, True])
def test_adapted_head(is_late):
    import peft

    def adapted(model):
        config = peft.LoraConfig(r=2, target_modules=["lm_head", "q_proj"], init_lora_weights=False)
        return built(lambda: peft.get_peft_model(model, config))

    def build():
        return built(lambda: language_model(tie_word_embeddings=False))

    if not is_late:
        check(lambda: adapted(build()), step, fused_loss=True, units=["Linear"])
        return
    model, expected = adapted(sw.shard(build(), fused_loss=True)), adapted(build())
    given = built(lambda: batch(0))
    for each in (model, expected):
        each(**given).loss.backward()
    assert_same_model(model, expected, "with a late adapter")


@pytest.mark.needs("bitsandbytes")
@pytest.mark.cpu("the simulated device has no 4-bit kernels")
def test_a_head_in_four_bits():
    from bitsandbytes.nn import Linear4bit

    def build():
        model = Own()
        model.embedding = nn.Embedding(VOCABULARY, 64)
        model.head = Linear4bit(64, VOCABULARY, False, torch.float32, quant_type="nf4").to("cpu")
        return model

    assert_trains_alike(
        lambda: sw.shard(build(), fused_loss=True), build, lambda model: step(model, 0, 0)
    )


@pytest.mark.parametrize("is_wrapped", [False, True])
def test_the_head_is_gathered_and_reduced_once(is_wrapped):
    def build():
        model = Own()
        if is_wrapped:  # As an adapter does, it spans two units.
            model.head = nn.Sequential(nn.Linear(8, 8), model.head)
        return model

    model = sw.shard(built(build), fused_loss=True, units=["Linear", "Embedding"])
    head, moved = list(model.head.parameters())[-1], []

    def counting(kind):
        def counted(bucket, weights, *args, own=kind.__init__, **kwargs):
            moved.extend(kind for each in weights if each.shard is head)
            own(bucket, weights, *args, **kwargs)

        return mock.patch.object(kind, "__init__", counted)

    for _ in range(2):  # The first also tries whether the head mixes tokens.
        step(model, rank(), 0)
    for _ in range(3):
        moved.clear()
        with counting(AllGather), counting(ReduceScatter):
            step(model, rank(), 0)
        assert moved == [AllGather, ReduceScatter]


@pytest.mark.parametrize(
    "options",
    [
        {"recompute": True, "units": ["Linear", "Embedding"]},
        {"recompute": True, "units": 10**6},
        {"offload": True},
    ],
    ids=["the head is a block", "the model is a block", "offload"],
)
def test_other_options(options):
    check(lambda: Own(edited), step, fused_loss=True, **options)


def test_accumulating_under_autocast():
    def program(model, rank, number):
        with torch.autocast(DEVICE, torch.bfloat16):
            with if_sharded(sw.no_sync, model):
                step(model, rank, number)
            output = model(**batch(rank))
        (output.loss + output.logits.mean()).backward()
        return output.loss, output.logits.cpu()[0].sin()

    check(Own, program, steps=1, fused_loss=True, tolerance=BF16)


def test_join_and_evaluation():
    model, plain, given = sw.shard(built(Own), fused_loss=True), built(Own), built(lambda: batch(0))
    with sw.join(model):
        for _ in range(1 + rank()):
            step(model, rank(), 0)
    with sw.gathered(model):
        assert_same(model(**given).loss, plain(**given).loss)
    with torch.no_grad():
        logits = model(**given).logits
    if rank() == 0:  # Without gradients, one rank may read them alone.
        assert_same(torch.tensor(logits.tolist()), plain(**given).logits)
    torch.distributed.barrier()


def test_a_rank_without_tokens():
    def program(model, rank, step):
        loss = model(**{name: each[: 0 if rank else 9] for name, each in batch(0).items()}).loss
        loss.backward()
        return loss.nan_to_num()

    check(Own, program, fused_loss=True)


def test_a_rank_without_labels():
    def program(model, rank, step):
        given = batch(rank)
        loss = model(given["input_ids"], given["labels"].fill_(-100 if rank else 5)).loss
        loss.backward()
        return loss.isnan(), loss.nan_to_num()

    check(Own, program, fused_loss=True)


class Largest(TorchDispatchMode):
    """The most rows of logits that any operation has made."""

    rows = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if type(result) is torch.Tensor and result.shape[-1:] == (VOCABULARY,):
            self.rows = max(self.rows, 0 if result.is_meta else result.numel() // VOCABULARY)
        return result


def test_logits_are_never_whole():
    model = sw.shard(built(Own), fused_loss=True, precision="bf16")
    with Largest() as largest:
        output = model(**batch(0))
        logits = output.logits.float().detach()
        assert (logits.shape, logits.dtype) == ((9, 31, VOCABULARY), torch.float32)
        assert output.logits.requires_grad and not logits.requires_grad
        output.loss.backward()
    assert largest.rows == 256 and output.loss.dtype == torch.float32


def test_logits_are_computed_when_read():
    def program(model, rank, step):
        output = model(**batch(rank))
        before = output.logits * 2
        output.logits[:, 0].zero_()
        (output.loss + output.logits.square().mean()).backward()
        with torch.inference_mode():
            evaluated = model(**batch(rank))
        return before.sin(), evaluated.logits.data.sin(), evaluated.loss

    check(Own, program, fused_loss=True)


def test_logits_of_changed_weights_are_refused():
    model = sw.shard(built(Own), fused_loss=True)
    output = model(**batch(rank()))
    output.loss.backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    with pytest.raises(RuntimeError, match=r"before optimizer\.step"):
        output.logits.argmax(-1)


def test_gradients_are_never_lost():
    class Double(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.sum() * 2)
        backward = staticmethod(lambda ctx, grad: grad.expand(2, 31, VOCABULARY) * 2)

    model = sw.shard(built(Own), fused_loss=True)
    with pytest.raises(RuntimeError, match="custom autograd Function"):
        Double.apply(model(**batch(1)).logits).backward()
    with pytest.raises(RuntimeError, match="second derivative"):
        torch.autograd.grad(model(**batch(1)).loss, model.head.weight, create_graph=True)
    model.head.register_forward_hook(lambda _, args, output: output * model.gain)
    with pytest.raises(RuntimeError, match="not one of its parameters"):
        model(**batch(1))


def test_models_that_cannot_fuse_are_refused():
    with pytest.raises(ValueError, match="get_output_embeddings"):
        sw.shard(nn.Linear(2, 2), fused_loss=True)
    model = sw.shard(built(lambda: Own(with_z_loss)), fused_loss=True)
    with pytest.raises(RuntimeError, match=r"`logsumexp`.*fused_loss=False"):
        model(**batch(rank()))
    assert type(model(batch(rank())["input_ids"]).logits) is torch.Tensor


def test_copies_fuse_and_nothing_is_kept():
    model = sw.shard(built(Own), fused_loss=True)
    twin, given = copy.deepcopy(model), batch(rank())
    gc.collect()
    gc.disable()
    try:
        output, known = model(**given), [weakref.ref(model), weakref.ref(model.head)]
        output.loss.backward()
        loss = output.loss.detach()
        del model, output
        assert [each() for each in known] == [None, None]
    finally:
        gc.enable()
    output = twin(**given)
    assert type(output.logits) is not torch.Tensor
    assert_same(output.loss, loss)


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_linear_cross_entropy(reduction):
    class Model(Own):
        def forward(self, input_ids, labels, **_):
            hidden, head = self.embedding(input_ids), self.head
            options = {"reduction": reduction, "label_smoothing": 0.1}
            if self.finish == "fused":
                loss = sw.linear_cross_entropy(
                    hidden, head.weight, labels, bias=head.bias, scale=2, softcap=3, **options
                )
            else:
                logits = 3 * torch.tanh(head(hidden) * 2 / 3)
                loss = functional.cross_entropy(logits.transpose(1, 2), labels, **options)
            return types.SimpleNamespace(loss=loss / 10)

    def shard(model):
        sw.shard(model).finish = "fused"

    check(Model, step, shard=shard)


def test_linear_cross_entropy_refuses_bad_input():
    hidden, weight, labels = torch.ones(4, 8), torch.ones(5, 8), torch.ones(4).long()
    with pytest.raises(ValueError, match="integer labels"):
        sw.linear_cross_entropy(hidden, weight, labels[1:])
    with pytest.raises(ValueError, match="'mean' or 'sum'"):
        sw.linear_cross_entropy(hidden, weight, labels, reduction="none")
    with pytest.raises(ValueError, match="positive"):
        sw.linear_cross_entropy(hidden, weight, labels, softcap=0)
    with pytest.raises(ValueError, match="inside the sharded model's forward"):
        sw.linear_cross_entropy(hidden, sw.shard(nn.Linear(8, 5)).weight, labels)


def as_a_job(make, stock):
    """Train with the stock trainer under DDP, and with ours on a fused model."""
    from shardwise.hf import TrainerMixin
    from tests.harness import jobs

    torch.set_default_device(None)
    trainers = []
    for kind, variables in ((type("Ours", (TrainerMixin, stock), {}), jobs.FSDP), (stock, {})):
        jobs.launched(**variables)
        model = built(lambda: language_model(initializer_range=0.02))
        if variables:
            sw.shard(model, fused_loss=True, precision="bf16")
        trainers.append(make(kind, model, "ours" if variables else "stock"))
        trainers[-1].train()
    jobs.assert_follows(*trainers, **BF16)
    return trainers


@pytest.mark.needs("accelerate")
def test_a_bf16_trainer(tmp_path):
    import transformers

    from tests.harness import jobs

    def make(kind, model, name):
        args = jobs.arguments(tmp_path / name, bf16=True, gradient_accumulation_steps=2)
        return kind(model, args, train_dataset=jobs.rows(20))

    with mock.patch.object(HeadCall, "whole", side_effect=AssertionError("logits were made")):
        trainers = as_a_job(make, transformers.Trainer)
    assert_same(*(each.predict(jobs.rows(5)).predictions for each in trainers), **BF16)


@pytest.mark.needs("trl")
def test_trls_sft_trainer(tmp_path):
    import trl
    from datasets import Dataset

    from tests.harness import jobs

    def make(kind, model, name):
        with first_rank_only() as is_first:  # TRL's ranks share a cache beside these files.
            if is_first:
                words = ["one two", "three and four", "five", "six or seven"] * 2
                Dataset.from_dict({"text": words}).save_to_disk(tmp_path / name / "data")
        data = Dataset.load_from_disk(tmp_path / name / "data")
        args = jobs.arguments(tmp_path / name, trl.SFTConfig, max_steps=2, bf16=True)
        return kind(model, args=args, train_dataset=data, processing_class=jobs.tokenizer())

    as_a_job(make, trl.SFTTrainer)


@pytest.mark.needs("transformers")
def test_a_forward_with_a_chunked_loss_of_its_own():
    """TRL gives a model such a forward, before it is sharded."""

    def forward(model, input_ids, labels, **_):
        hidden = model.model(input_ids).last_hidden_state
        loss = sw.linear_cross_entropy(hidden, model.lm_head.weight, labels)
        return types.SimpleNamespace(loss=loss)

    def build():
        model = language_model()
        model.forward = types.MethodType(forward, model)
        return model

    check(build, step, steps=1, fused_loss=True)
