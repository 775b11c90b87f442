"""PEFT's adapters, and checkpoints of only the trainable parameters."""

import json
from functools import partial

import peft
import pytest
import torch
import transformers
from checkpoint_jobs import Net, spread, train, weights
from families import assert_same_tensors, files_of, randomised, sharded_on_meta, tensors_of
from tiny_models import tiny_config
from torch.testing import assert_close

import shoal
from harness import run

LLAMA = transformers.LlamaForCausalLM
TOKENS = torch.arange(3, 15).view(2, 6)
lora = partial(peft.LoraConfig, r=2, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder, config = tmp_path_factory.mktemp("base"), tiny_config(LLAMA)
    config.intermediate_size = 2048
    torch.manual_seed(0)
    LLAMA(config).save_pretrained(folder)
    return folder


def adapted(base, adapter, **options):
    config = transformers.AutoConfig.from_pretrained(base)
    return sharded_on_meta(LLAMA, config, adapt=lambda model: peft.get_peft_model(model, adapter), **options)


def learn(model, optimizer, steps):
    for _ in range(steps):
        model(TOKENS, labels=TOKENS).loss.backward()
        optimizer.step()
        optimizer.zero_grad()


def size_of(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


@pytest.mark.parametrize(("settings", "original"), [({}, True), ({"modules_to_save": ["lm_head"]}, True), ({}, False)])
def test_lora_goes_from_the_meta_device_to_an_adapter_that_peft_opens(base, tmp_path, settings, original):
    pretrained = LLAMA.from_pretrained(base)(TOKENS).logits

    def job():
        model = adapted(base, lora(**settings), use_orig_params=original)
        return model, torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], 0.01)

    def body(rank):
        model, optimizer = job()
        assert shoal.load_pretrained(base, model) == []
        assert_close(model(TOKENS).logits, pretrained)
        learn(model, optimizer, 2)
        shoal.async_save(tmp_path / "run", model, optimizer, trainable_only=True).wait()
        learn(model, optimizer, 2)

        resumed, other = job()
        with pytest.raises(shoal.CheckpointError, match="has no values in the model.* started from first"):
            shoal.load(tmp_path / "run", resumed, other)
        shoal.load_pretrained(base, resumed)
        shoal.load(tmp_path / "run", resumed, other)
        learn(resumed, other, 2)
        assert_same_tensors(tensors_of(resumed), tensors_of(model))
        shoal.save(tmp_path / "run", resumed, other, trainable_only=True)
        return resumed(TOKENS).logits.detach()

    trained, _ = run(body, 2)
    assert size_of(tmp_path / "run") < size_of(base) / 8 and not torch.allclose(trained, pretrained, atol=1e-3)
    shoal.export(tmp_path / "run", tmp_path / "out")
    opened = peft.PeftModel.from_pretrained(LLAMA.from_pretrained(base), tmp_path / "out")
    assert_close(opened(TOKENS).logits, trained)
    assert_close(peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "out")(TOKENS).logits, trained)

    def back_in(rank):
        model = adapted(base, lora(**settings), use_orig_params=original)
        with pytest.raises(shoal.CheckpointError, match="load the base model before its adapter"):
            shoal.load_pretrained(tmp_path / "out", model)
        shoal.load_pretrained(base, model)
        assert shoal.load_pretrained(tmp_path / "out", model) == []
        assert_close(model(TOKENS).logits, trained)

    run(back_in, 3)


def with_two(model):
    model = peft.get_peft_model(model, lora())
    model.add_adapter("second", lora(target_modules=["k_proj"]))
    return model


def with_more_tokens(model):
    model.resize_token_embeddings(120, mean_resizing=False)
    return peft.get_peft_model(model, lora())


def attached(model):
    model.add_adapter(lora())
    return model


ADAPTERS = {
    "dora": lambda model: peft.get_peft_model(model, lora(use_dora=True, task_type=None)),
    "embedding": lambda model: peft.get_peft_model(model, lora(target_modules=["embed_tokens", "o_proj"])),
    "ia3": lambda model: peft.get_peft_model(model, peft.IA3Config(task_type="CAUSAL_LM")),
    "prompt": lambda model: peft.get_peft_model(
        model, peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    ),
    "two": with_two,
    "more tokens": with_more_tokens,
    "attached": attached,
}


@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
@pytest.mark.parametrize("name", ADAPTERS)
def test_an_export_is_what_peft_would_write(base, tmp_path, name):
    model = randomised(ADAPTERS[name](LLAMA.from_pretrained(base)))
    model.save_pretrained(tmp_path / "theirs")
    run(lambda rank: shoal.save(tmp_path / "run", shoal.fully_shard(model), trainable_only=True), 2)
    shoal.export(tmp_path / "run", tmp_path / "ours")
    for theirs in (tmp_path / "theirs").rglob("adapter_config.json"):
        ours = tmp_path / "ours" / theirs.relative_to(tmp_path / "theirs")
        assert_same_tensors(files_of(ours.parent), files_of(theirs.parent))
        got, wanted = (json.loads(path.read_text()) for path in (ours, theirs))
        assert set(got.pop("target_modules", ())) == set(wanted.pop("target_modules", ()))
        assert got == wanted | {"inference_mode": True}
    assert files_of(tmp_path / "ours")


