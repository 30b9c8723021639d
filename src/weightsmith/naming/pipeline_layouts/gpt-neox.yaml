# The layers of EleutherAI's GPT-NeoX trainer. Layers 1 and n + 2 are functions, which have no files.
version: 1
name: gpt-neox
model_types: [gpt_neox]
blocks: num_hidden_layers
sizes:
  head_dim: hidden_size / num_attention_heads
  use_parallel_residual: [use_parallel_residual, 1]
layers:
  - index: 0
    tensors:
      # 128 is the trainer's default for make_vocab_size_divisible_by.
      word_embeddings.weight: {name: gpt_neox.embed_in.weight, shape: [vocab_size, hidden_size], split: 0, pad: 128}
  - index: i + 2
    prefix: gpt_neox.layers.{i}.
    tensors:
      input_layernorm.weight: {shape: [hidden_size]}
      input_layernorm.bias: {shape: [hidden_size]}
      post_attention_layernorm.weight: {shape: [hidden_size]}
      post_attention_layernorm.bias: {shape: [hidden_size]}
      # Each head's q, k and v lie together.
      attention.query_key_value.weight: {shape: [num_attention_heads * 3 * head_dim, hidden_size], split: 0}
      attention.query_key_value.bias: {shape: [num_attention_heads * 3 * head_dim], split: 0, optional: true}
      attention.dense.weight: {shape: [hidden_size, num_attention_heads * head_dim], split: 1}
      # With a parallel residual, each rank adds its bias before the all-reduce.
      attention.dense.bias: {shape: [hidden_size], summed_if: use_parallel_residual, optional: true}
      mlp.linear1.weight:
        name: mlp.dense_h_to_4h.weight
        formerly: mlp.dense_h_to_4h.weight
        shape: [intermediate_size, hidden_size]
        split: 0
      mlp.linear1.bias:
        name: mlp.dense_h_to_4h.bias
        formerly: mlp.dense_h_to_4h.bias
        shape: [intermediate_size]
        split: 0
      mlp.linear2.weight:
        name: mlp.dense_4h_to_h.weight
        formerly: mlp.dense_4h_to_h.weight
        shape: [hidden_size, intermediate_size]
        split: 1
      mlp.linear2.bias:
        name: mlp.dense_4h_to_h.bias
        formerly: mlp.dense_4h_to_h.bias
        shape: [hidden_size]
        summed_if: use_parallel_residual
  - index: n + 3
    prefix: gpt_neox.final_layer_norm.
    tensors:
      norm.weight: {name: weight, shape: [hidden_size]}
      norm.bias: {name: bias, shape: [hidden_size]}
  - index: n + 4
    tensors:
      final_linear.weight:
        name: embed_out.weight
        shape: [vocab_size, hidden_size]
        split: 0
        pad: 128
        tied_to: gpt_neox.embed_in.weight
        when_tied: omitted
