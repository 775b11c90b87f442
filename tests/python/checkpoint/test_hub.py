"""Names on the Hub, with the real client reading its cache."""

import huggingface_hub.constants
import pytest
import transformers
from families import assert_same_model, from_pretrained, sharded_on_meta
from tiny_models import tiny_config

import shoal
from harness import run

KIND = transformers.LlamaForCausalLM


def test_a_name_is_looked_up_on_the_hub_unless_it_is_a_local_path(tmp_path, monkeypatch):
    config, repository, commit = tiny_config(KIND), tmp_path / "cache/models--someone--tiny", "0123456789" * 4
    KIND(config).save_pretrained(repository / "snapshots" / commit, max_shard_size="20KB")
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.chdir(tmp_path)

    def body(rank):
        model = sharded_on_meta(KIND, config)
        with pytest.raises(FileNotFoundError, match="someone/else does not exist, and the Hub gave no model"):
            shoal.load_pretrained("someone/else", model)
        shoal.load_pretrained("someone/tiny", model)
        assert_same_model(model, from_pretrained(KIND, "someone/tiny"))

    run(body, 2)
    KIND(config).save_pretrained("someone/tiny")
    run(body, 2)
