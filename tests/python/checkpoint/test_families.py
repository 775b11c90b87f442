"""Hugging Face models in and out, beside transformers' own from_pretrained and save_pretrained."""

import json
import os
import random
import struct

import accelerate
import pytest
import safetensors.torch
import torch
import transformers
from checkpoint_jobs import whole
from families import (
    assert_same_folder,
    assert_same_model,
    assert_same_tensors,
    check_family,
    files_of,
    from_pretrained,
    randomised,
    sharded_on_meta,
    tensors_of,
    ties_of,
)
from tiny_models import tiny_config
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import fully_shard as stock_fully_shard
from torch.testing import assert_close
from transformers import core_model_loading as rules
from transformers.conversion_mapping import register_checkpoint_conversion_mapping

import shoal
from harness import run

TOKENS = torch.arange(3, 15).view(2, 6)
T5 = transformers.T5ForConditionalGeneration


def saved_model(name, folder, **changes):
    kind = getattr(transformers, name)
    config = tiny_config(kind)
    config.update(changes)
    torch.manual_seed(0)
    randomised(kind(config)).save_pretrained(folder)
    return kind, kind.config_class.from_pretrained(folder)


def rewrite(folder, change):
    path = folder / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in safetensors.torch.load_file(path).items()}
    change(tensors)
    safetensors.torch.save_file(tensors, path, {"format": "pt"})


@pytest.mark.parametrize(
    "name",
    [
        "MixtralForCausalLM",
        "Qwen3MoeForCausalLM",
        "NomicBertForMaskedLM",
        "MarianMTModel",
        "ViTForImageClassification",
        "Gemma3ForConditionalGeneration",
        "LlavaForConditionalGeneration",
        "Wav2Vec2ForCTC",
    ],
)
def test_a_family_matches_both_ways(tmp_path, name):
    """The short form of `make test-families`."""
    kind = getattr(transformers, name)
    check_family(kind, tiny_config(kind), tmp_path, ranks=3)


@pytest.mark.parametrize("shard", [shoal.fully_shard, stock_fully_shard])
def test_wrappers_change_no_names(tmp_path, shard):
    kind, config = saved_model("MixtralForCausalLM", tmp_path / "in")
    (reference := from_pretrained(kind, tmp_path / "in")).save_pretrained(tmp_path / "theirs")

    def recomputing(model):
        model.model.layers = nn.ModuleList(map(checkpoint_wrapper, model.model.layers))
        return model

    def body(rank):
        model = sharded_on_meta(kind, config, shard=shard, adapt=recomputing)
        shoal.load_pretrained(tmp_path / "in", compiled := torch.compile(model, backend="eager"))
        assert_close(model(TOKENS).logits, reference(TOKENS).logits)
        shoal.save(tmp_path / "run", compiled)

    run(body, 2)
    shoal.export(tmp_path / "run", tmp_path / "ours")
    assert_same_folder(tmp_path / "ours", tmp_path / "theirs")


class Shuffle(rules.ConversionOps):
    """A rule that transformers does not have: a random series of steps that move elements."""

    def __init__(self, seed):
        self.seed = seed

    def convert(self, tensors, source_patterns, target_patterns, **_):
        choices = random.Random(self.seed)
        (tensor,) = next(iter(tensors.values()))
        if self.seed is None:
            return {target_patterns[0]: tensor * 2}
        shape = tensor.shape
        for _ in range(choices.randint(1, 4)):
            sizes = choices.sample([2, 3, 4, -1], 4)
            pieces = list(tensor.reshape(sizes).permute(choices.sample(range(4), 4)).chunk(2, choices.randrange(4)))
            pieces[0] = pieces[0].new_zeros(pieces[0].shape) if choices.random() < 0.1 else pieces[0]
            if pieces[0].shape != pieces[-1].shape:
                pieces = [piece.flatten() for piece in pieces]
            tensor = torch.cat(pieces[::-1], choices.randrange(pieces[0].dim()))
        return {target_patterns[0]: tensor.reshape(shape)}

    @property
    def reverse_op(self):
        return Shuffle(self.seed + 100)


