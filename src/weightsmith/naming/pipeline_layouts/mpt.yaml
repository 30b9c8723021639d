# The layers of the MPT conversion script, with Megatron's tensor-parallel axes.
version: 1
name: mpt
model_types: [mpt]
blocks: n_layers
sizes:
  kv_n_heads: [attn_config.kv_n_heads, n_heads]
  head_dim: d_model / n_heads
  ffn_hidden_size: [ffn_config.ffn_hidden_size, expansion_ratio * d_model, 4 * d_model]
layers:
  - index: 0
    prefix: transformer.
    tensors:
      wte.weight: {shape: [vocab_size, d_model], split: 0, pad: 1}
      wpe.weight: {shape: [max_seq_len, d_model], optional: true}
  - index: i + 1
    prefix: transformer.blocks.{i}.
    tensors:
      norm_1.weight: {shape: [d_model]}
      attn.Wqkv.weight:
        shape: [n_heads * head_dim + kv_n_heads * head_dim + kv_n_heads * head_dim, d_model]
        split: 0
      attn.out_proj.weight: {shape: [d_model, n_heads * head_dim], split: 1}
      norm_2.weight: {shape: [d_model]}
      ffn.up_proj.weight: {shape: [ffn_hidden_size, d_model], split: 0}
      ffn.down_proj.weight: {shape: [d_model, ffn_hidden_size], split: 1}

      norm_1.bias: {shape: [d_model], optional: true}
      attn.Wqkv.bias:
        shape: [n_heads * head_dim + kv_n_heads * head_dim + kv_n_heads * head_dim]
        split: 0
        optional: true
      attn.q_ln.weight: {shape: [d_model], optional: true}
      attn.q_ln.bias: {shape: [d_model], optional: true}
      attn.k_ln.weight: {shape: [kv_n_heads * head_dim], optional: true}
      attn.k_ln.bias: {shape: [kv_n_heads * head_dim], optional: true}
      attn.out_proj.bias: {shape: [d_model], optional: true}
      norm_2.bias: {shape: [d_model], optional: true}
      ffn.up_proj.bias: {shape: [ffn_hidden_size], split: 0, optional: true}
      ffn.down_proj.bias: {shape: [d_model], optional: true}
  - index: n + 1
    prefix: transformer.
    tensors:
      norm_f.weight: {shape: [d_model]}
      norm_f.bias: {shape: [d_model], optional: true}
  - index: n + 2
    tensors:
      wte.weight:
        name: lm_head.weight
        shape: [vocab_size, d_model]
        split: 0
        pad: 1
        tied_to: transformer.wte.weight
        when_tied: shared
