"""Generation from a quantized base, and its weights for an inference engine."""

import pytest
import torch

import shardwise as sw
from tests.generation.test_generate import limit, logits, memory
from tests.generation.test_weights import EXPERTS, adapted, assert_weights, files_of
from tests.harness.jobs import shared_tiny
from tests.harness.models import llama
from tests.harness.oracle import assert_same, built
from tests.harness.published import publish
from tests.harness.runs import ONE_TRANSPORT
from tests.quantized.common import bitsandbytes, four_bits
from tests.quantized.test_four_bits import WIDE, stock

pytestmark = [
    pytest.mark.cpu("the simulated device has no quantized kernels"),
    pytest.mark.ranks(2, **ONE_TRANSPORT),
]


def rounded(folder, *, experts=False):
    """The plain model, with the values that 4 bits leave of its weights."""
    plain, quantized = stock(folder), stock(folder, quantization_config=four_bits())
    library = bitsandbytes().functional
    for path, module in quantized.named_modules():
        other = plain.get_submodule(path)
        if isinstance(module, bitsandbytes().nn.Linear4bit):
            values = library.dequantize_4bit(module.weight.data, module.weight.quant_state)
            other.weight.data = (
                values if isinstance(other, torch.nn.Linear) else values.T.contiguous()
            )
        for each in other.parameters() if experts and path.endswith("experts") else ():
            codes = library.quantize_4bit(each.data, compress_statistics=True, quant_type="nf4")
            each.data = library.dequantize_4bit(*codes)
    return plain


@pytest.mark.needs("bitsandbytes", "peft")
@pytest.mark.parametrize("case", ["dora", "saved", "gpt2", "mixtral"])
def test_four_bits_are_dequantized_and_merged(case, tmp_path):
    family = case if case in ("gpt2", "mixtral") else "llama"
    sizes = {} if case == "gpt2" else WIDE | {"intermediate_size": 24}
    source = folder = shared_tiny(tmp_path / "base", family, **sizes)
    options, lora = {"quantization_config": four_bits()}, {}
    if case == "dora":
        options["offload"], lora = True, {"use_dora": True}
    elif case == "saved":
        source, options = publish(stock(folder, **options), tmp_path / "saved"), {}
    elif case == "gpt2":
        lora = {"target_modules": ["c_attn"]}
    else:
        options |= {"quantize_experts": True, "expert_parallel": 2}
        # PEFT finds a parametrized weight only by its entire name.
        lora = {"target_parameters": [f"model.layers.0.{EXPERTS[1]}"]}
    model, plain = sw.from_pretrained(source, **options), rounded(folder, experts=case == "mixtral")
    assert_weights(list(sw.iter_weights(model)), files_of(plain, tmp_path / "before"))
    model, plain = built(lambda: adapted(model, **lora)), built(lambda: adapted(plain, **lora))
    with memory():
        found = logits(model.eval())
    with limit(0):
        assert torch.equal(found, logits(model))
    # Some CPUs multiply 4-bit weights in bf16.
    assert_same(found[0], logits(plain.eval())[0], atol=2e-2, rtol=2e-2)
    assert_weights(list(sw.iter_weights(model)), files_of(plain, tmp_path / "after"))
    assert {each.dtype for _, each in sw.iter_weights(model, "bf16")} == {torch.bfloat16}


@pytest.mark.needs("bitsandbytes", "peft")
def test_other_adapters_on_four_bits_are_refused(tmp_path):
    import peft

    model = sw.from_pretrained(shared_tiny(tmp_path), quantization_config=four_bits())
    with pytest.raises(ValueError, match="only LoRA and DoRA"):
        sw.iter_weights(peft.get_peft_model(model, peft.IA3Config()))


@pytest.mark.needs("torchao", "peft")
@pytest.mark.parametrize("kind", ["nf4", "int8"])
def test_torchaos_weights(kind, tmp_path):
    from torchao import quantization

    model, plain = built(llama).requires_grad_(False), built(llama)
    for name in ("q_proj", "k_proj"):
        ours, theirs = (getattr(e.model.layers[0].self_attn, name) for e in (model, plain))
        if kind == "int8":
            quantization.quantize_(ours, quantization.Int8WeightOnlyConfig())
            theirs.weight.data = ours.weight.dequantize()
        else:
            ours.weight = torch.nn.Parameter(quantization.to_nf4(ours.weight, 16, 2), False)
            theirs.weight.data = ours.weight.get_original_weight()
    model, plain = built(lambda: adapted(sw.shard(model))), built(lambda: adapted(plain))
    assert_weights(list(sw.iter_weights(model)), files_of(plain, tmp_path))
