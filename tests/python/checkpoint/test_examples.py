import os
import re
import signal
import subprocess

import finetune
import peft
import pytest
import safetensors.torch
import tokenizers
import torch
import transformers
from checkpoint_jobs import PROGRAMS, REPOSITORY
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

import shoal
from harness import run

LICENSE = REPOSITORY / "LICENSE"
CLEAN = "Žluťoučký kůň — 𝄞 naïve text.\n" * 4
SAME_TEXT = {
    "marked": CLEAN.encode("utf-8-sig"),
    "windows": CLEAN.replace("\n", "\r\n").encode(),
    "old_mac": CLEAN.replace("\n", "\r").encode(),
    "notepad": ("\ufeff" + CLEAN.replace("\n", "\r\n")).encode("utf-16-le"),
    "big_endian": ("\ufeff" + CLEAN).encode("utf-16-be"),
}
NO_TEXT = {"is empty": b"\xef\xbb\xbf", "UTF-16 without a byte-order mark": CLEAN.encode("utf-16-le")}


def gpt(ranks, *words, text=LICENSE, status=0):
    launcher = [PROGRAMS / "shoal", "run", "-n", ranks] if ranks > 1 else []
    command = [*launcher, PROGRAMS / "gpt", "--text", text, "--width", 32, "--layers", 1, "--batch", 2, *words]
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, errors="replace", timeout=120)
    assert done.returncode == status, done.stderr
    return done.stdout + done.stderr


def exported(path):
    shoal.export(path, path / "out", overwrite=True)
    return safetensors.torch.load_file(path / "out/model.safetensors")


class Block(nn.Module):
    """With Gpt, the C++ example's model again."""

    def __init__(self):
        super().__init__()
        self.attention_norm, self.attention_in = nn.LayerNorm(32), nn.Linear(32, 96)
        self.attention_out = nn.Linear(32, 32)
        self.mlp = nn.Sequential(nn.LayerNorm(32), nn.Linear(32, 128), nn.GELU(), nn.Linear(128, 32))

    def forward(self, x):
        heads = self.attention_in(self.attention_norm(x)).unsqueeze(1).chunk(3, -1)
        x = x + self.attention_out(functional.scaled_dot_product_attention(*heads, is_causal=True).squeeze(1))
        return x + functional.dropout(self.mlp(x), 0.05)


