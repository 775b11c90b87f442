"""Models that others wrote."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from twins import Twins, batch, cpu_mesh, every_mode, run, tokens

import shoal

VOCABULARY = 37


def architectures():
    """Each gives a model class, its configuration and the classes to make units of."""
    hf = pytest.importorskip("transformers")
    ids = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    sizes = {"hidden_size": 12, "intermediate_size": 13, "num_hidden_layers": 2, "num_attention_heads": 2, **ids}
    gpt2 = hf.GPT2Config(n_embd=12, n_layer=2, n_head=2, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0, **ids)
    bert = hf.BertConfig(hidden_dropout_prob=0, attention_probs_dropout_prob=0, **sizes)
    t5 = hf.T5Config(
        d_model=12, d_kv=6, d_ff=13, num_layers=2, num_heads=2, dropout_rate=0, decoder_start_token_id=0, **ids
    )
    mixtral = hf.MixtralConfig(num_key_value_heads=1, num_local_experts=3, experts_implementation="eager", **sizes)
    return {
        "gpt2": (hf.GPT2LMHeadModel, gpt2, {"GPT2Block"}),
        "llama": (hf.LlamaForCausalLM, hf.LlamaConfig(num_key_value_heads=1, **sizes), {"LlamaDecoderLayer"}),
        "bert": (hf.BertForMaskedLM, bert, {"BertLayer", "BertEmbeddings"}),
        "t5": (hf.T5ForConditionalGeneration, t5, {"T5Block", "T5Stack"}),
        "mixtral": (hf.MixtralForCausalLM, mixtral, {"MixtralDecoderLayer"}),
    }


def shard_by_name(model, names):
    units = {type(module) for module in model.modules() if type(module).__name__ in names}
    assert len(units) == len(names)
    shoal.fully_shard(model, mesh=cpu_mesh(), auto_wrap_policy=units)


def language_loss(model, rank, step):
    text = tokens(rank, step, vocabulary=VOCABULARY)
    model(input_ids=text, labels=text).loss.backward()


@every_mode
@pytest.mark.parametrize("name", ["gpt2", "llama", "bert", "t5", "mixtral"])
def test_hugging_face_models_train_and_generate(mode, name):
    model_class, config, units = architectures()[name]

    def generate(twins):
        # Ranks stop after different numbers of tokens.
        options = {"max_new_tokens": 2 + dist.get_rank(), "do_sample": False}
        prompt = tokens(dist.get_rank(), vocabulary=VOCABULARY - 3) + 3
        assert torch.equal(*(model.eval().generate(prompt, **options) for model in twins.models()))
        twins.model.train(), twins.reference.train()

    def body():
        twins = Twins(model_class(config), shard_by_name, names=units, tolerance=1e-4)
        if name != "bert":
            generate(twins)
        twins.train(language_loss, steps=2)
        if name != "bert":
            shoal.register_fsdp_forward_method(twins.model, "generate")
            generate(twins)
        for model in twins.models():
            model.gradient_checkpointing_enable()
        twins.train(language_loss, steps=1)

    run(body, mode)


@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_hugging_face_models_from_the_meta_device(name):
    model_class, config, units = architectures()[name]

    def body():
        with torch.device("meta"):
            model, reference = model_class(config), model_class(config)
        shard_by_name(model, units)
        for each in (model, reference):
            torch.manual_seed(1)
            shoal.materialize(each)
        text = tokens(dist.get_rank(), vocabulary=VOCABULARY)
        torch.testing.assert_close(model(text).logits, reference(text).logits)
        torch.testing.assert_close(dict(model.named_buffers()), dict(model_class(config).named_buffers()))

    run(body)


@every_mode
def test_convolutional_net_with_batch_norm(mode):
    def stage(inputs, outputs):
        return nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU(inplace=True))

    def shard(model):
        for unit in (model[0], model[1], model):
            shoal.fully_shard(unit, mesh=cpu_mesh())

    def work(model, rank, step):
        F.cross_entropy(model(batch(rank, step, (4, 3, 6, 6))), tokens(rank, step, (4,), 5)).backward()

    def body():
        for memory_format in (torch.contiguous_format, torch.channels_last):
            model = nn.Sequential(stage(3, 5), stage(5, 7), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(7, 5))
            twins = Twins(model.to(memory_format=memory_format), shard).train(work)
            images = batch(9, shape=(2, 3, 6, 6))
            twins.check(twins.model.eval()(images), twins.reference.eval()(images))

    run(body, mode, 3)


@every_mode
def test_stock_transformer_encoder_and_its_fused_evaluation(mode):
    def work(model, rank, step):
        model(batch(rank, step, (2, 3, 6)))[..., 0].mean().backward()

    def body():
        layer = nn.TransformerEncoderLayer(6, 2, 9, dropout=0, batch_first=True)
        twins = Twins(nn.TransformerEncoder(layer, 2), shard_by_name, names={"TransformerEncoderLayer"}).train(work)
        x, padding = batch(9, shape=(2, 3, 6)), torch.tensor([[False, False, True], [False] * 3])
        with torch.no_grad():
            twins.check(*(model.eval()(x, src_key_padding_mask=padding) for model in twins.models()))

    run(body, mode)
