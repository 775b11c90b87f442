"""`generate` of sharded Hugging Face models, and the error for other calls that pass a unit by."""

import copy

import pytest
import torch
import torch.distributed as dist
from peft import LoraConfig, get_peft_model
from transformers import GPT2Config, GPT2LMHeadModel, T5Config, T5ForConditionalGeneration
from twins import both_residencies, run, tokens

import shoal


def gpt2():
    return GPT2LMHeadModel(GPT2Config(vocab_size=11, n_embd=8, n_layer=2, n_head=2, eos_token_id=1, pad_token_id=0))


def t5():
    sizes = {"d_model": 8, "d_kv": 4, "d_ff": 10, "num_layers": 2, "num_heads": 2}
    return T5ForConditionalGeneration(T5Config(vocab_size=11, decoder_start_token_id=0, **sizes))


def adapted_t5():
    return get_peft_model(t5(), LoraConfig(r=2, init_lora_weights=False, task_type="SEQ_2_SEQ_LM"))


@both_residencies
@pytest.mark.parametrize("make", [gpt2, t5, adapted_t5])
def test_generate_gives_what_one_process_gives(mode, make):
    def body():
        reference = make().eval()
        model = copy.deepcopy(reference)
        for block in [each for each in model.modules() if type(each).__name__.endswith("Block")]:
            shoal.fully_shard(block)
        shoal.fully_shard(model)
        text = tokens(dist.get_rank())
        # The ranks stop after different numbers of tokens.
        for options in ({}, {"num_beams": 2}):
            options |= {"input_ids": text, "max_new_tokens": 3 + 2 * dist.get_rank()}
            assert torch.equal(model.generate(**options), reference.generate(**options, synced_gpus=False))
        assert torch.equal(copy.deepcopy(model).generate(**options), reference.generate(**options, synced_gpus=False))
        model(input_ids=text, labels=text).loss.backward()
        assert all(each.grad is not None for each in model.parameters() if each.requires_grad)

    run(body, mode)
