"""Downloads SmolLM2 into DIR and converts it to DIR/model.gguf, for tests against llama.cpp."""

import json
import sys
from pathlib import Path

import gguf
import numpy as np
from huggingface_hub import hf_hub_download

folder = Path(sys.argv[1])
described = ("config", "generation_config", "tokenizer", "tokenizer_config", "special_tokens_map")
for file in [*(f"{name}.json" for name in described), "model.safetensors"]:
    hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", file, local_dir=folder)
config, tokenizer, chat = (
    json.loads((folder / f"{name}.json").read_text("utf-8"))
    for name in ("config", "tokenizer", "tokenizer_config")
)
heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
writer = gguf.GGUFWriter(folder / "model.part", "llama")
writer.add_block_count(config["num_hidden_layers"])
writer.add_head_count(heads["q_proj"])
writer.add_head_count_kv(heads["k_proj"])
writer.add_context_length(config["max_position_embeddings"])
writer.add_embedding_length(config["hidden_size"])
writer.add_feed_forward_length(config["intermediate_size"])
writer.add_rope_freq_base(config["rope_theta"])
writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q8_0)

vocabulary = sorted(tokenizer["model"]["vocab"], key=tokenizer["model"]["vocab"].get)
special = {token["id"] for token in tokenizer["added_tokens"]}
writer.add_tokenizer_model("gpt2")
writer.add_tokenizer_pre("smollm")
writer.add_token_list(vocabulary)
writer.add_token_types(
    [
        gguf.TokenType.CONTROL if i in special else gguf.TokenType.NORMAL
        for i in range(len(vocabulary))
    ]
)
writer.add_token_merges(tokenizer["model"]["merges"])
writer.add_chat_template(chat["chat_template"])
writer.add_bos_token_id(config["bos_token_id"])
writer.add_eos_token_id(config["eos_token_id"])
writer.add_add_bos_token(False)

raw = np.memmap(folder / "model.safetensors", np.uint8, "r")
data_at = 8 + int(raw[:8].view("<u8")[0])
names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
for name, tensor in json.loads(bytes(raw[8:data_at])).items():
    if name == "__metadata__":
        continue
    start, end = (data_at + offset for offset in tensor["data_offsets"])
    bfloat16 = np.array(raw[start:end]).view("<u2")
    weights = (bfloat16.astype("<u4") << 16).view("<f4").reshape(tensor["shape"])
    if count := heads.get(name.split(".")[-2]):  # RoPE pairs: from split halves to neighbours
        weights = (
            weights.reshape(count, 2, -1, weights.shape[1]).swapaxes(1, 2).reshape(weights.shape)
        )
    kind = gguf.GGMLQuantizationType.Q8_0 if weights.ndim == 2 else gguf.GGMLQuantizationType.F32
    writer.add_tensor(
        names.get_name(name, (".weight",)), gguf.quantize(weights, kind), raw_dtype=kind
    )
writer.write_header_to_file()
writer.write_kv_data_to_file()
writer.write_tensors_to_file()
writer.close()
(folder / "model.part").rename(folder / "model.gguf")
