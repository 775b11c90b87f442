"""The C++ Llama of examples/, against transformers in one process."""

import re
import subprocess
import sys

import pytest
import tokenizers
import torch
import transformers
from checkpoint_jobs import PROGRAMS, REPOSITORY
from torch.testing import assert_close

TEXT = REPOSITORY / "LICENSE"
LENGTH, STEPS, RATE = 13, 3, 0.01
STRETCHED = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 32}
# Neither has a number of heads of keys, or a vocabulary, that two ranks divide.
MODELS = {
    "tied": {"tie_word_embeddings": True, "rope_theta": 500.0},
    "untied": {
        "attention_bias": True,
        "mlp_bias": True,
        "head_dim": 8,
        "rope_scaling": {"rope_type": "llama3"} | STRETCHED,
    },
}


def publish(folder, kind):
    characters = tokenizers.Tokenizer(tokenizers.models.BPE({chr(code): code for code in range(127)}, []))
    transformers.PreTrainedTokenizerFast(tokenizer_object=characters).save_pretrained(folder)
    sizes = {"hidden_size": 24, "intermediate_size": 21, "num_attention_heads": 6, "num_key_value_heads": 3}
    config = transformers.LlamaConfig(vocab_size=127, num_hidden_layers=2, **sizes, **MODELS[kind])
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(config)
    for parameter in model.parameters():
        parameter.detach().normal_(std=0.3)
    model.bfloat16().save_pretrained(folder)
    return transformers.LlamaForCausalLM.from_pretrained(folder, dtype=torch.float32)


def llama(folder, words, status=0):
    files = f"--model {folder}/published --output {folder}/out --logits {folder}/logits --programs {PROGRAMS}"
    words = f"{files} --text {TEXT} --context {LENGTH - 1} --lr {RATE} --sample 3 {words}"
    command = [sys.executable, REPOSITORY / "examples/llama.py", *words.split()]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=120)
    assert done.returncode == status, done.stderr
    return done.stdout + done.stderr


def losses_of_training(model, tokens):
    windows, optimizer = tokens[: -8 * LENGTH].unfold(0, LENGTH, 1), torch.optim.AdamW(model.parameters())
    torch.manual_seed(0)
    for step in range(1, STEPS + 1):
        batch = windows[torch.randint(len(windows), (4,))]
        (loss := model(batch, labels=batch).loss).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.param_groups[0]["lr"] = RATE * step / 5
        optimizer.step()
        optimizer.zero_grad()
        yield loss.item()


@pytest.mark.parametrize(("kind", "layout"), [("tied", ""), ("untied", "--ranks 4 --tensor-parallel 2 --recompute")])
def test_it_has_the_logits_of_transformers_before_training_and_after_the_export(tmp_path, kind, layout):
    model = publish(tmp_path / "published", kind)
    tokens = torch.tensor(list(TEXT.read_bytes()))

    def expect_logits_of(reference):
        found = torch.from_file(str(tmp_path / "logits"), size=LENGTH * 127).view(LENGTH, 127)
        assert_close(found, reference(tokens[None, -LENGTH:]).logits[0], rtol=0, atol=1e-5)

    llama(tmp_path, "--steps 0 --tensor-parallel 2")
    expect_logits_of(model)
    shown = llama(tmp_path, f"--steps {STEPS} {layout}")
    exported = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out/model")
    transformers.AutoTokenizer.from_pretrained(tmp_path / "out/model")
    expect_logits_of(exported)

    losses = [float(loss) for loss in re.findall(r"loss (\d\S+) ", shown)]
    assert losses == pytest.approx(list(losses_of_training(model, tokens)), abs=1e-4)
    held_out = tokens[-8 * LENGTH :].view(8, LENGTH)
    after = float(re.search(r"held-out loss after: (\S+)", shown)[1])
    assert after == pytest.approx(model(held_out, labels=held_out).loss.item(), abs=1e-4)
    assert "\nsample:\n" in shown


def test_it_names_what_it_cannot_do(tmp_path):
    publish(tmp_path / "published", "tied")
    assert "none of the model's 3 heads" in llama(tmp_path, "--tensor-parallel 4", status=1)
    (tmp_path / "brief").write_text("brief")
    assert "too short" in llama(tmp_path, f"--text {tmp_path}/brief", status=1)
