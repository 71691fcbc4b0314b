"""Make a tiny model of any transformers architecture from its default config, and a batch."""

import copy
import inspect
import re
from functools import partial
from itertools import product

import torch
import transformers as hf
from torch import nn

WIDTH, HEADS, VOCABULARY, SIDE, TOKENS = 32, 2, 128, 32, 12
MOST_PARAMETERS = 40_000_000

WIDTHS = (
    r"(\w+_)?(hidden_size|hidden_dim|embed_dim|embedding_size|embedding_dim)|d_model|n_embd|dim"
    r"|emb_dim|d_embed|word_embed_proj_dim|projection_dim|lru_width|pooler_fc_size"
)
HEAD_SIZES = r"(\w+_)?head_dim|d_kv|d_head|dim_head|kv_channels|rotary_dim"
SIZES = {
    WIDTHS: WIDTH,
    r"(\w+_)?(intermediate_size|ffn_dim|ffn_hidden_size)(_mlp)?|d_ff|d_inner|n_inner|dff"
    r"|mlp_dim|dim_ff": 2 * WIDTH,
    r"(\w+_)?(attention_head|num_head|key_value_head)s?|n_heads?|num_kv_heads": HEADS,
    HEAD_SIZES: WIDTH // HEADS,
    r"(q|kv)_lora_rank": 8,
    r"(\w+_)?(num_hidden_layers|num_layers|n_layers?)|(num_)?(en|de)coder_layers|depth": 4,
    r"(num|n|moe_num)_(local_|routed_)?experts": 4,
    r"num_experts_per_tok(en)?|moe_topk|moe_k|top_k_experts": 2,
    r"n_groups?|topk_group|first_k_dense_replace": 1,
    r"(\w+_)?vocab_size(_per_layer_input)?": VOCABULARY,
    r"max_position_embeddings|n_positions|max_source_positions": 64,
    r"(mamba_)?chunk_size": 4,
}
DEPTH = r"(\w+_)?(layers|n_layer)|depth"
NEEDED = (
    "vocab_size",
    "num_experts_per_tok",
    "n_routed_experts",
    "head_dim",
    "num_key_value_heads",
)


def kinds():
    return sorted(hf.models.auto.modeling_auto.MODEL_MAPPING_NAMES)


def tiny(kind, head=hf.AutoModel):
    """Return a model in training mode, and a batch that it has run on. Where sizes depend on each
    other in ways that are not known here, fewer of them are changed."""
    problem = None
    for sizing, is_whole in product((_all_sizes, _whole_heads, _only_depth), (True, False)):
        try:
            torch.manual_seed(0)
            config = _shrunk(hf.AutoConfig.for_model(kind), sizing, is_whole)
            with torch.device("meta"):
                if (count := head.from_config(config).num_parameters()) > MOST_PARAMETERS:
                    raise ValueError(f"it still has {count:,} parameters")
            model = head.from_config(config).float()
            batch = _batch_that_runs(copy.deepcopy(model).eval())
            return model.train(), batch
        except Exception as cause:
            problem = problem or cause
    raise LookupError(f"{type(problem).__name__}: {problem}")


