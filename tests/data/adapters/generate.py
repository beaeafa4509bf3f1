"""Writes the fixtures in this folder. Needs torch, transformers and peft.

BASE+KIND  a random LoRA that PEFT saved for ../convert/models/BASE. logits.f32 has PEFT's own logits after each of the
           last STEPS tokens of PROMPT.
"""

import shutil
from pathlib import Path
from typing import Any

import peft
import torch
import transformers

HERE = Path(__file__).parent
PROMPT = [(7 + 37 * i) % 300 for i in range(40)]  # As in tests/unit/test_convert.c.
STEPS = 4

PATTERNS = dict(rank_pattern={"k_proj": 5, r"1\.mlp\.up_proj": 1}, alpha_pattern={r"^model\.layers\.0\..*[qk]_proj": 7})
ADAPTERS: dict[str, dict[str, Any]] = {
    "llama+plain": {},
    "llama+patterns": PATTERNS,
    "llama+rslora": dict(PATTERNS, use_rslora=True),
    "llama+ends": dict(target_modules=["embed_tokens", "lm_head", "gate_proj"]),
    "llama-tied-biased+embedding": dict(target_modules=["embed_tokens", "k_proj", "up_proj", "down_proj"]),
    "qwen2+output": dict(target_modules=["lm_head", "q_proj", "v_proj"]),
    "qwen3+plain": {},
    "phi+plain": {},
    "gpt2+transposed": dict(fan_in_fan_out=True),
    "gptj+plain": {},
    "neox+fused": {},
    "bigcode+fused": {},
    "bigcode-multi-head+fused": {},
    "mpt-clipped+fused": {},
}


def write_adapter(name: str) -> None:
    def base() -> Any:
        folder = HERE.parent / "convert" / "models" / name.split("+")[0]
        return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)

    path = HERE / name
    shutil.rmtree(path, ignore_errors=True)
    config = peft.LoraConfig(**dict(r=2, lora_alpha=3, target_modules="all-linear") | ADAPTERS[name])
    model = peft.get_peft_model(base(), config)
    torch.manual_seed(1)
    for key, weights in model.named_parameters():
        if "lora_" in key:
            weights.data.normal_(0, 0.15)
    config.base_model_name_or_path = "example/" + name.split("+")[0]
    model.save_pretrained(path, save_embedding_layers=False)
    (path / "README.md").unlink()
    saved = peft.PeftModel.from_pretrained(base(), path).eval()
    saved(torch.tensor([PROMPT])).logits[0, -STEPS:].numpy().tofile(path / "logits.f32")


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    for adapter in ADAPTERS:
        write_adapter(adapter)