def test_any_rule_that_moves_elements_is_followed_and_arithmetic_is_refused(tmp_path):
    kind, config = saved_model("LlamaForCausalLM", tmp_path / "in", intermediate_size=96)

    def use_rule(seed):
        rule = rules.WeightConverter("up_proj.weight", "up_proj.weight", [Shuffle(seed)])
        register_checkpoint_conversion_mapping("llama", [rule], overwrite=True)

    def body(rank):
        for seed in range(12):
            use_rule(seed)
            reference = from_pretrained(kind, tmp_path / "in")
            model = sharded_on_meta(kind, config, use_orig_params=seed % 2 == 0)
            shoal.load_pretrained(tmp_path / "in", model)
            assert_same_tensors(tensors_of(model), tensors_of(reference))
            shoal.save(tmp_path / "run", model)
            if rank == 0:
                shoal.export(tmp_path / "run", tmp_path / "ours", overwrite=True)
                reference.save_pretrained(tmp_path / "theirs")
                assert_same_folder(tmp_path / "ours", tmp_path / "theirs")
        use_rule(None)
        with pytest.raises(shoal.CheckpointError, match="makes model.layers.0.mlp.up_proj.weight .* computes with mul"):
            shoal.load_pretrained(tmp_path / "in", sharded_on_meta(kind, config))

    run(body, 3)


def test_a_rank_reads_only_its_own_experts(tmp_path):
    kind, config = saved_model("MixtralForCausalLM", tmp_path, intermediate_size=4096)

    def bytes_read():
        with open("/proc/self/io") as counters:
            return int(counters.readline().split()[1])

    def body(rank):
        shoal.load_pretrained(tmp_path, sharded_on_meta(kind, config))
        model, before = sharded_on_meta(kind, config), bytes_read()
        shoal.load_pretrained(tmp_path, model)
        return (bytes_read() - before) / (tmp_path / "model.safetensors").stat().st_size

    assert all(0.24 < share < 0.27 for share in run(body, 4))


@pytest.fixture
def untied(tmp_path):
    """As FLAN-T5 is published: its configuration ties the head, and its files do not."""
    _, config = saved_model("T5ForConditionalGeneration", tmp_path / "in", dropout_rate=0.0, decoder_start_token_id=0)

    def untie(tensors):
        # Only the last rank holds the element that differs.
        tensors["lm_head.weight"], tensors["encoder.embed_tokens.weight"] = (
            tensors["shared.weight"].clone() for _ in "ab"
        )
        tensors["lm_head.weight"][-1, -1] = 3

    rewrite(tmp_path / "in", untie)
    return config


def step(model, optimizer):
    model(TOKENS, labels=TOKENS).loss.backward()
    optimizer.step()
    optimizer.zero_grad()


@pytest.mark.filterwarnings("ignore:lm_head.weight is tied in the model but not in the files")
@pytest.mark.parametrize("shard", [lambda model: model, shoal.fully_shard, shoal.replicate, stock_fully_shard])
def test_a_head_that_the_files_untie_trains_resumes_and_exports(tmp_path, untied, shard):
    reference = from_pretrained(T5, tmp_path / "in")
    assert reference.lm_head.weight is not reference.shared.weight
    optimizer = torch.optim.SGD(reference.parameters(), 0.1, momentum=0.9)
    step(reference, optimizer), step(reference, optimizer)

    def job(on_meta):
        model = sharded_on_meta(T5, untied, shard=shard) if on_meta else T5(untied)
        if not on_meta:
            shard(model)
        return model, torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)

    def body(rank):
        for on_meta in (True, False):
            model, optimizer = job(on_meta)
            assert shoal.load_pretrained(tmp_path / "in", model) == []
            assert ties_of(model) == ties_of(reference)
            step(model, optimizer)
            shoal.save(tmp_path / "run", model, optimizer)
            model, optimizer = job(on_meta)
            shoal.load(tmp_path / "run", model, optimizer)
            step(model, optimizer)
            assert_close(tensors_of(model), tensors_of(reference))
        shoal.save(tmp_path / "run", model)

    run(body, 2)
    shoal.export(tmp_path / "run", tmp_path / "out")
    assert_close(tensors_of(from_pretrained(T5, tmp_path / "out")), tensors_of(reference))


def test_an_untied_head_works_under_mixed_precision(tmp_path, untied):
    wanted = from_pretrained(T5, tmp_path / "in")(TOKENS, labels=TOKENS).loss

    def body(rank):
        model = sharded_on_meta(T5, untied, mp_policy=shoal.MixedPrecisionPolicy(param_dtype=torch.bfloat16))
        with pytest.warns(UserWarning, match="became a unit of its own"):
            shoal.load_pretrained(tmp_path / "in", model)
        (loss := model(TOKENS, labels=TOKENS).loss).backward()
        assert_close(loss, wanted, rtol=0.02, atol=0)
        assert all(parameter.grad is not None for parameter in model.parameters())

    run(body, 2)