def lower_half(model):
    """Return the names of the first half of its parts, which are the blocks in its lists, and the
    largest modules that hold no such list."""

    def is_list(module):
        return isinstance(module, nn.ModuleList | nn.Sequential) and len(module) > 1

    def parts(prefix, module):
        for name, child in module.named_children():
            if not is_list(module) and any(map(is_list, child.modules())):
                yield from parts(f"{prefix}{name}.", child)
            elif next(child.parameters(), None) is not None:
                yield prefix + name

    names = list(parts("", model))
    return names[: len(names) // 2]


def with_ties(model, names):
    """Add the modules that share a parameter with these."""
    held = {id(p) for name in names for p in model.get_submodule(name).parameters()}
    sharing = (
        name.rpartition(".")[0]
        for name, parameter in model.named_parameters(remove_duplicate=False)
        if id(parameter) in held and not name.startswith(tuple(f"{n}." for n in names))
    )
    return [*names, *dict.fromkeys(sharing)]


def _all_sizes(given, key):
    return next((size for pattern, size in SIZES.items() if re.fullmatch(pattern, key)), None)


def _whole_heads(given, key):
    """Keep the size of a head, on which rotary embeddings and other keys may depend."""
    width, heads = given.get("hidden_size"), given.get("num_attention_heads")
    if re.fullmatch(WIDTHS, key) and type(width) is type(heads) is int:
        return HEADS * (given.get("head_dim") or width // heads)
    return None if re.fullmatch(HEAD_SIZES, key) else _all_sizes(given, key)


def _only_depth(given, key):
    if re.fullmatch(DEPTH, key):
        return 2
    return VOCABULARY if key.endswith("vocab_size") else None


def _shrunk(config, sizing, is_whole):
    """Unless `is_whole`, what is not changed here is left for the config to work out again."""
    given = config.to_dict()
    size_of = partial(sizing, given)
    depths = {v for key, v in given.items() if re.fullmatch(DEPTH, key) and type(v) is int}
    changes = {"use_cache": False} if "use_cache" in given else {}
    for key, value in given.items():
        if isinstance(inner := vars(config).get(key), hf.PreTrainedConfig):
            changes[key] = _shrunk(inner, sizing, is_whole).to_dict()
        elif (type(value) is int or (value is None and key in NEEDED)) and size_of(key):
            changes[key] = min(size_of(key) if value is None else value, size_of(key))
        elif type(value) is int and re.search(r"token_(id|index)$", key) and value >= VOCABULARY:
            changes[key] = VOCABULARY - 1 - len(changes) % 16
        elif key.endswith("layerdrop"):  # Its draws follow dropout's, which a freeze turns off.
            changes[key] = 0.0
        elif key == "pad_token_id" and value is None:
            changes[key] = 0
        elif key == "image_size" and type(value) is type(given.get("patch_size")) is int:
            changes[key] = value if "depths" in given else given["patch_size"] * 4
        elif isinstance(value, list | tuple):
            if len(value) in depths and len(value) > size_of("num_layers"):
                value = changes[key] = value[: size_of("num_layers")]
            most = 2 if key == "depths" else size_of(key.removesuffix("s"))
            if most and _are_sizes(value):
                changes[key] = [min(size, most) for size in value]
    kept = {key: value for key, value in given.items() if is_whole and not _is_derived(key, given)}
    return type(config)(**kept | {k: v for k, v in changes.items() if not _is_derived(k, given)})


def _is_derived(key, given):
    is_of_stages = "stage_names" in given and re.fullmatch(
        r"stage_names|_?out_(feature|indice)s", key
    )
    return is_of_stages or key == "per_layer_config"


def _are_sizes(values):
    return all(type(value) is int for value in values)


def _batch_that_runs(model):
    problem = ValueError(f"its input, {model.main_input_name}, is of no known kind")
    for number, batch in enumerate(_batches(model)):
        try:
            with torch.no_grad():
                model(**batch)
        except Exception as cause:
            problem = problem if number else cause
        else:
            return batch
    raise problem


def _batches(model):
    config, takes = model.config, inspect.signature(model.forward).parameters
    vision = getattr(config, "vision_config", None) or config
    side = getattr(vision, "image_size", None) or 2 * SIDE
    sides = list(side) if isinstance(side, list | tuple) else [side, side]
    channels = getattr(vision, "num_channels", 3)
    known = getattr(config.get_text_config(), "vocab_size", None) or VOCABULARY
    ids = torch.randint(5, min(100, known), (2, TOKENS))
    text = {"input_ids": ids} if "input_ids" in takes else {}
    if text and "attention_mask" in takes:
        text["attention_mask"] = (torch.arange(TOKENS) < torch.tensor([[TOKENS], [7]])).long()
    answer = {"decoder_input_ids": ids[:, :5]} if "decoder_input_ids" in takes else {}
    bins, frames = getattr(config, "num_mel_bins", 80), getattr(config, "num_frames", 2)
    others = [
        ("pixel_values", (2, channels, *sides)),
        ("pixel_values", (2, frames, channels, *sides)),
        ("pixel_values_videos", (2, frames, channels, *sides)),
        ("input_values", (2, 4000)),
        ("input_values", (2, 1, 4000)),
        ("input_values", (2, getattr(config, "max_length", None) or 1, bins)),
        ("input_features", (2, bins, 128)),
        ("input_features", (2, bins, 3000)),
        ("input_features", (2, 64, getattr(config, "feature_projection_input_dim", bins))),
    ]
    for key, shape in others:
        if key in takes:
            yield text | answer | {key: torch.randn(shape)}
    if text:
        yield text | answer