class Gpt(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(256, 32), nn.Parameter(torch.zeros(64, 32))
        self.blocks, self.norm, self.head = nn.Sequential(Block()), nn.LayerNorm(32), nn.Linear(32, 256)

    def forward(self, x):
        return self.head(self.norm(self.blocks(self.tokens(x) + self.positions)))


def test_the_gpt_learns_resumes_and_goes_through_python_and_back(tmp_path):
    shown = gpt(2, "--steps", 30, "--checkpoint", tmp_path / "whole")
    losses = [float(loss) for loss in re.findall(r"loss (\S+) +\d+ tokens/s +\d+ MiB", shown)]
    assert "2 rank(s), shared weights" in shown and "sample:" in shown and losses[-1] < losses[0] - 1
    wanted = exported(tmp_path / "whole")

    def carry_on_in_python(rank):
        model = shoal.fully_shard(Gpt())
        optimizer = torch.optim.AdamW(model.parameters())
        assert shoal.load(tmp_path / "parts", model, optimizer) == {"step": 22}
        windows = torch.tensor(list(LICENSE.read_bytes())).unfold(0, 65, 1)
        for _ in range(4):
            batch = windows[torch.randint(len(windows), (2,))]
            optimizer.zero_grad()
            functional.cross_entropy(model(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten()).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
        shoal.save(tmp_path / "python", model, optimizer, {"step": 26})

    gpt(2, "--steps", 22, "--checkpoint", tmp_path / "parts", "--save-every", 5)
    run(carry_on_in_python, 2)
    assert "resumed after step 22" in gpt(2, "--steps", 30, "--checkpoint", tmp_path / "parts")
    assert_close(exported(tmp_path / "parts"), wanted, rtol=0, atol=0)
    assert "resumed after step 26" in gpt(2, "--steps", 30, "--checkpoint", tmp_path / "python")
    through_python = exported(tmp_path / "python")
    # Attention ignores the bias of its keys, so that gradient is all rounding, which Adam then scales up.
    for state in (through_python, wanted):
        state["blocks.0.attention_in.bias"][32:64] = 0
    assert_close(through_python, wanted)


def test_a_spare_takes_the_place_of_the_gpts_first_rank(tmp_path):
    words = ["--text", LICENSE, "--width", 32, "--layers", 1, "--batch", 2, "--steps", 300, "--checkpoint"]
    gpt(2, *words[8:], tmp_path / "whole")
    script = f'test "$RANK" = 0 && echo $$; exec {PROGRAMS / "gpt"} "$@"'
    command = [
        PROGRAMS / "shoal",
        "run",
        "-n",
        2,
        "--spares",
        1,
        "sh",
        "-c",
        script,
        "gpt",
        *words,
        tmp_path / "killed",
    ]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "errors": "replace"}
    with subprocess.Popen(list(map(str, command)), **pipes) as job:
        first_rank = int(job.stdout.readline())
        next(line for line in job.stdout if line.startswith("step   20"))
        os.kill(first_rank, signal.SIGKILL)
        shown, errors = job.communicate(timeout=120)
    assert job.returncode == 0, errors
    assert re.match(r"\[rank 0\] shoal: rank 0 died; going on from step \d+ on 2 ranks", errors)
    assert "\nsample:" in shown
    assert_close(exported(tmp_path / "killed"), exported(tmp_path / "whole"), rtol=0, atol=0)


def test_the_gpt_reads_ordinary_text_files_alike_or_names_the_cause(tmp_path):
    def outcome(contents, status=0):
        (tmp_path / "text").write_bytes(contents)
        return re.sub(r" +\d+ tokens/s.*", "", gpt(1, "--steps", 1, text=tmp_path / "text", status=status))

    clean = outcome(CLEAN.encode())
    for name, contents in SAME_TEXT.items():
        assert outcome(contents) == clean, name
    for words, contents in (
        NO_TEXT | {"is too short": b"brief", "not valid UTF-16": SAME_TEXT["notepad"][:-1]}
    ).items():
        assert words in outcome(contents, status=1)
    assert "does not exist" in gpt(2, text=tmp_path / "absent", status=1)


def test_fine_tuning_reads_ordinary_text_files_alike_or_names_the_cause(tmp_path):
    path = tmp_path / "text"
    with pytest.raises(finetune.InputError, match="No such file"):
        finetune.read_text(path)
    for contents in (*SAME_TEXT.values(), CLEAN.encode("utf-32")):
        path.write_bytes(contents)
        assert finetune.read_text(path) == CLEAN
    for words, contents in (NO_TEXT | {"line 2 .* not valid UTF-8": "a\nnaïve".encode("cp1252")}).items():
        path.write_bytes(contents)
        with pytest.raises(finetune.InputError, match=words):
            finetune.read_text(path)


@pytest.mark.parametrize("lora_rank", [0, 2])
def test_fine_tuning_lowers_the_loss_resumes_and_exports(tmp_path, lora_rank):
    characters = tokenizers.Tokenizer(tokenizers.models.BPE({chr(code): code for code in range(128)}, []))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=characters)
    config = transformers.GPT2Config(vocab_size=128, n_positions=16, n_embd=16, n_layer=2, n_head=2)
    for part in (tokenizer, transformers.GPT2LMHeadModel(config)):
        part.save_pretrained(tmp_path / "pretrained")

    def fine_tune(output, steps, text=LICENSE, lora_rank=lora_rank):
        words = f"--text {text} --model {tmp_path}/pretrained --output {tmp_path / output} --steps {steps}"
        words += f" --lora-rank {lora_rank}"
        return finetune.fine_tune(finetune.parse_arguments(f"{words} --context 16 --lr 0.01 --save-every 4".split()))

    def body(rank):
        losses = fine_tune("whole", 12), fine_tune("parts", 5), fine_tune("parts", 12)
        with pytest.raises(finetune.InputError, match="another --text"):
            fine_tune("parts", 13, text=__file__)
        with pytest.raises(finetune.InputError, match="another --model or --lora-rank"):
            fine_tune("parts", 13, lora_rank=4)
        return losses

    (undisturbed, early, resumed), _ = run(body, 2)
    assert resumed == undisturbed < early

    result = tmp_path / "parts/model"
    if lora_rank:
        peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "parts/adapter").merge_and_unload().save_pretrained(
            result
        )
        transformers.AutoTokenizer.from_pretrained(tmp_path / "parts/adapter").save_pretrained(result)
    _, held_out = finetune.split_text(LICENSE.read_text(), transformers.AutoTokenizer.from_pretrained(result), 16)
    model = transformers.AutoModelForCausalLM.from_pretrained(result)
    assert model(held_out, labels=held_out).loss.item() == pytest.approx(undisturbed, abs=1e-5)