def test_a_tie_that_cannot_be_undone_is_refused_with_a_remedy_that_works(tmp_path, untied):
    def body(rank):
        flat = sharded_on_meta(T5, untied, use_orig_params=False)
        for model in (flat, nn.parallel.DistributedDataParallel(T5(untied))):
            with pytest.raises(shoal.CheckpointError, match="give lm_head.weight a parameter of its own"):
                shoal.load_pretrained(tmp_path / "in", model)

        def remedy(model):
            model.lm_head.weight = nn.Parameter(torch.empty_like(model.lm_head.weight))
            return model

        model = sharded_on_meta(T5, untied, adapt=remedy, use_orig_params=False)
        shoal.load_pretrained(tmp_path / "in", model)
        assert_same_tensors(tensors_of(model), tensors_of(from_pretrained(T5, tmp_path / "in")))

    run(body, 2)


def test_a_tie_that_the_model_has_lost_is_named_with_a_remedy_that_works(tmp_path):
    kind, config = saved_model("LlamaForCausalLM", tmp_path, tie_word_embeddings=True)
    with accelerate.init_empty_weights():
        lost, mended = kind(config), kind(config)
    with pytest.warns(UserWarning, match=r"would tie lm_head.weight to .* call tie_weights\(\)"):
        shoal.load_pretrained(tmp_path, lost)
    assert_same_tensors(tensors_of(lost), tensors_of(reference := from_pretrained(kind, tmp_path)))
    mended.tie_weights()
    shoal.load_pretrained(tmp_path, mended)
    assert_same_model(mended, reference)


@pytest.mark.parametrize(
    ("source", "target", "head"),
    [
        ("LlamaForCausalLM", "LlamaForSequenceClassification", ["score.weight"]),
        ("ViTForImageClassification", "ViTForImageClassification", ["classifier.weight", "classifier.bias"]),
    ],
)
def test_a_new_head_is_initialised_and_reported_only_when_asked(tmp_path, source, target, head):
    _, config = saved_model(source, tmp_path)
    config.num_labels, kind = 5, getattr(transformers, target)
    reference = from_pretrained(kind, tmp_path, num_labels=5, ignore_mismatched_sizes=True)

    def body(rank):
        model = sharded_on_meta(kind, config)
        with pytest.raises(shoal.CheckpointError, match=f"{head[0]} .* pass initialize_missing=True"):
            shoal.load_pretrained(tmp_path, model)
        before = torch.manual_seed(1 + rank).get_state()
        with pytest.warns(UserWarning) as notes:
            assert shoal.load_pretrained(tmp_path, model, initialize_missing=True).initialized == head
        assert f"do not give {head[0]}" in str(notes[0].message) and torch.equal(torch.get_rng_state(), before)
        assert_same_model(model, reference)

        config.intermediate_size += 1
        with pytest.raises(shoal.CheckpointError, match="has the shape"):
            shoal.load_pretrained(tmp_path, sharded_on_meta(kind, config), initialize_missing=True)
        with pytest.raises(shoal.CheckpointError, match="hold no tensor of a T5Model"):
            shoal.load_pretrained(tmp_path, transformers.T5Model(tiny_config(T5)), initialize_missing=True)
        with pytest.raises(ValueError, match="needs a model of transformers"):
            shoal.load_pretrained(tmp_path, nn.Linear(1, 1), initialize_missing=True)

    run(body, 2)


def test_a_lost_expert_is_an_error(tmp_path):
    kind, config = saved_model("MixtralForCausalLM", tmp_path)
    rewrite(tmp_path, lambda tensors: tensors.pop("model.layers.1.block_sparse_moe.experts.2.w2.weight"))
    with pytest.raises(shoal.CheckpointError, match=r"layers.1.mlp.experts.down_proj has the shape \[3,"):
        shoal.load_pretrained(tmp_path, kind(config), initialize_missing=True)


def test_an_unknown_dtype_matters_only_if_the_model_needs_the_tensor(tmp_path):
    header = {
        "weight": {"dtype": "F32", "shape": [1, 1], "data_offsets": [0, 4]},
        "bias": {"dtype": "F4", "shape": [1], "data_offsets": [4, 5]},
    }
    text = json.dumps(header).encode()
    (tmp_path / "model.safetensors").write_bytes(struct.pack("<Q", len(text)) + text + struct.pack("<fB", 2.5, 0))
    with pytest.warns(UserWarning, match="no place for 1 tensors"):
        assert shoal.load_pretrained(tmp_path, model := nn.Linear(1, 1, bias=False)) == ["bias"]
    assert model.weight.item() == 2.5
    with pytest.raises(shoal.CheckpointError, match="bias has the dtype F4"):
        shoal.load_pretrained(tmp_path, nn.Linear(1, 1))


