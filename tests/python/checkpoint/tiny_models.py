"""Makes a tiny configuration for any family of transformers, by shrinking its default one."""

import re

import torch
import transformers
from transformers.models.auto import modeling_auto

TASKS = {
    "causal": ["CAUSAL_LM"],
    "masked": ["MASKED_LM"],
    "sequence-to-sequence": ["SEQ_TO_SEQ_CAUSAL_LM"],
    "vision": ["IMAGE_CLASSIFICATION", "IMAGE_TEXT_TO_TEXT", "OBJECT_DETECTION", "SEMANTIC_SEGMENTATION"],
    "speech": ["CTC", "SPEECH_SEQ_2_SEQ", "AUDIO_CLASSIFICATION"],
}
VOCABULARY = 99
MOST_ELEMENTS = 30_000_000

_LAYERS = r"(^|_)(n|num|number)_\w*(layers?|blocks)$|^(en|de)coder_layers$|^(vision_)?depth$|^layers$"
# The first pattern that matches a setting's name gives its largest value.
_LIMITS = [
    (r"vocab", VOCABULARY),
    (r"per_tok|top_?k|^moe_k$", 2),
    (r"shared_experts?$", 1),
    (r"^(n|num|topk)_group$|first_k_dense|num_dense_layers", 1),
    (r"experts?$", 4),
    (r"(^|_)(n|num)_\w*heads?(_kv)?$|attention_heads$|query_groups$", 2),
    (r"head_(dim|size)$|^d_(kv|head)$|kv_channels|rotary_dim|lora_rank", 16),
    (r"intermediate|ffn|d_inner|d_ff$|^dff$|mlp_dim", 48),
    (r"hidden|embed(ding)?_(dim|size)|^d_(model|embed)$|^n_embd$|(^|_)dim$|width$|projection|d_model", 32),
    (r"position|seq_len|n_ctx|context_length", 64),
]

_ROPE = {"rope_type": "default", "rope_theta": 10000.0}
_MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 16}
_EXPERTS = {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2}
_SMALL_VQ = {"base_channels": 32, "channel_multiplier": [1, 1], "num_res_blocks": 1, "num_embeddings": 32}
# Settings whose defaults are unusable, or must agree with others. The keys begin the names of configuration classes.
_FIXES = {
    "Bamba": _MAMBA,
    "GraniteMoeHybrid": _MAMBA,
    "FalconH1": _MAMBA | {"mamba_d_ssm": 64},
    "Mamba2": {"num_heads": 4},
    "CohereCompassText": {"rope_parameters": {"full_attention": _ROPE | {"mrope_section": [3, 3, 2]}}},
    "Cosmos3EdgeText": {"rope_parameters": _ROPE | {"mrope_section": [4, 2, 2]}},
    "Ernie4_5_VLMoeText": {"head_dim": 128, "hidden_size": 256},
    "HYV4": {"qk_rope_head_dim": 64},
    "DbrxAttention": {"rope_theta": 10000.0},
    "Dots1": _EXPERTS,
    "HunYuan": {"head_dim": 16},
    "MinistralConfig": {"head_dim": 16},
    "NemotronConfig": {"num_key_value_heads": 2},
    "MoonshineStreamingConfig": {"num_key_value_heads": 2},
    "Lfm2Moe": {"layer_types": ["conv", "full_attention"]},
    "DeepseekOcr2Text": _EXPERTS | {"mlp_layer_types": ["dense", "sparse"]},
    "Kolibri1_1": {
        "index_layers": [1],
        "index_num_heads": 1,
        "layer_types": ["sliding_attention", "indexed_attention"],
        "kv_source_layers": [0, 1],
    },
    "Glm5NextText": {"index_topk": 16},
    "Qwen4ExpText": {
        "indexer_n_heads": 2,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 16,
        "indexer_budget": 8,
        "indexer_compress_ratio": 2,
    },
    "EsmConfig": {"vocab_size": VOCABULARY, "pad_token_id": 1},
    "Wav2Vec2": {"vocab_size": VOCABULARY},
    "Apertus1p5Config": {"image_token_offset": 20, "audio_token_offset": 52},
    "DiffusionGemmaText": {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 8},
    "Perceiver": {"d_latents": 32, "num_latents": 8, "num_self_attends_per_block": 1, "num_cross_attention_heads": 1},
    "EfficientNet": {"width_coefficient": 0.25, "depth_coefficient": 0.5, "hidden_dim": 320},
    "ChameleonConfig": {"vocabulary_map": {"<image>": 3}},
    "Emu3Config": {"vocabulary_map": {"<image>": 3}},
    "ChameleonVQ": _SMALL_VQ,
    "Emu3VQ": _SMALL_VQ,
    "JanusVQ": _SMALL_VQ,
    "Granite4VisionConfig": {"downsample_rate": "1/2", "deepstack_layer_map": [[-1, 0]]},
    "VibeVoiceAsrConfig": {"acoustic_tokenizer_chunk_size": 3200},
    "VibeVoiceAcoustic": {"num_filters": 2},
    "VibeVoiceSemantic": {"num_filters": 2},
    "MimiConfig": {"upsample_groups": 32, "num_filters": 4},
    "Gemma3nText": {"num_kv_shared_layers": 0, "activation_sparsity_pattern": [0.0, 0.0]},
    "ReformerConfig": {"axial_pos_embds_dim": [16, 16]},
}


