"""`iter_weights`, and TRL's sync to a receiver that stands for vLLM."""

import collections
import copy
import socket
import threading
from unittest import mock

import pytest
import safetensors.torch
import torch

import shardwise as sw
from tests.harness.commands import inside
from tests.harness.jobs import FSDP, launched, shared_tiny, tokenizer
from tests.harness.models import llama
from tests.harness.oracle import assert_same, built, rank
from tests.harness.published import tiny
from tests.test_docs import HUB_MODEL, run

pytestmark = pytest.mark.ranks(2)


def adapted(model, **options):
    import peft

    options = {"r": 2, "target_modules": ["q_proj", "o_proj"], "init_lora_weights": False} | options
    return peft.get_peft_model(model, peft.LoraConfig(**options))


def files_of(plain, folder):
    plain = plain.merge_and_unload() if hasattr(plain, "merge_and_unload") else plain
    with mock.patch.object(type(plain), "should_save_on_this_rank", lambda *_: True):
        plain.save_pretrained(folder / str(rank()))
    return safetensors.torch.load_file(folder / str(rank()) / "model.safetensors")


def assert_weights(found, expected):
    assert sorted(name for name, _ in found) == sorted(expected)
    for name, tensor in found:
        assert type(tensor) is torch.Tensor and not tensor.requires_grad
        assert_same(tensor.cpu(), expected[name], name)


EXPERTS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
CASES = {
    "tied": (lambda: llama(tie_word_embeddings=True), lambda: {"offload": True}),
    "dora": (
        lambda: adapted(
            llama(tie_word_embeddings=False), use_dora=True, modules_to_save=["lm_head"]
        ),
        lambda: {"precision": "bf16"},
    ),
    "experts": (
        lambda: adapted(tiny("mixtral"), target_parameters=EXPERTS),
        lambda: {"expert_parallel": 2},
    ),
    "tensor": (llama, lambda: {"mesh": sw.mesh(shard=1, tensor=2), "tensor_plan": "auto"}),
}


@pytest.mark.parametrize("case", CASES)
def test_as_the_models_own_files(case, tmp_path):
    build, options = CASES[case]
    plain = built(build)
    model = sw.shard(copy.deepcopy(plain), **options())
    for _, tensor in sw.iter_weights(model):
        tensor.zero_()  # They are copies.
    assert_same(dict(model.named_parameters()), dict(plain.named_parameters()))
    assert_weights(list(sw.iter_weights(model)), files_of(plain, tmp_path))
    assert {each.dtype for _, each in sw.iter_weights(model, "bf16")} == {torch.bfloat16}


@pytest.mark.needs("peft")
def test_a_disabled_adapter_is_left_out_even_if_merged(tmp_path):
    model = sw.shard(built(lambda: adapted(llama())))
    model.merge_adapter()
    next(sw.iter_weights(model))  # A loop that all ranks leave does no harm.
    with model.disable_adapter():
        assert_weights(list(sw.iter_weights(model)), files_of(built(llama), tmp_path))


def test_refusals():
    model = sw.shard(torch.nn.Sequential(torch.nn.Linear(4, 4)))
    with pytest.raises(RuntimeError, match="different ways"):
        list(sw.iter_weights(model)) if rank() else model(torch.ones(4))
    torch.nn.init.constant_(model[0].weight, 1e6)
    with pytest.raises(ValueError, match="too large for float16"):
        list(sw.iter_weights(model, torch.float16))
    model[0].weight.quant_storage = torch.float32
    with pytest.raises(ValueError, match="weight is quantized"):
        sw.iter_weights(model)


def send(weights):
    """Returns what a receiver on 127.0.0.1 got."""
    received = []
    with socket.create_server(("127.0.0.1", 0)) as server:

        def receive():
            with server.accept()[0] as connection, connection.makefile("rb") as stream:
                while size := int.from_bytes(stream.read(8), "big"):
                    received.extend(safetensors.torch.load(stream.read(size)).items())

        thread = threading.Thread(target=receive, daemon=True)
        thread.start()
        with socket.create_connection(server.getsockname()) as connection:
            for name, tensor in weights:
                assert type(tensor) is torch.Tensor and tensor.data_ptr()
                data = safetensors.torch.save({name: tensor.cpu()})
                connection.sendall(len(data).to_bytes(8, "big") + data)
        thread.join()
    return received


@pytest.mark.needs("trl")
@pytest.mark.parametrize("sends", ["weights", "merged", "adapter"])
def test_trls_sync_sends_full_tensors(sends, tmp_path):
    from shardwise.hf import Accelerator, _vllm

    module = pytest.importorskip("trl.generation.vllm_generation")
    if not _vllm.install() or not hasattr(module.VLLMClient, "update_named_params"):
        pytest.skip("This release of TRL sends weights only through vLLM's own classes.")
    launched(**FSDP)
    plain = built(lambda: llama() if sends == "weights" else adapted(llama()))
    accelerator, received = Accelerator(), []
    model = accelerator.prepare(copy.deepcopy(plain))
    client = mock.MagicMock()
    slots = {"max_lora_rank": 8, "max_loras": 4} if sends == "adapter" else None
    info = {"lora_config": slots, "parallel_config": {"data_parallel_size": 1}}
    client.get_server_info.return_value = collections.defaultdict(mock.MagicMock, info)
    client.update_named_params.side_effect = lambda _, weights: received.extend(send(weights))
    with (
        inside(tmp_path),
        mock.patch.object(module, "VLLMClient", return_value=client),
        mock.patch.object(module, "is_vllm_available", lambda min_version=None: not min_version),
    ):
        engine = module.VLLMGeneration(
            model, accelerator, tokenizer(), mode="server", server_host="127.0.0.1"
        )
        engine.sync_weights()
    if sends == "adapter":
        import peft

        expected = peft.get_peft_model_state_dict(plain, save_embedding_layers=False)
        for file in [] if rank() else tmp_path.rglob("adapter_model.safetensors"):
            received.extend(safetensors.torch.load_file(file).items())
        expected = {name: each.cpu() for name, each in expected.items()}
    else:
        expected = files_of(plain, tmp_path)
    assert_weights(received, {} if rank() else expected)


@pytest.mark.cpu(reason="The guide's own code chooses the device.")
def test_the_guide(tmp_path):
    shared_tiny(tmp_path / HUB_MODEL)
    with inside(tmp_path):
        page = run("guides/reinforcement-learning.md")
    assert page.sequences.shape[0] == 4 and page.loss.isfinite()
    assert "model.embed_tokens.weight" in page.printed