def test_a_resumed_job_exports_the_names_and_settings_that_were_published(tmp_path):
    kind, config = saved_model("GPT2LMHeadModel", tmp_path / "in")
    transformers.GenerationConfig(max_new_tokens=3, suppress_tokens=[5]).save_pretrained(tmp_path / "in")
    bert, bert_config = saved_model("BertForMaskedLM", tmp_path / "bert")
    old_names = lambda tensors: [name for name in tensors if name.endswith("LayerNorm.bias")]
    rewrite(tmp_path / "bert", lambda all: all.update({name[:-4] + "beta": all.pop(name) for name in old_names(all)}))

    for name, family, settings in (("in", kind, config), ("bert", bert, bert_config)):
        shoal.load_pretrained(tmp_path / name, model := family(settings))
        shoal.save(tmp_path / "run", model)
        shoal.load(tmp_path / "run", resumed := family(settings))
        shoal.save(tmp_path / "run", resumed)
        shoal.export(tmp_path / "run", tmp_path / f"{name}-out")
        assert_same_folder(tmp_path / f"{name}-out", tmp_path / name)

    own = kind(config)
    own.generation_config.max_new_tokens = 9
    shoal.load_pretrained(tmp_path / "in", own)
    assert own.generation_config.max_new_tokens == 9


def test_an_export_has_parts_above_a_size_and_leaves_no_stale_ones(tmp_path):
    kind, _ = saved_model("MixtralForCausalLM", tmp_path / "in")
    reference, out = from_pretrained(kind, tmp_path / "in"), tmp_path / "out"
    shoal.save(tmp_path / "run", reference)
    out.mkdir()
    (out / "model-notes.safetensors.txt").write_text("mine")
    (out / "model-00009-of-00009.safetensors.shoal-draft").write_text("left by a killed export")
    for size, limit in (("20KB", 20_000), (100_000, 100_000), (None, None), ("64KiB", 65_536), (1, 1)):
        shoal.export(tmp_path / "run", out, overwrite=True, max_shard_size=size)
        others = {"config.json", "generation_config.json", "model-notes.safetensors.txt"}
        if size is None:
            assert set(os.listdir(out)) == others | {"model.safetensors"}
        else:
            index = json.loads((out / "model.safetensors.index.json").read_text())
            assert set(os.listdir(out)) == others | {"model.safetensors.index.json", *index["weight_map"].values()}
            total = sum(tensor.nbytes for tensor in files_of(out).values())
            assert index["metadata"] == {"total_parameters": reference.num_parameters(), "total_size": total}
            for part in map(safetensors.torch.load_file, out.glob("*.safetensors")):
                assert len(part) == 1 or sum(tensor.nbytes for tensor in part.values()) <= limit
        assert_same_model(from_pretrained(kind, out), reference)
        with pytest.raises(shoal.CheckpointError, match="overwrite=True, or --overwrite"):
            shoal.export(tmp_path / "run", out)
    for size in ("large", 0):
        with pytest.raises(ValueError, match="max_shard_size must be"):
            shoal.export(tmp_path / "run", out, max_shard_size=size)


def test_a_model_with_code_of_its_own_exports_that_too(tmp_path):
    (tmp_path / "in").mkdir()
    (tmp_path / "in/own.py").write_text(
        "import torch, transformers\n"
        "class Config(transformers.PreTrainedConfig):\n"
        "    model_type = 'own'\n"
        "class Model(transformers.PreTrainedModel):\n"
        "    config_class = Config\n"
        "    def __init__(self, config):\n"
        "        super().__init__(config)\n"
        "        self.layer = torch.nn.Linear(2, 2)\n"
        "        self.post_init()\n"
    )
    classes = {"AutoConfig": "own.Config", "AutoModel": "own.Model"}
    (tmp_path / "in/config.json").write_text(json.dumps({"model_type": "own", "auto_map": classes}))

    def body(rank):
        transformers.dynamic_module_utils.HF_MODULES_CACHE = str(tmp_path / "modules")
        config = transformers.AutoConfig.from_pretrained(tmp_path / "in", trust_remote_code=True)
        model = shoal.fully_shard(transformers.AutoModel.from_config(config, trust_remote_code=True))
        shoal.save(tmp_path / "run", model)
        shoal.export(tmp_path / "run", tmp_path / "out")
        exported = transformers.AutoModel.from_pretrained(tmp_path / "out", trust_remote_code=True)
        assert torch.equal(exported.layer.weight, whole(model.layer.weight))

    run(body, 1)
    assert (tmp_path / "out/own.py").read_text() == (tmp_path / "in/own.py").read_text()