def families():
    """The name of each class, with its task."""
    found = {}
    for task, mappings in TASKS.items():
        for mapping in mappings:
            for names in getattr(modeling_auto, f"MODEL_FOR_{mapping}_MAPPING_NAMES").values():
                for name in [names] if isinstance(names, str) else names:
                    found.setdefault(name, task)
    return found


def tiny_config(kind):
    """The smallest of a few attempts that the family accepts. Raises the first one's error if it accepts none."""
    errors = []
    for layers, shrinks_widths in ((2, True), (4, True), (None, True), (2, False), (1, False)):
        try:
            config = _default_config(kind)
            _shrink(config, layers, shrinks_widths)
            config = type(config).from_dict(_without_layers_own(config.to_diff_dict()))
            with torch.device("meta"):
                model = kind(config)
            if (size := sum(each.numel() for each in (*model.parameters(), *model.buffers()))) > MOST_ELEMENTS:
                name, _ = max(model.state_dict().items(), key=lambda item: item[1].numel())
                raise ValueError(f"it still has {size} elements, the most in {name}")
            return config
        except Exception as error:
            errors.append(error)
    raise errors[0]


def _default_config(kind):
    """Some families are only a frame for others, or take a backbone from timm by default."""
    bert, name = transformers.BertConfig, kind.config_class.__name__
    encoders = {
        "EncoderDecoderConfig": bert,
        "VisionEncoderDecoderConfig": transformers.ViTConfig,
        "SpeechEncoderDecoderConfig": transformers.Wav2Vec2Config,
    }
    if name in encoders:
        return kind.config_class.from_encoder_decoder_configs(encoders[name](), bert())
    if name == "Gemma4AssistantConfig":
        text = transformers.Gemma4TextConfig(hidden_size_per_layer_input=0, vocab_size_per_layer_input=0)
        return kind.config_class(text_config=text)
    config = kind.config_class()
    if isinstance(getattr(config, "backbone_config", None), transformers.TimmBackboneConfig):
        config.backbone_config = transformers.ResNetConfig(out_features=["stage2", "stage3", "stage4"])
    if config.model_type == "reformer":
        config.is_decoder = "LMHead" in kind.__name__
    if config.model_type == "sapiens2":
        config._out_features, config._out_indices = ["stage1"], [1]
    if kind.__name__ == "BeitForSemanticSegmentation":
        config.stage_names = ["stem", "stage1", "stage2", "stage3", "stage4"]
        config._out_features, config._out_indices = config.stage_names[1:], [1, 2, 3, 4]
    return config


def _shrink(config, layers, shrinks_widths):
    settings = vars(config)
    depths = {value for key, value in settings.items() if type(value) is int and re.search(_LAYERS, key)}
    for key, value in list(settings.items()):
        if isinstance(value, transformers.PreTrainedConfig):
            _shrink(value, layers, shrinks_widths)
        elif type(value) is int:
            settings[key] = _shrunk(key, value, layers, shrinks_widths)
        elif isinstance(value, list | tuple) and value:
            if layers and len(value) in depths and len(value) > layers and re.search("layer|intermediate|conv_", key):
                value = [*value[: layers - 1], value[-1]]
            if all(type(item) is int for item in value):
                value = [_shrunk(key, item, layers, shrinks_widths, listed=True) for item in value]
            settings[key] = type(settings[key])(value)
    if config.model_type == "granite4_vision":
        config.vision_config.hidden_size = 64
    for start, fixes in _FIXES.items():
        if type(config).__name__.startswith(start) and shrinks_widths:
            settings.update(fixes)


def _without_layers_own(settings):
    """Settings for single layers are made again from the others."""
    kept = {key: value for key, value in settings.items() if key != "per_layer_config"}
    return {key: _without_layers_own(value) if isinstance(value, dict) else value for key, value in kept.items()}


def _shrunk(key, value, layers, shrinks_widths, listed=False):
    if re.search(r"token_(id|index)s?$|^(pad|unk|mask)_index$", key):
        return value if value < VOCABULARY else 3 + value % (VOCABULARY - 3)
    if re.search(_LAYERS, key) or key == "depths":
        return min(value, layers or value)
    for pattern, limit in _LIMITS if shrinks_widths else _LIMITS[:5]:
        if re.search(pattern, key) and not (listed and "layer" in key):
            return min(value, limit)
    is_large = value >= 256 and re.search(r"size|dim|channels|features|buckets", key) and "image" not in key
    return 32 if shrinks_widths and is_large else value
