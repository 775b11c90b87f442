"""Fetches a published Llama, tokenizes a text file, and has the C++ program `llama` fine-tune one on the other.

The result is a folder that transformers opens. Options that are not listed here go to that program.
"""

import argparse
import array
import json
import shutil
import subprocess
import sys
from pathlib import Path

from huggingface_hub import snapshot_download
from read_text import InputError, read_text
from tokenizers import Tokenizer

REPOSITORY = Path(__file__).resolve().parents[1]
BESIDE_WEIGHTS = ["generation_config.json", "special_tokens_map.json", "tokenizer.json", "tokenizer_config.json"]


def fine_tune(arguments: argparse.Namespace, others: list[str]) -> None:
    text, output, result = read_text(arguments.text), arguments.output, arguments.output / "model"
    if not (source := Path(arguments.model)).is_dir():
        source = Path(snapshot_download(arguments.model, allow_patterns=["*.json", "model*.safetensors"]))
    if source.resolve() == result.resolve():
        raise InputError(f"the result would replace {source}; choose a new --output")
    tokenizer = Tokenizer.from_str((source / "tokenizer.json").read_text(encoding="utf-8"))
    tokenizer.no_truncation()
    tokenizer.no_padding()
    output.mkdir(parents=True, exist_ok=True)
    (output / "tokens.bin").write_bytes(array.array("q", tokenizer.encode(text).ids))

    ranks = arguments.ranks or max(2, arguments.tensor_parallel)
    launcher = [arguments.programs / "shoal", "run", "-n", ranks, arguments.programs / "llama"]
    files = ["--model", source, "--tokens", output / "tokens.bin", "--output", output]
    command = [*launcher, *files, "--tensor-parallel", arguments.tensor_parallel, *others]
    if status := subprocess.run(list(map(str, command)), check=False).returncode:
        sys.exit(status)

    # The weights were trained and exported in float32, whatever they were published in.
    config = json.loads((source / "config.json").read_bytes()) | {"dtype": "float32", "torch_dtype": "float32"}
    (result / "config.json").write_text(json.dumps(config, indent=2) + "\n")
    for name in BESIDE_WEIGHTS:
        (result / name).unlink(missing_ok=True)
        if (source / name).exists():
            shutil.copyfile(source / name, result / name)
    sample = array.array("q", (output / "sample.bin").read_bytes())
    print(f"\nsample:\n{tokenizer.decode(sample.tolist())}\n\nexported to {result}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, add_help=False, allow_abbrev=False)
    for flag, default, meaning in (
        ("--model", "HuggingFaceTB/SmolLM2-135M", "a Llama: its name on the Hub, or a folder"),
        ("--text", REPOSITORY / "docs/engine.md", "the text file to train on"),
        ("--output", Path("finetuned-llama"), "the folder for the result, which replaces an earlier one"),
        ("--tensor-parallel", 1, "the ranks that divide each layer"),
        ("--ranks", 0, "all ranks, or 0 for two or --tensor-parallel, whichever is more"),
        ("--programs", REPOSITORY / "build/release/bin", "the folder with shoal and llama"),
    ):
        parser.add_argument(flag, type=type(default), default=default, help=f"{meaning} (default: {default})")
    arguments, others = parser.parse_known_args()
    try:
        if {"-h", "--help"} & set(others):
            print(parser.format_help(), flush=True)
            subprocess.run([arguments.programs / "llama", "--help"], check=True)
        else:
            fine_tune(arguments, others)
    except (InputError, OSError, ValueError) as error:
        sys.exit(f"llama: {error}")


if __name__ == "__main__":
    main()
