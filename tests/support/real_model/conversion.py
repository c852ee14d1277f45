"""Convert a SmolLM2 checkpoint to the 8-bit GGUF file that llama.cpp loads."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gguf
import ml_dtypes  # noqa: F401  (importing it lets numpy read the checkpoint's bfloat16)
import numpy as np
from safetensors.numpy import load_file

QUANTIZATION = gguf.GGMLQuantizationType.Q8_0

Json = dict[str, Any]


def write_gguf(fetch: Callable[[str], Path], destination: Path) -> None:
    """Write the model to `destination`; `fetch` gives the local path of a checkpoint file by name."""
    config, tokenizer, tokenizer_config = (
        json.loads(fetch(name).read_bytes()) for name in ("config.json", "tokenizer.json", "tokenizer_config.json")
    )
    writer = gguf.GGUFWriter(destination, gguf.MODEL_ARCH_NAMES[gguf.MODEL_ARCH.LLAMA])
    _add_architecture(writer, config)
    _add_tokenizer(writer, config, tokenizer)
    writer.add_chat_template(tokenizer_config["chat_template"])
    _add_weights(writer, config, load_file(fetch("model.safetensors")))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _add_architecture(writer: gguf.GGUFWriter, config: Json) -> None:
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(float(config["rope_theta"]))


def _add_tokenizer(writer: gguf.GGUFWriter, config: Json, tokenizer: Json) -> None:
    token_ids = tokenizer["model"]["vocab"]
    tokens = sorted(token_ids, key=token_ids.get)
    control_ids = {added["id"] for added in tokenizer["added_tokens"]}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types(
        [gguf.TokenType.CONTROL if token_ids[token] in control_ids else gguf.TokenType.NORMAL for token in tokens]
    )
    writer.add_token_merges(tokenizer["model"]["merges"])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    # The chat template already opens with the start token.
    writer.add_add_bos_token(False)


def _add_weights(writer: gguf.GGUFWriter, config: Json, checkpoint: dict[str, np.ndarray]) -> None:
    gguf_names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    rotated_heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    for name, stored in checkpoint.items():
        weight = stored.astype(np.float32)
        if heads := rotated_heads.get(name.split(".")[-2]):
            weight = _pair_rotary_rows(weight, heads)
        gguf_name = gguf_names.get_name(name, try_suffixes=[".weight"])
        if weight.ndim == 1:  # llama.cpp takes the norms at full precision only
            writer.add_tensor(gguf_name, weight)
        else:
            writer.add_tensor(gguf_name, gguf.quantize(weight, QUANTIZATION), raw_dtype=QUANTIZATION)


def _pair_rotary_rows(weight: np.ndarray, heads: int) -> np.ndarray:
    """The checkpoint rotates row i of a head with row i + half; llama.cpp rotates neighbouring rows."""
    row_order = np.arange(len(weight)).reshape(heads, 2, -1).transpose(0, 2, 1).ravel()
    return weight[row_order]
