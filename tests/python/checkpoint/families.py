"""Compares what Shoal makes of a Hugging Face model with what transformers does."""

import json
import warnings

import safetensors.torch
import torch
from checkpoint_jobs import whole

import shoal
from harness import run


class Refused(Exception):
    """Holds who refused, and why."""


def sharded_on_meta(kind, config, *, shard=shoal.fully_shard, adapt=lambda model: model, **options):
    with torch.device("meta"):
        model = kind(config)
    blocks = [module for module in model.modules() if type(module).__name__ in model._no_split_modules]
    model = adapt(model)
    for block in reversed(blocks):
        shard(block, **options)
    shard(model, **options)
    return model.eval()


def randomised(model):
    """No two tensors are alike, so that none can pass for another."""
    with torch.no_grad():
        for tensor in model.state_dict().values():
            if tensor.is_floating_point():
                tensor.uniform_(0.01, 0.2)
    return model


def tensors_of(model):
    """Also the buffers that are not persistent, and the tensors that modules keep as plain attributes."""
    found = dict(model.named_buffers(remove_duplicate=False)) | model.state_dict()
    for path, module in model.named_modules():
        found |= {f"{path}.{key}": value for key, value in vars(module).items() if torch.is_tensor(value)}
    return {name: whole(tensor) for name, tensor in found.items()}


def ties_of(model):
    names = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        names.setdefault(id(parameter), set()).add(name)
    return sorted(map(sorted, names.values()))


def assert_same_tensors(got, wanted):
    assert got.keys() == wanted.keys(), f"these are on one side only: {sorted(got.keys() ^ wanted.keys())[:4]}"
    for name, tensor in wanted.items():
        assert (got[name].dtype, got[name].device) == (tensor.dtype, tensor.device), f"{name} is of another type"
        assert tensor.is_meta or torch.equal(got[name], tensor), f"{name} differs"


def assert_same_model(got, wanted):
    assert_same_tensors(tensors_of(got), tensors_of(wanted))
    assert ties_of(got) == ties_of(wanted), "the ties differ"
    if wanted.can_generate():
        assert got.generation_config == wanted.generation_config, "the generation configs differ"


def files_of(folder):
    return {
        name: tensor
        for path in folder.glob("*.safetensors")
        for name, tensor in safetensors.torch.load_file(path).items()
    }


def differences(ours, theirs, path=""):
    if isinstance(ours, dict) and isinstance(theirs, dict):
        return [each for key in ours | theirs for each in differences(ours.get(key), theirs.get(key), f"{path}/{key}")]
    # Whether transformers notes the dtype in a part of a part depends on how the family builds it.
    unnoted = theirs is None and path.endswith("/dtype") and path.count("/") > 2
    return [] if ours == theirs or unnoted else [f"{path}: {ours} for {theirs}"]


def assert_same_folder(got, wanted):
    assert_same_tensors(files_of(got), files_of(wanted))
    for path in wanted.glob("*config.json"):
        ours, theirs = (json.loads((folder / path.name).read_text()) for folder in (got, wanted))
        different = differences(ours, theirs)
        assert not different, f"{path.name} differs in {different}"


def from_pretrained(kind, folder, **options):
    """Seeded, for the tensors that it initialises."""
    torch.manual_seed(1)
    return kind.from_pretrained(folder, **options)


def check_family(kind, config, folder, ranks=2):
    try:
        torch.manual_seed(0)
        (original := randomised(kind(config))).save_pretrained(folder / "in", max_shard_size="200KB")
        reference = from_pretrained(kind, folder / "in")
        reference.save_pretrained(folder / "theirs")
    except Exception as error:
        raise Refused("refused by transformers", error) from error
    config = kind.config_class.from_pretrained(folder / "in")
    # An initialiser may write over what from_pretrained has just loaded. The files' values are the right ones.
    opened, saved = reference.state_dict(), original.state_dict()
    written = saved.keys() - reference._keys_to_ignore_on_save
    spoilt = {name: saved[name] for name in written if not torch.equal(opened[name], saved[name].to(opened[name]))}
    for name, values in spoilt.items():
        opened[name].copy_(values)

    def body(rank):
        try:
            model = sharded_on_meta(kind, config)
        except Exception as error:
            return f"it cannot be sharded: {error}"
        torch.manual_seed(1 + rank)
        with warnings.catch_warnings(record=True) as notes:
            warnings.simplefilter("always")
            try:
                unused = shoal.load_pretrained(folder / "in", model)
            except (shoal.CheckpointError, ValueError) as error:
                return str(error)
        assert not unused, f"no place was found for {unused[:3]}"
        shoal.save(folder / "run", model)
        if partial := [str(note.message) for note in notes if "steps of its own" in str(note.message)]:
            assert_same_tensors(tensors_of(model), tensors_of(reference))
            return partial[0]
        assert_same_model(model, reference)

    if refusal := run(body, ranks)[0]:
        raise Refused("refused by Shoal", refusal)
    if spoilt:
        raise Refused(
            "changed by transformers", f"from_pretrained does not give the saved {min(spoilt)}, and Shoal does"
        )
    try:
        shoal.export(folder / "run", folder / "ours")
    except shoal.CheckpointError as error:
        raise Refused("refused by Shoal", error) from error
    assert_same_folder(folder / "ours", folder / "theirs")
    assert_same_model(from_pretrained(kind, folder / "ours"), reference)
