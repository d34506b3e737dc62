"""Dimensions of the measured models that have no config in the reference folder, from their papers and cards."""


def gpt2(width, layers, heads, **changes):
    sizes = {"n_embd": width, "n_layer": layers, "n_head": heads}
    return {"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"], **sizes, **changes}


def decoder(model_type, width, layers, heads, kv_heads, mlp, vocabulary, **changes):
    return {
        "model_type": model_type,
        "hidden_size": width,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "intermediate_size": mlp,
        "vocab_size": vocabulary,
        "max_position_embeddings": 32768,
        "dtype": "bfloat16",
        **changes,
    }


NO_DROPOUT = {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}

DIMENSIONS = {
    "openai-community/gpt2-large": gpt2(1280, 36, 20),
    "distilbert/distilgpt2": gpt2(768, 6, 12),
    "cerebras/Cerebras-GPT-111M": gpt2(768, 10, 12, n_positions=2048, activation_function="gelu", **NO_DROPOUT),
    "EleutherAI/gpt-neo-125M": {
        "model_type": "gpt_neo",
        "hidden_size": 768,
        "num_layers": 12,
        "num_heads": 12,
        "attention_types": [[["global", "local"], 6]],
    },
    "t5-small": {"model_type": "t5", "d_model": 512, "d_ff": 2048, "num_layers": 6, "decoder_start_token_id": 0},
    "EleutherAI/pythia-410m-deduped": decoder("gpt_neox", 1024, 24, 16, 16, 4096, 50304),
    "microsoft/biogpt": decoder("biogpt", 1024, 24, 16, 16, 4096, 42384, max_position_embeddings=1024),
    "NousResearch/Llama-2-70b-hf": decoder("llama", 8192, 80, 64, 8, 28672, 32000),
}

# Fine-tunes and quantized copies have their base model's dimensions.
SAME_AS = {
    "mistralai/Mixtral-8x7B-Instruct-v0.1": "mistralai/Mixtral-8x7B-v0.1",
    "TheBloke/Mixtral-8x7B-Instruct-v0.1-GPTQ": "mistralai/Mixtral-8x7B-v0.1",
    "TheBloke/Mistral-7B-v0.1-GPTQ": "mistralai/Mistral-7B-v0.1",
    "TheBloke/Llama-2-70B-GPTQ": "NousResearch/Llama-2-70b-hf",
    "meta-llama/Llama-3.2-3B": "meta-llama/Llama-3.2-3B-Instruct",
}
