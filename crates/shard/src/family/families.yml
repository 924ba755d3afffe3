# How tensor and expert parallelism cut each family of models. docs/families.md explains the keys.

decoder:
  model_types: []
  prefixes: [model.]
  embedding: embed_tokens.weight
  head: lm_head.weight
  sizes:
    heads: num_attention_heads
    kv_heads: [num_key_value_heads, num_attention_heads]
    head_size: [head_dim, hidden_size / num_attention_heads]
    experts: [num_local_experts, num_experts, n_routed_experts]
  cut:
    embed_tokens.weight: {axis: 0, by: width}
    lm_head.{weight,bias}: {axis: 0, by: width}
    layers.*.self_attn.o_proj.weight: {axis: 1, by: heads}
    layers.*.mlp.down_proj.weight: {axis: 1, by: width}
  whole:
    - norm.weight
    - score.weight
    - rotary_emb.inv_freq
    - layers.*.{input_layernorm,post_attention_layernorm}.weight
    - layers.*.self_attn.{o_proj.bias,rotary_emb.inv_freq}
    - layers.*.mlp.down_proj.bias

llama:
  extends: decoder
  model_types: [llama, mistral, ministral, granite, qwen2, smollm3]
  cut:
    layers.*.self_attn.q_proj.{weight,bias}: {axis: 0, by: heads}
    layers.*.self_attn.{k,v}_proj.{weight,bias}: {axis: 0, by: kv_heads}
    layers.*.mlp.{gate,up}_proj.{weight,bias}: {axis: 0, by: width}
  whole:
    # The scales of an FP8 key-value cache.
    - layers.*.self_attn.{k,v,kv}_scale
    - layers.*.self_attn.{k_proj.k,v_proj.v}_scale

qwen3:
  extends: llama
  sizes:
    head_size: [head_dim, 128]
  whole:
    - layers.*.self_attn.{q,k}_norm.weight

gemma:
  extends: qwen3
  model_types: [gemma, gemma2, gemma3_text]
  sizes:
    head_size: [head_dim, 256]
  whole:
    - layers.*.{pre,post}_feedforward_layernorm.weight

phi3:
  extends: decoder
  cut:
    layers.*.self_attn.qkv_proj.weight: {axis: 0, by: [heads, kv_heads, kv_heads]}
    layers.*.mlp.gate_up_proj.weight: {axis: 0, by: [width, width]}

gpt2:
  prefixes: [transformer.]
  embedding: wte.weight
  head: lm_head.weight
  sizes:
    heads: n_head
    head_size: n_embd / n_head
  cut:
    wte.weight: {axis: 0, by: width}
    lm_head.weight: {axis: 0, by: width}
    h.*.attn.c_attn.weight: {axis: 1, by: [heads, heads, heads], inputs_first: true}
    h.*.attn.c_attn.bias: {axis: 0, by: [heads, heads, heads]}
    h.*.attn.c_proj.weight: {axis: 0, by: heads, inputs_first: true}
    h.*.mlp.c_fc.weight: {axis: 1, by: width, inputs_first: true}
    h.*.mlp.c_fc.bias: {axis: 0, by: width}
    h.*.mlp.c_proj.weight: {axis: 0, by: width, inputs_first: true}
  whole:
    - wpe.weight
    - score.weight
    - ln_f.{weight,bias}
    - h.*.ln_{1,2}.{weight,bias}
    - h.*.{attn,mlp}.c_proj.bias
    - h.*.attn.{bias,masked_bias}

# Both layouts that transformers saves: a tensor for each expert, or one stack of them all.
mixture:
  extends: llama
  model_types: []
  cut:
    layers.*.mlp.experts.*.{gate,up}_proj.{weight,bias}: {experts: numbered, axis: 0, by: width}
    layers.*.mlp.experts.*.down_proj.weight: {experts: numbered, axis: 1, by: width}
    layers.*.mlp.experts.*.down_proj.bias: {experts: numbered}
    layers.*.mlp.experts.gate_up_proj: {experts: stacked, axis: 1, by: [width, width]}
    layers.*.mlp.experts.down_proj: {experts: stacked, axis: 2, by: width}
  whole:
    - layers.*.mlp.gate.weight

mixtral:
  extends: mixture
  cut:
    layers.*.block_sparse_moe.experts.*.{w1,w3}.{weight,bias}: {experts: numbered, axis: 0, by: width}
    layers.*.block_sparse_moe.experts.*.w2.weight: {experts: numbered, axis: 1, by: width}
    layers.*.block_sparse_moe.experts.*.w2.bias: {experts: numbered}
  whole:
    - layers.*.block_sparse_moe.gate.weight

qwen_moe:
  extends: mixture
  model_types: [qwen2_moe, qwen3_moe]
  cut:
    layers.*.mlp.shared_expert.{gate,up}_proj.{weight,bias}: {axis: 0, by: width}
    layers.*.mlp.shared_expert.down_proj.weight: {axis: 1, by: width}
  whole:
    - layers.*.self_attn.{q,k}_norm.weight
    - layers.*.mlp.shared_expert.down_proj.bias
    - layers.*.mlp.shared_expert_gate.weight

deepseek_v3:
  extends: mixture
  cut:
    layers.*.self_attn.{q,q_b}_proj.weight: {axis: 0, by: heads, head_size: qk_nope_head_dim + qk_rope_head_dim}
    layers.*.self_attn.kv_b_proj.weight: {axis: 0, by: heads, head_size: qk_nope_head_dim + v_head_dim}
    layers.*.self_attn.o_proj.weight: {axis: 1, by: heads, head_size: v_head_dim}
    layers.*.mlp.shared_experts.{gate,up}_proj.weight: {axis: 0, by: width}
    layers.*.mlp.shared_experts.down_proj.weight: {axis: 1, by: width}
    # The layer that predicts a second token has an embedding and a head of its own.
    layers.*.{embed_tokens,shared_head.head}.weight: {axis: 0, by: width}
  whole:
    - layers.*.self_attn.{q_a_proj,kv_a_proj_with_mqa}.{weight,bias}
    - layers.*.self_attn.{q,kv}_a_layernorm.weight
    - layers.*.mlp.gate.e_score_correction_bias
    - layers.*.{enorm,hnorm,eh_proj,shared_head.norm}.weight

granitemoe:
  extends: llama
  cut:
    layers.*.block_sparse_moe.{input_linear.weight,experts.gate_up_proj}: {experts: stacked, axis: 1, by: [width, width]}
    layers.*.block_sparse_moe.{output_linear.weight,experts.down_proj}: {experts: stacked, axis: 2, by: width}
  whole:
    - layers.*.block_sparse_moe.router.{layer.weight,weight}

gpt_oss:
  extends: llama
  sizes:
    head_size: [head_dim, 64]
  cut:
    layers.*.self_attn.sinks: {axis: 0, by: heads, head_size: 1}
    layers.*.mlp.experts.gate_up_proj: {experts: stacked, axis: 2, by: pairs, inputs_first: true}
    layers.*.mlp.experts.gate_up_proj_bias: {experts: stacked, axis: 1, by: pairs}
    layers.*.mlp.experts.down_proj: {experts: stacked, axis: 1, by: width, inputs_first: true}
    layers.*.mlp.experts.down_proj_bias: {experts: stacked}
  whole:
    - layers.*.mlp.router.{weight,bias}
