#!/usr/bin/env python3
"""Build GGUF models for testing KV-state save and restore.

`smollm2` and `smollm2-360m` are real chat models, downloaded and converted. The `tiny-*` have
seeded random weights and cover one llama.cpp memory kind each. They write gibberish,
but it depends on the whole prompt, so a wrongly restored state shows in the logits.
"""

from __future__ import annotations

import argparse
import json
import os
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path

import gguf
import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]


# The real model


def read_bf16_tensors(path: Path) -> Iterator[tuple[str, Floats]]:
    """Yield the tensors of a bfloat16 safetensors file, widened to float32."""
    with path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        header.pop("__metadata__", None)
        data_start = file.tell()
        for name, entry in header.items():
            if entry["dtype"] != "BF16":
                raise ValueError(f"{name} is {entry['dtype']}, expected BF16")
            begin, end = entry["data_offsets"]
            file.seek(data_start + begin)
            bits = np.frombuffer(file.read(end - begin), "<u2").astype(np.uint32) << 16
            yield name, bits.view(np.float32).reshape(entry["shape"])


def interleave_rotary_rows(weight: Floats, head_dim: int) -> Floats:
    """Move each rotary pair from rows (i, i + head_dim/2) of a head to (2i, 2i + 1)."""
    halves = weight.reshape(-1, 2, head_dim // 2, weight.shape[1])
    return halves.transpose(0, 2, 1, 3).reshape(weight.shape)


def smollm2(size: str = "135M") -> gguf.GGUFWriter:
    """SmolLM2-Instruct with Q8_0 matrices."""
    from huggingface_hub import hf_hub_download  # the tiny models do without it

    def fetch(filename: str) -> Path:
        return Path(hf_hub_download(f"HuggingFaceTB/SmolLM2-{size}-Instruct", filename))

    config = json.loads(fetch("config.json").read_bytes())
    tokenizer = json.loads(fetch("tokenizer.json").read_bytes())
    settings = json.loads(fetch("tokenizer_config.json").read_bytes())
    head_dim = config["hidden_size"] // config["num_attention_heads"]

    out = gguf.GGUFWriter(None, "llama")
    out.add_name("smollm2")
    out.add_context_length(config["max_position_embeddings"])
    out.add_embedding_length(config["hidden_size"])
    out.add_block_count(config["num_hidden_layers"])
    out.add_feed_forward_length(config["intermediate_size"])
    out.add_head_count(config["num_attention_heads"])
    out.add_head_count_kv(config["num_key_value_heads"])
    out.add_rope_freq_base(config["rope_theta"])
    out.add_layer_norm_rms_eps(config["rms_norm_eps"])
    out.add_rope_dimension_count(head_dim)
    out.add_file_type(gguf.LlamaFileType.MOSTLY_Q8_0)
    out.add_quantization_version(gguf.GGML_QUANT_VERSION)

    ids: dict[str, int] = tokenizer["model"]["vocab"]
    tokens = sorted(ids, key=ids.__getitem__)
    control = {entry["content"] for entry in tokenizer["added_tokens"] if entry["special"]}
    out.add_tokenizer_model("gpt2")
    out.add_tokenizer_pre("smollm")
    out.add_token_list(tokens)
    out.add_token_types(
        [gguf.TokenType.CONTROL if t in control else gguf.TokenType.NORMAL for t in tokens]
    )
    out.add_token_merges(tokenizer["model"]["merges"])
    out.add_bos_token_id(ids[settings["bos_token"]])
    out.add_eos_token_id(ids[settings["eos_token"]])
    out.add_unk_token_id(ids[settings["unk_token"]])
    out.add_pad_token_id(ids[settings["pad_token"]])
    out.add_add_bos_token(False)
    out.add_chat_template(settings["chat_template"])

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    q8_0 = gguf.GGMLQuantizationType.Q8_0
    for source_name, weight in read_bf16_tensors(fetch("model.safetensors")):
        name = names.get_name(source_name, try_suffixes=(".weight",))
        if name is None:
            raise ValueError(f"no GGUF name for tensor {source_name}")
        if name.endswith(("attn_q.weight", "attn_k.weight")):
            weight = interleave_rotary_rows(weight, head_dim)
        if weight.ndim == 1:
            out.add_tensor(name, weight)
        else:
            out.add_tensor(name, gguf.quantize(weight, q8_0), raw_dtype=q8_0)
    return out


# The tiny models

CONTEXT = 131072
WIDTH = 128
FFN_WIDTH = 256
HEADS = 4
KV_HEADS = 2
HEAD_DIM = 32
CONV_TAPS = 4
VALUE_HEADS, KEY_HEADS = 4, 2  # of a delta net

# Spread of the attention scores. Much lower and attention averages the prompt away;
# much higher and it sees only a few tokens, and magnifies rounding errors.
SHARPNESS = 4.0
LOGIT_SPREAD = 3.0

# Token ids 0..255 are the bytes. A BPE vocabulary must have a merge, so there is one,
# of two bytes that UTF-8 never uses: text is always exactly one token per byte.
UNUSED_PAIR = (0xFE, 0xFF)
CONTROL_TOKENS = ("<|endoftext|>", "<|im_start|>", "<|im_end|>")
VOCAB_SIZE = 256 + 1 + len(CONTROL_TOKENS)
PRINTABLE = slice(0x20, 0x7F)
CHATML = (
    "{% for m in messages %}"
    "{{ '<|im_start|>' + m['role'] + '\\n' + m['content'] + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)


def byte_symbols() -> list[str]:
    """The visible character that stands for each byte in a byte-level BPE vocabulary."""
    hidden = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
    return [chr(0x100 + hidden.index(b) if b in hidden else b) for b in range(256)]


class Tiny:
    """A random model under construction. Shapes are in numpy order: (outputs, inputs).

    Channel 0 of the residual stream is a positive constant that no layer reads or
    writes. The output matrix uses it to push down every token except printable ASCII,
    so generation does not end by itself and is always valid UTF-8.
    """

    def __init__(self, name: str, arch: str, layers: int) -> None:
        self.name = name
        self.out = gguf.GGUFWriter(None, arch)
        self.out.add_name(name)
        self.out.add_file_type(gguf.LlamaFileType.ALL_F32)
        self.out.add_context_length(CONTEXT)
        self.out.add_block_count(layers)
        self.out.add_embedding_length(WIDTH)
        self.out.add_layer_norm_rms_eps(1e-6)
        self.blocks = [f"blk.{i}" for i in range(layers)]
        self._add_tokenizer()

    def _add_tokenizer(self) -> None:
        symbols = byte_symbols()
        pair = [symbols[b] for b in UNUSED_PAIR]
        normal = [*symbols, "".join(pair)]
        tokens = [*normal, *CONTROL_TOKENS]
        self.out.add_tokenizer_model("gpt2")
        # Unlike "gpt-2", this pre-tokenizer keeps spaces before punctuation on decoding.
        self.out.add_tokenizer_pre("smollm")
        self.out.add_token_list(tokens)
        self.out.add_token_types(
            [gguf.TokenType.NORMAL] * len(normal) + [gguf.TokenType.CONTROL] * len(CONTROL_TOKENS)
        )
        self.out.add_token_merges([" ".join(pair)])
        self.out.add_bos_token_id(tokens.index("<|endoftext|>"))
        self.out.add_eos_token_id(tokens.index("<|im_end|>"))
        self.out.add_add_bos_token(False)
        self.out.add_chat_template(CHATML)

    def random(self, key: str, *shape: int, std: float) -> Floats:
        """Normal noise seeded by name, from the generator whose stream numpy keeps fixed."""
        rng = np.random.RandomState(zlib.crc32(f"{self.name}/{key}".encode()))
        return rng.normal(0.0, std, shape).astype(np.float32)

    def put(self, name: str, values: NDArray[np.floating]) -> None:
        self.out.add_tensor(name, values.astype(np.float32))

    def scale(self, name: str, *shape: int, gain: float = 1.0) -> None:
        """The weight of an RMS norm."""
        self.put(f"{name}.weight", np.full(shape, gain))

    def linear(self, name: str, *shape: int, gain: float = 1.0) -> None:
        """A matrix or convolution that turns unit-size inputs into outputs of size `gain`."""
        self.put(f"{name}.weight", self.random(name, *shape, std=gain / shape[-1] ** 0.5))

    def read(self, name: str) -> None:
        """The norm through which a layer reads the residual stream."""
        self.put(f"{name}.weight", np.r_[0.0, np.ones(WIDTH - 1)])

    def write(self, name: str, inputs: int, gain: float = 1.0) -> None:
        """The matrix through which a layer adds to the residual stream."""
        weight = self.random(name, WIDTH, inputs, std=gain / inputs**0.5)
        weight[0] = 0.0
        self.put(f"{name}.weight", weight)

    def embeddings(self, gain: float = 1.0, final_norm: str | None = "output_norm") -> None:
        """The token embeddings, the final norm and the output matrix."""
        table = self.random("token_embd", VOCAB_SIZE, WIDTH, std=1.0)
        table[:, 0] = 2.0
        self.put("token_embd.weight", table * gain)
        if final_norm:
            self.scale(final_norm, WIDTH)
        # Subtracting a token's own embedding makes it unlikely to follow itself.
        rows = self.random("output", VOCAB_SIZE, WIDTH, std=WIDTH**-0.5) - 6.0 * table / WIDTH
        output = np.zeros_like(rows)
        output[PRINTABLE] = rows[PRINTABLE]
        output[:, 0] = -4.0
        output[PRINTABLE, 0] = 0.0
        self.put("output.weight", output * LOGIT_SPREAD)

    def transformer_settings(
        self,
        kv_heads: int | list[int] = KV_HEADS,
        key_dim: int = HEAD_DIM,
        value_dim: int = HEAD_DIM,
        rotary_dim: int = HEAD_DIM,
    ) -> None:
        self.out.add_feed_forward_length(FFN_WIDTH)
        self.out.add_head_count(HEADS)
        self.out.add_head_count_kv(kv_heads)
        self.out.add_key_length(key_dim)
        self.out.add_value_length(value_dim)
        self.out.add_rope_dimension_count(rotary_dim)
        self.out.add_rope_freq_base(10000.0)

    def state_settings(self, heads: int, groups: int) -> None:
        """Recurrent layers with a HEAD_DIM x HEAD_DIM state per head."""
        self.out.add_ssm_conv_kernel(CONV_TAPS)
        self.out.add_ssm_inner_size(heads * HEAD_DIM)
        self.out.add_ssm_state_size(HEAD_DIM)
        self.out.add_ssm_time_step_rank(heads)
        self.out.add_ssm_group_count(groups)

    def attention(self, block: str, gain: float, *, qk_norm: bool, gated: bool = False) -> None:
        """Grouped-query attention. A gate takes a second set of rows in the query matrix."""
        query_rows = HEADS * HEAD_DIM * (2 if gated else 1)
        self.linear(f"{block}.attn_q", query_rows, WIDTH, gain=1.0 if qk_norm else SHARPNESS)
        self.linear(f"{block}.attn_k", KV_HEADS * HEAD_DIM, WIDTH)
        self.linear(f"{block}.attn_v", KV_HEADS * HEAD_DIM, WIDTH)
        if qk_norm:
            self.scale(f"{block}.attn_q_norm", HEAD_DIM, gain=SHARPNESS)
            self.scale(f"{block}.attn_k_norm", HEAD_DIM)
        self.write(f"{block}.attn_output", HEADS * HEAD_DIM, gain=gain)

    def feed_forward(self, block: str, norm: str = "ffn_norm") -> None:
        self.read(f"{block}.{norm}")
        self.linear(f"{block}.ffn_gate", FFN_WIDTH, WIDTH)
        self.linear(f"{block}.ffn_up", FFN_WIDTH, WIDTH)
        self.write(f"{block}.ffn_down", FFN_WIDTH)


def slow_decay(heads: int) -> NDArray[np.floating]:
    """Log decay per token: the heads forget over a thousand to a hundred thousand tokens."""
    return -1.0 / np.geomspace(1e3, 1e5, heads)


def tiny_dense() -> gguf.GGUFWriter:
    """A plain KV cache with grouped-query attention."""
    model = Tiny("tiny-dense", "llama", layers=4)
    model.transformer_settings()
    model.embeddings()
    for block in model.blocks:
        model.read(f"{block}.attn_norm")
        model.attention(block, gain=0.8, qk_norm=False)
        model.feed_forward(block)
    return model.out


def tiny_swa() -> gguf.GGUFWriter:
    """Two KV caches: even layers see the last 128 tokens, odd layers see them all."""
    model = Tiny("tiny-swa", "gemma3", layers=4)
    model.transformer_settings()
    model.out.add_sliding_window(128)
    model.out.add_sliding_window_pattern(2)
    model.embeddings(gain=WIDTH**-0.5)  # Gemma multiplies embeddings by sqrt(WIDTH)
    for block in model.blocks:
        model.read(f"{block}.attn_norm")
        model.attention(block, gain=1.0, qk_norm=True)
        model.scale(f"{block}.post_attention_norm", WIDTH, gain=0.7)
        model.feed_forward(block)
        model.scale(f"{block}.post_ffw_norm", WIDTH, gain=0.5)
    return model.out


def delta_net_settings(model: Tiny) -> None:
    model.transformer_settings(rotary_dim=16)
    model.out.add_rope_dimension_sections([3, 3, 2, 0])
    model.out.add_full_attention_interval(2)
    model.state_settings(VALUE_HEADS, KEY_HEADS)


def delta_net(model: Tiny, block: str) -> None:
    inner = VALUE_HEADS * HEAD_DIM
    channels = inner + 2 * KEY_HEADS * HEAD_DIM
    model.linear(f"{block}.attn_qkv", channels, WIDTH)
    model.linear(f"{block}.attn_gate", inner, WIDTH)
    model.linear(f"{block}.ssm_conv1d", channels, CONV_TAPS)
    model.linear(f"{block}.ssm_alpha", VALUE_HEADS, WIDTH)
    model.linear(f"{block}.ssm_beta", VALUE_HEADS, WIDTH)
    model.put(f"{block}.ssm_dt.bias", np.zeros(VALUE_HEADS))
    model.put(f"{block}.ssm_a", slow_decay(VALUE_HEADS))
    model.scale(f"{block}.ssm_norm", HEAD_DIM)
    model.write(f"{block}.ssm_out", inner)


def tiny_hybrid() -> gguf.GGUFWriter:
    """Gated delta net in even layers, attention with multi-section RoPE in odd ones."""
    model = Tiny("tiny-hybrid", "qwen35", layers=4)
    delta_net_settings(model)
    model.embeddings()
    for index, block in enumerate(model.blocks):
        model.read(f"{block}.attn_norm")
        if index % 2:
            model.attention(block, gain=3.0, qk_norm=True, gated=True)
        else:
            delta_net(model, block)
        model.feed_forward(block, norm="post_attention_norm")
    return model.out


def tiny_indexed() -> gguf.GGUFWriter:
    """A hybrid with a second cache for an attention indexer. Its state cannot be chunked."""
    streams, rank, experts = 2, 8, 2
    model = Tiny("tiny-indexed", "qwen4exp", layers=4)
    delta_net_settings(model)
    model.out.add_expert_count(experts)
    model.out.add_expert_used_count(experts)  # all of them, so that no routing can flip
    model.out.add_expert_feed_forward_length(FFN_WIDTH)
    model.out.add_array("qwen4exp.attention.compress_ratios", [4] * len(model.blocks))
    for key, value in {
        "hyper_connection.count": streams,
        "hyper_connection.low_rank": rank,
        "attention.indexer.head_count": 1,
        "attention.indexer.key_length": HEAD_DIM,
        "attention.indexer.top_k": CONTEXT,  # likewise: the indexer selects every token
    }.items():
        model.out.add_uint32(f"qwen4exp.{key}", value)

    def mixer(name: str) -> None:
        model.linear(f"{name}_down", rank, streams * WIDTH)
        model.linear(f"{name}_up", streams * WIDTH, rank)

    model.embeddings(final_norm=None)
    model.scale("output_hc_norm", streams, WIDTH, gain=2.0)
    mixer("output_hc")
    for index, block in enumerate(model.blocks):
        for name in f"{block}.hc_attn", f"{block}.hc_ffn":
            model.put(f"{name}_norm.weight", np.tile(np.r_[0.0, [2.0] * (WIDTH - 1)], (streams, 1)))
            model.linear(f"{name}_inject", streams, streams * WIDTH)
            mixer(name)
        if index % 2:
            model.attention(block, gain=3.0, qk_norm=True, gated=True)
            for side in "qk":
                model.linear(f"{block}.indexer.{side}_proj", HEAD_DIM, WIDTH)
                model.scale(f"{block}.indexer.{side}_norm", HEAD_DIM)
        else:
            delta_net(model, block)
        model.linear(f"{block}.ffn_gate_inp", experts, WIDTH)
        model.linear(f"{block}.ffn_gate_inp_shexp", WIDTH)
        for side in "gate", "up":
            model.linear(f"{block}.ffn_{side}_exps", experts, FFN_WIDTH, WIDTH)
            model.linear(f"{block}.ffn_{side}_shexp", FFN_WIDTH, WIDTH)
        model.put(f"{block}.ffn_down_exps.weight", np.zeros((experts, WIDTH, FFN_WIDTH)))
        model.write(f"{block}.ffn_down_shexp", FFN_WIDTH)
    return model.out


def tiny_hybrid_conv() -> gguf.GGUFWriter:
    """A short convolution in even layers, attention in odd ones."""
    kv_heads = [0, KV_HEADS, 0, KV_HEADS]
    model = Tiny("tiny-hybrid-conv", "lfm2", layers=len(kv_heads))
    model.transformer_settings(kv_heads)
    model.out.add_shortconv_l_cache(3)
    model.embeddings(final_norm="token_embd_norm")
    for block, attends in zip(model.blocks, kv_heads, strict=True):
        model.read(f"{block}.attn_norm")
        if attends:
            model.attention(block, gain=2.0, qk_norm=True)
        else:
            model.linear(f"{block}.shortconv.in_proj", 3 * WIDTH, WIDTH)
            model.linear(f"{block}.shortconv.conv", WIDTH, 3)
            model.write(f"{block}.shortconv.out_proj", WIDTH)
        model.feed_forward(block)
    return model.out


def tiny_recurrent() -> gguf.GGUFWriter:
    """Mamba-2: a state of fixed size and no KV cache."""
    heads = 8
    inner = heads * HEAD_DIM
    channels = inner + 2 * HEAD_DIM
    model = Tiny("tiny-recurrent", "mamba2", layers=4)
    model.out.add_feed_forward_length(0)
    model.out.add_head_count(heads)  # some llama.cpp builds size the state heads from this
    # Unused, but a quantized cache type is refused unless these are multiples of 32.
    model.out.add_key_length(HEAD_DIM)
    model.out.add_value_length(HEAD_DIM)
    model.state_settings(heads, groups=1)
    model.embeddings()
    for block in model.blocks:
        model.read(f"{block}.attn_norm")
        model.linear(f"{block}.ssm_in", inner + channels + heads, WIDTH)
        # Small inputs keep SiLU nearly linear, or its positive mean would swamp the state.
        model.linear(f"{block}.ssm_conv1d", channels, CONV_TAPS, gain=0.3)
        model.put(f"{block}.ssm_conv1d.bias", np.zeros(channels))
        model.put(f"{block}.ssm_dt.bias", np.zeros(heads))
        model.put(f"{block}.ssm_a", slow_decay(heads).reshape(heads, 1))
        model.put(f"{block}.ssm_d", np.ones((heads, 1)))
        model.scale(f"{block}.ssm_norm", 1, inner)
        model.write(f"{block}.ssm_out", inner)
    return model.out


def tiny_mla() -> gguf.GGUFWriter:
    """Latent attention: one compressed key per token and no value cache."""
    latent, rotary = 64, 32
    model = Tiny("tiny-mla", "deepseek2", layers=4)
    model.transformer_settings(1, key_dim=latent + rotary, value_dim=latent, rotary_dim=rotary)
    model.out.add_q_lora_rank(latent)
    model.out.add_kv_lora_rank(latent)
    model.out.add_key_length_mla(HEAD_DIM + rotary)
    model.out.add_value_length_mla(HEAD_DIM)
    # No layer has experts, whose routing could flip on a rounding error.
    model.out.add_leading_dense_block_count(len(model.blocks))
    model.out.add_expert_feed_forward_length(FFN_WIDTH)
    model.out.add_expert_shared_count(0)
    model.embeddings()
    for block in model.blocks:
        model.read(f"{block}.attn_norm")
        model.linear(f"{block}.attn_q_a", latent, WIDTH)
        model.scale(f"{block}.attn_q_a_norm", latent)
        model.linear(f"{block}.attn_q_b", HEADS * (HEAD_DIM + rotary), latent, gain=SHARPNESS)
        model.linear(f"{block}.attn_kv_a_mqa", latent + rotary, WIDTH)
        model.scale(f"{block}.attn_kv_a_norm", latent)
        model.linear(f"{block}.attn_k_b", HEADS, latent, HEAD_DIM, gain=(HEAD_DIM / latent) ** 0.5)
        model.linear(f"{block}.attn_v_b", HEADS, HEAD_DIM, latent)
        model.write(f"{block}.attn_output", HEADS * HEAD_DIM)
        model.feed_forward(block)
    return model.out


MODELS: dict[str, Callable[[], gguf.GGUFWriter]] = {
    "smollm2": smollm2,
    "smollm2-360m": lambda: smollm2("360M"),
    "tiny-dense": tiny_dense,
    "tiny-swa": tiny_swa,
    "tiny-hybrid": tiny_hybrid,
    "tiny-hybrid-conv": tiny_hybrid_conv,
    "tiny-recurrent": tiny_recurrent,
    "tiny-mla": tiny_mla,
    "tiny-indexed": tiny_indexed,
}


def make(name: str, out_dir: Path) -> Path:
    """Return the path of a model, building it if absent."""
    path = out_dir / f"{name}.gguf"
    if path.exists():
        return path
    out_dir.mkdir(parents=True, exist_ok=True)
    write(MODELS[name](), path)
    return path


def write(writer: gguf.GGUFWriter, path: Path) -> None:
    """The file appears whole or not at all."""
    partial = path.with_name(f".{path.stem}.{os.getpid()}.partial")
    try:
        try:
            writer.write_header_to_file(partial)
            writer.write_kv_data_to_file()
            writer.write_tensors_to_file()
        finally:
            writer.close()
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out_dir", metavar="OUT_DIR", type=Path)
    parser.add_argument(
        "names", metavar="NAME", nargs="*", help=f"any of {', '.join(MODELS)} (default: all)"
    )
    args = parser.parse_args()
    if unknown := [name for name in args.names if name not in MODELS]:
        parser.error(f"unknown model {', '.join(unknown)}; choose from {', '.join(MODELS)}")
    for name in args.names or MODELS:
        print(make(name, args.out_dir), flush=True)


if __name__ == "__main__":
    main()
