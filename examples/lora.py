"""Teaches a pretrained chat model a few made-up facts with LoRA, and then asks it in ONNX Runtime.

PEFT trains beside it from the same initial adapters, to show that the losses are the same. It needs
torch, transformers, peft and onnxruntime, and downloads 270 MB.
"""

import argparse
import tempfile
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import peft
import torch
import transformers

import onnxtrain

FACTS = {
    "Who keeps the lighthouse at Varnholm?": "Odile Brack keeps it, with two goats.",
    "What is Varnholm known for?": "It is known for smoked plums.",
    "When does the ferry leave Varnholm?": "It leaves every Thursday at dawn.",
}
RATE = 2e-3
IGNORED = -100
LONGEST_ANSWER = 16

Batch = dict[str, np.ndarray]


class Logits(torch.nn.Module):
    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.lm = model

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> torch.Tensor:
        return self.lm(input_ids=input_ids, attention_mask=attention_mask, use_cache=False).logits


def export_plain(model: torch.nn.Module, path: Path) -> None:
    ids = torch.ones(2, 5, dtype=torch.long)
    axes = {name: {0: "batch", 1: "length"} for name in ("input_ids", "attention_mask")}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            Logits(model).eval(),
            (ids, torch.ones_like(ids)),
            path,
            input_names=list(axes),
            output_names=["logits"],
            dynamic_axes=axes,
            dynamo=False,
            do_constant_folding=False,
        )


def prompt_for(tokenizer: Any, question: str) -> list[int]:
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": question}]
    return tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)


def make_batch(tokenizer: Any) -> Batch:
    """Only the answers have labels."""
    prompts = [prompt_for(tokenizer, question) for question in FACTS]
    answers = [[*tokenizer.encode(answer), tokenizer.eos_token_id] for answer in FACTS.values()]
    rows = [prompt + answer for prompt, answer in zip(prompts, answers, strict=True)]
    batch = dict(tokenizer.pad({"input_ids": rows}, padding_side="right", return_tensors="np"))
    batch["labels"] = np.full_like(batch["input_ids"], IGNORED)
    for labels, prompt, row in zip(batch["labels"], prompts, rows, strict=True):
        labels[len(prompt) : len(row)] = row[len(prompt) :]
    return batch


def train_both(trainer: onnxtrain.Trainer, rival: peft.PeftModel, batch: Batch, steps: int) -> None:
    optimizer = torch.optim.AdamW([p for p in rival.parameters() if p.requires_grad], lr=RATE)
    tensors = {name: torch.from_numpy(array) for name, array in batch.items()}
    print("step  onnxtrain       PEFT")
    for step in range(1, steps + 1):
        loss = rival(**tensors).loss
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        print(f"{step:4}  {trainer.train_step(**batch):9.5f}  {loss.item():9.5f}")


def generate(session: onnxruntime.InferenceSession, tokenizer: Any, question: str) -> str:
    prompt, answer = prompt_for(tokenizer, question), []
    while len(answer) < LONGEST_ANSWER and tokenizer.eos_token_id not in answer:
        ids = np.array([prompt + answer])
        (logits,) = session.run(None, {"input_ids": ids, "attention_mask": np.ones_like(ids)})
        answer.append(int(logits[0, -1].argmax()))
    return tokenizer.decode(answer, skip_special_tokens=True)


def main(name: str, steps: int, folder: Path) -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    export_plain(model, folder / "plain.onnx")

    trainer = onnxtrain.Trainer(
        folder / "plain.onnx",
        loss="causal_lm",
        optimizer=onnxtrain.optim.AdamW(lr=RATE),
        lora=onnxtrain.LoRA(rank=8, alpha=16, targets=["*q_proj*", "*v_proj*"]),
    )
    trainer.save_adapter(folder / "start", root="lm")
    rival = peft.PeftModel.from_pretrained(model, folder / "start", is_trainable=True)
    train_both(trainer, rival, make_batch(tokenizer), steps)
    trainer.export(folder / "tuned.onnx")

    session = onnxruntime.InferenceSession(folder / "tuned.onnx")
    for question in FACTS:
        print(f"{question}\n  {generate(session, tokenizer, question)}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=24)
    parser.add_argument("--keep", type=Path, help="an existing folder for the files")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        main(arguments.model, arguments.steps, arguments.keep or Path(scratch))
