"""accelerate launch --config_file examples/hf/fsdp.yaml examples/hf/sft_lora.py [MODEL]"""

import sys
from pydoc_data.topics import topics

import trl
from datasets import Dataset
from peft import LoraConfig

import shardwise.hf


class SFTTrainer(shardwise.hf.TrainerMixin, trl.SFTTrainer):
    pass


name = sys.argv[1] if sys.argv[1:] else "HuggingFaceTB/SmolLM2-135M"
args = trl.SFTConfig(
    "runs/sft-lora",
    max_steps=8,
    logging_steps=2,
    per_device_train_batch_size=2,
    learning_rate=1e-3,
    max_length=64,
    bf16=False,  # The launcher's mixed_precision decides. TRL's default needs a GPU.
)
data = Dataset.from_dict({"text": list(topics.values())})
model = shardwise.from_pretrained(name, dtype="bfloat16", precision="bf16")
trainer = SFTTrainer(model, args, train_dataset=data, peft_config=LoraConfig(task_type="CAUSAL_LM"))
trainer.train()
trainer.save_model()
