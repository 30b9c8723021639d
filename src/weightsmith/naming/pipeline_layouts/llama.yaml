# The layers of llama-pipeline-parallel and transpeeder, with Megatron's tensor-parallel axes.
version: 1
name: llama
model_types: [llama, mistral, qwen2, qwen3]
blocks: num_hidden_layers
sizes:
  num_key_value_heads: [num_key_value_heads, num_attention_heads]
  head_dim: [head_dim, hidden_size / num_attention_heads]
layers:
  - index: 0
    prefix: model.embed_tokens.
    tensors:
      weight: {shape: [vocab_size, hidden_size], split: 0, pad: 1}
  - index: i + 1
    prefix: model.layers.{i}.
    tensors:
      input_layernorm.weight: {shape: [hidden_size]}
      self_attn.q_proj.weight: {shape: [num_attention_heads * head_dim, hidden_size], split: 0}
      self_attn.k_proj.weight: {shape: [num_key_value_heads * head_dim, hidden_size], split: 0}
      self_attn.v_proj.weight: {shape: [num_key_value_heads * head_dim, hidden_size], split: 0}
      self_attn.o_proj.weight: {shape: [hidden_size, num_attention_heads * head_dim], split: 1}
      post_attention_layernorm.weight: {shape: [hidden_size]}
      mlp.gate_proj.weight: {shape: [intermediate_size, hidden_size], split: 0}
      mlp.up_proj.weight: {shape: [intermediate_size, hidden_size], split: 0}
      mlp.down_proj.weight: {shape: [hidden_size, intermediate_size], split: 1}

      self_attn.q_norm.weight: {shape: [head_dim], optional: true}
      self_attn.k_norm.weight: {shape: [head_dim], optional: true}
      self_attn.q_proj.bias: {shape: [num_attention_heads * head_dim], split: 0, optional: true}
      self_attn.k_proj.bias: {shape: [num_key_value_heads * head_dim], split: 0, optional: true}
      self_attn.v_proj.bias: {shape: [num_key_value_heads * head_dim], split: 0, optional: true}
      self_attn.o_proj.bias: {shape: [hidden_size], optional: true}
      mlp.gate_proj.bias: {shape: [intermediate_size], split: 0, optional: true}
      mlp.up_proj.bias: {shape: [intermediate_size], split: 0, optional: true}
      mlp.down_proj.bias: {shape: [hidden_size], optional: true}
  - index: n + 1
    prefix: model.norm.
    tensors:
      weight: {shape: [hidden_size]}
  - index: n + 2
    prefix: lm_head.
    tensors:
      weight:
        shape: [vocab_size, hidden_size]
        split: 0
        pad: 1
        tied_to: model.embed_tokens.weight
        when_tied: copied