def test_adapters_that_do_not_fit_are_refused(base, tmp_path):
    def adapter(config):
        return peft.get_peft_model(LLAMA.from_pretrained(base), config)

    adapter(lora()).save_pretrained(tmp_path / "adapter")
    for path, model, words in [
        (tmp_path / "adapter", adapter(lora(lora_alpha=99)), "has lora_alpha=8, but the model's has 99"),
        (tmp_path / "adapter", adapter(lora(r=3)), "has the shape"),
        (tmp_path / "adapter", adapter(lora(target_modules=["k_proj"])), "k_proj.lora_A.default.weight is not there"),
        (tmp_path / "adapter", LLAMA.from_pretrained(base), "holds an adapter; add one"),
        (base, adapter(lora(init_lora_weights="pissa")), "Load the weights first"),
    ]:
        with pytest.raises(shoal.CheckpointError, match=words):
            shoal.load_pretrained(path, model)

    shoal.save(tmp_path / "whole", LLAMA.from_pretrained(base))
    with pytest.raises(shoal.CheckpointError, match="holds an adapter, which from_pretrained would apply"):
        shoal.export(tmp_path / "whole", tmp_path / "adapter", overwrite=True)
    encoded = adapter(peft.PromptEncoderConfig(task_type="CAUSAL_LM", num_virtual_tokens=3, encoder_hidden_size=4))
    shoal.save(tmp_path / "encoded", encoded)
    with pytest.raises(shoal.CheckpointError, match="could not tell what files this PeftModelForCausalLM"):
        shoal.export(tmp_path / "encoded", tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_frozen_head_that_no_file_gave_is_kept(base, tmp_path):
    def classifier(seed):
        torch.manual_seed(seed)
        model = transformers.LlamaForSequenceClassification(transformers.AutoConfig.from_pretrained(base))
        with pytest.warns(UserWarning):
            shoal.load_pretrained(base, model, initialize_missing=True)
        return model.requires_grad_(False)

    shoal.save(tmp_path / "run", saved := classifier(0), trainable_only=True)
    shoal.load(tmp_path / "run", loaded := classifier(1))
    assert_same_tensors(tensors_of(loaded), tensors_of(saved))
    with pytest.raises(shoal.CheckpointError, match="does not hold .* save the whole model"):
        shoal.export(tmp_path / "run", tmp_path / "out")


def test_frozen_weights_must_be_the_ones_that_were_left_out(tmp_path):
    def job(strategy, frozen_seed=0, dtype=torch.float32):
        model = Net()
        torch.manual_seed(frozen_seed)
        model.first = torch.nn.Linear(5, 7).requires_grad_(False)
        model = spread(model.to(dtype), strategy)
        return model, torch.optim.AdamW(model.parameters())

    def first(rank):
        torch.manual_seed(5)
        train(*(saved := job("sharded")), range(2))
        shoal.save(tmp_path, *saved, trainable_only=True)
        return weights(saved[0])

    wanted, _ = run(first, 2)

    def second(rank):
        for strategy in ("plain", "sharded", "flat"):
            shoal.load(tmp_path, *(loaded := job(strategy)))
            assert torch.equal(weights(loaded[0]), wanted)
            other, _ = job(strategy, frozen_seed=1)
            before = weights(other)
            with pytest.raises(
                shoal.CheckpointError, match="first.weight was frozen and left out, and has other values"
            ):
                shoal.load(tmp_path, other)
            assert torch.equal(weights(other), before)
        shoal.load(tmp_path, narrow := job("sharded", dtype=torch.bfloat16)[0])
        assert torch.equal(weights(narrow), wanted.bfloat16())

    run(second, 3)
    with pytest.raises(shoal.CheckpointError, match="holds only the trainable parameters"):
        shoal.export(tmp_path, tmp_path / "out")


def test_an_adapter_is_not_exported_beside_a_model(base, tmp_path):
    shoal.save(tmp_path / "run", peft.get_peft_model(LLAMA.from_pretrained(base), lora()))
    LLAMA(tiny_config(LLAMA)).save_pretrained(out := tmp_path / "out")
    with pytest.raises(shoal.CheckpointError, match="holds a whole model"):
        shoal.export(tmp_path / "run", out, overwrite=True)
    (out / "model.safetensors").unlink()
    with pytest.raises(shoal.CheckpointError, match="config.json exists"):
        shoal.export(tmp_path / "run", out)
    shoal.export(tmp_path / "run", out, overwrite=True)
    assert (out / "adapter_config.json").exists() and not (out / "config.json").exists()


def test_an_adapters_export_drops_nothing_that_was_trained(base, tmp_path):
    model = peft.get_peft_model(LLAMA.from_pretrained(base), lora())
    only_adapter = torch.optim.SGD([each for each in model.parameters() if each.requires_grad])
    model.base_model.model.model.norm.requires_grad_()
    for optimizer in (None, torch.optim.SGD(model.parameters())):
        shoal.save(tmp_path / "run", model, optimizer, trainable_only=True)
        with pytest.raises(shoal.CheckpointError, match="norm.weight is trained, and an adapter's file has no place"):
            shoal.export(tmp_path / "run", tmp_path / "out")
    shoal.save(tmp_path / "run", model, only_adapter)
    shoal.export(tmp_path / "run", tmp_path / "out")
