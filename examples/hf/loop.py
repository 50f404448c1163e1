"""accelerate launch --config_file examples/hf/fsdp.yaml examples/hf/loop.py [MODEL]"""

import sys
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from shardwise.hf import Accelerator

name = sys.argv[1] if sys.argv[1:] else "HuggingFaceTB/SmolLM2-135M"
accelerator = Accelerator(gradient_accumulation_steps=2)
tokens = AutoTokenizer.from_pretrained(name)(topics["specialnames"], verbose=False).input_ids
loader = torch.utils.data.DataLoader(torch.tensor(tokens[:2048]).view(-1, 64), shuffle=True)

model = AutoModelForCausalLM.from_pretrained(name).train()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)

for batch in loader:
    with accelerator.accumulate(model):
        loss = model(input_ids=batch, labels=batch).loss
        accelerator.backward(loss)
        if accelerator.sync_gradients:
            accelerator.clip_grad_norm_(model.parameters(), 1.0)
            accelerator.print(f"loss {loss.item():.3f}")
        optimizer.step()
        optimizer.zero_grad()

accelerator.save_model(model, "runs/loop")
accelerator.end_training()
