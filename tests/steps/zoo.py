"""Other libraries' parameter trees, scaled down, with the true meaning of each axis.

A row is a path, a shape and, for a hidden matrix, a letter for each axis: s for a stack, i for an
input and o for an output. `{a,b}` repeats a row. Names and the order of axes are from the sources
of maxtext 0.2.7, gemma 3.3, big_vision, levanter 1.1, dm-haiku 0.0.17 and keras 3.16, and from
the Hugging Face checkpoints. The width is 12, with 4 heads of 3, in 2 layers unless said.
"""

import re

import numpy as np


def parse(table):
    """A flat tree of random arrays, and the letters of its matrices."""
    rng, params, truth = np.random.default_rng(0), {}, {}
    for row in table.strip().splitlines():
        pattern, shape, *letters = row.split()
        before, names, after = re.fullmatch(r"([^{]*)\{?([^}]*)\}?(.*)", pattern).groups()
        for path in (before + name + after for name in names.split(",")):
            params[path] = rng.standard_normal([int(n) for n in shape.split(",")], np.float32)
            truth |= dict.fromkeys([path] * len(letters), "".join(letters))
    return params, truth


MAXTEXT_KERNELS = """
    decoder/layers/self_attention/query/kernel        12,2,4,3  isoo
    decoder/layers/self_attention/{key,value}/kernel  12,2,2,3  isoo
    decoder/layers/self_attention/out/kernel          4,2,3,12  isio
    decoder/layers/mlp/{wi_0,wi_1}/kernel             12,2,20   iso
    decoder/layers/mlp/wo/kernel                      20,2,12   iso
    decoder/logits_dense/kernel                       12,30
    decoder/decoder_norm/scale                        12
    token_embedder/embedding                          30,12
"""
LLAMA_MATRICES = """
    model.layers.0.self_attn.{q,o}_proj.weight  12,12  oi
    model.layers.0.self_attn.{k,v}_proj.weight  6,12   oi
    model.layers.0.mlp.{gate,up}_proj.weight    20,12  oi
    model.layers.0.mlp.down_proj.weight         12,20  oi
"""
GPT2 = """
    transformer.wte.weight                30,12
    transformer.wpe.weight                16,12
    transformer.h.0.{ln_1,ln_2}.weight    12
    transformer.h.0.attn.bias             1,1,16,16
    transformer.h.0.attn.c_attn.weight    12,36  io
    transformer.h.0.attn.c_attn.bias      36
    transformer.h.0.attn.c_proj.weight    12,12  io
    transformer.h.0.{attn,mlp}.c_proj.bias  12
    transformer.h.0.mlp.c_fc.weight       12,20  io
    transformer.h.0.mlp.c_fc.bias         20
    transformer.h.0.mlp.c_proj.weight     20,12  io
    lm_head.weight                        30,12
"""

# These need no option.
MODELS = {
    "maxtext": MAXTEXT_KERNELS + "decoder/layers/pre_self_attention_layer_norm/scale  12,2",
    "maxtext, fused, with experts": """
        decoder/dense_layers/pre_self_attention_layer_norm/scale  12,3
        decoder/dense_layers/mlp/wi/kernel                        12,3,2,20  isso
        decoder/dense_layers/mlp/wo/kernel                        20,3,12    iso
        decoder/layers/pre_self_attention_layer_norm/scale        12,2
        decoder/layers/self_attention/qkv_proj/kernel             12,2,4,3   isoo
        decoder/layers/self_attention/sinks                       4,2
        decoder/layers/MoeBlock_0/gate/kernel                     12,2,6     iso
        decoder/layers/MoeBlock_0/wi_0                            3,2,12,20  ssio
        decoder/layers/MoeBlock_0/wi_0_bias                       3,2,20
    """,
    "gemma": """
        embedder/input_embedding          30,12
        layer_0/attn/q_einsum/w           4,12,3    oio
        layer_0/attn/kv_einsum/w          2,2,12,3  soio
        layer_0/attn/attn_vec_einsum/w    4,3,12    iio
        layer_0/mlp/gating_einsum         2,12,20   sio
        layer_1/attn/qkv_einsum/w         3,4,12,3  soio
        layer_1/mlp/gating_einsum         2,20,12   soi
        layer_{0,1}/mlp/linear            20,12     io
        layer_0/pre_attention_norm/scale  12
    """,
    "big_vision's gemma": """
        layers/attn/q_einsum/w         2,4,12,3    soio
        layers/attn/kv_einsum/w        2,2,1,12,3  ssoio
        layers/attn/attn_vec_einsum/w  2,4,3,12    siio
        layers/mlp/gating_einsum       2,2,12,20   ssio
        layers/mlp/linear              2,20,12     sio
        layers/pre_ffw_norm/scale      2,12
    """,
    "big_vision's vit": """
        embedding/kernel   16,16,3,12
        embedding/bias     12
        pos_embedding      1,9,12
        {cls,MAPHead_0/probe}  1,1,12
        Transformer/encoderblock/LayerNorm_0/{scale,bias}                         2,12
        Transformer/encoderblock/MultiHeadDotProductAttention_0/{query,key}/kernel  2,12,4,3  sioo
        Transformer/encoderblock/MultiHeadDotProductAttention_0/{query,key}/bias    2,4,3
        Transformer/encoderblock/MultiHeadDotProductAttention_0/out/kernel        2,4,3,12  siio
        Transformer/encoderblock/MultiHeadDotProductAttention_0/out/bias          2,12
        Transformer/encoderblock/MlpBlock_0/Dense_0/kernel                        2,12,20   sio
        Transformer/encoderblock/MlpBlock_0/Dense_0/bias                          2,20
        MAPHead_0/MlpBlock_0/Dense_0/kernel  12,20  io
        pre_logits/kernel                    12,12  io
        head/kernel                          12,30
    """,
    "levanter": """
        embeddings/token_embeddings/weight/0                           30,12
        transformer/layers/stacked/input_layernorm/weight/0            2,12
        transformer/layers/stacked/self_attn/q_proj/weight/0           2,12,4,3  sioo
        transformer/layers/stacked/self_attn/o_proj/weight/0           2,4,3,12  siio
        transformer/layers/stacked/mlp/{gate_proj,up_proj}/weight/0    2,12,20   sio
        transformer/layers/stacked/mlp/down_proj/weight/0              2,20,12   sio
        lm_head/weight/0                                               30,12
    """,
    "levanter, outputs first": """
        embeddings/token_embeddings/weight                   30,12
        transformer/layers/stacked/input_layernorm/weight    2,12
        transformer/layers/stacked/self_attn/q_proj/weight   2,2,2,3,12  soooi
        transformer/layers/stacked/self_attn/o_proj/weight   2,12,4,3    soii
        transformer/layers/stacked/mlp/up_proj/weight        2,20,12     soi
    """,
    "haiku": """
        conv2_d/w                            3,3,4,12  iiio
        conv2_d/b                            12,1,1
        conv2_d_transpose/w                  3,3,12,4  iioi
        res_net/~/block_0/~/{conv_0,skip}/w  3,3,4,12  iiio
        conv1_d/w                            4,3,12    iio
        depthwise_conv2_d/w                  3,3,1,12  iiio
        batch_norm/{scale,offset}            1,1,1,12
        embed/embeddings                     30,12
        {bias,linear_1}/b                    4,12
        gru/{w_i,w_h}                        12,36     io
        gru/b                                36
        __layer_stack_no_per_layer/linear/w  2,12,20   sio
        __layer_stack_no_per_layer/linear/b  2,20
        __layer_stack_no_per_layer/multi_head_attention/{query,linear}/w  2,12,12  sio
        __layer_stack_no_per_layer/layer_norm/offset  2,12
    """,
    "keras": """
        embedding/embeddings                          30,12
        {conv2d,conv2d_1}/kernel                      3,3,4,12  iiio
        conv2d/bias                                   12
        conv1d/kernel                                 4,3,12    iio
        conv2d_transpose/kernel                       3,3,12,4  iioi
        depthwise_conv2d/kernel                       3,3,12,2  iioo
        depthwise_conv2d/bias                         24
        separable_conv2d/depthwise_kernel             3,3,12,2  iioo
        separable_conv2d/pointwise_kernel             1,1,24,4  iiio
        conv_lstm2d/conv_lstm_cell/recurrent_kernel   3,3,4,12  iiio
        gru/gru_cell/{kernel,recurrent_kernel}        12,36     io
        gru/gru_cell/bias                             2,36
        multi_head_attention/{query,key}/kernel       12,4,3    ioo
        multi_head_attention/attention_output/kernel  4,3,12    iio
        layer_normalization/{gamma,beta}              4,12
        p_re_lu/alpha                                 4,4,12
        predictions/kernel                            12,10
    """,
    "gpt2": GPT2,
    "nanogpt, without biases": """
        transformer.h.0.attn.c_attn.weight  36,12  oi
        transformer.h.0.mlp.c_fc.weight     20,12  oi
        transformer.h.0.mlp.c_proj.weight   12,20  oi
    """,
    "llama": LLAMA_MATRICES
    + """{model.embed_tokens,lm_head}.weight       30,12
        model.layers.0.input_layernorm.weight     12
    """,
    "vit": """
        vit.embeddings.cls_token                              1,1,12
        vit.embeddings.position_embeddings                    1,10,12
        vit.embeddings.patch_embeddings.projection.weight     12,3,16,16  oiii
        vit.embeddings.patch_embeddings.projection.bias       12
        vit.encoder.layer.0.attention.{attention.query,output.dense}.weight  12,12  oi
        vit.encoder.layer.0.intermediate.dense.weight         20,12  oi
        vit.encoder.layer.0.intermediate.dense.bias           20
        vit.encoder.layer.0.output.dense.weight               12,20  oi
        vit.encoder.layer.0.output.dense.bias                 12
        classifier.weight                                     10,12
    """,
    "t5": """
        shared.weight                                                          30,12
        encoder.block.0.layer.0.SelfAttention.relative_attention_bias.weight   32,4
        encoder.block.0.layer.0.SelfAttention.q.weight                         6,12   oi
        encoder.block.0.layer.1.DenseReluDense.wi_0.weight                     20,12  oi
    """,
    "torch's own layers": """
        stem.convolution.weight   12,4,3,3  oiii
        deconv.weight             4,12,3,3  ioii
        {deconv,conv1}.bias       12
        conv1.weight              12,4,3    oii
        attn.in_proj_weight       36,12     oi
        rnn.weight_ih_l0          36,12     oi
        rnn.bias_ih_l0            36
        wave.weight_g             12,1,1
        classifier.1.weight       10,12
    """,
    "a scanned llama without biases": """
        layers/norm/scale                      2,12
        layers/attn/q_proj/kernel              2,12,4,3   sioo
        layers/attn/o_proj/kernel              2,4,3,12   siio
        layers/attn/k_proj/kernel              2,12,6     sio
        layers/mlp/out/kernel                  2,20,12    sio
        layers/moe/experts/up/kernel           2,2,12,20  ssio
        layers/{gamma,mix}                     2,12
        embed/embedding                        30,12
        output/kernel                          12,30
    """,
    "plain arrays": """
        wte            30,12
        w_out          12,30
        blocks/wq      2,12,4,3  sioo
        blocks/wo      2,4,3,12  siio
        blocks/w1      2,12,20   sio
        blocks/b1      2,20
        blocks/ln1     2,12
        conv1          3,3,4,12  iiio
        beta           12,20     io
    """,
    "layers and experts": "up/kernel 3,4,8,16 ssio\nup/bias 3,4,16",
    "a convolution and a stack": """
        a/kernel  3,8,16  iio
        a/bias    16
        b/kernel  4,8,16  sio
        b/bias    4,16
    """,
    "a lone scanned o_proj": "o_proj/kernel 4,4,3,12 siio",
    "ordinary convolutions": """
        {stem,out,layers/0}/kernel  3,3,4,12    iiio
        wide/kernel                 1,7,4,12    iiio
        patches/kernel              16,16,3,12  iiio
        attn/{query,out}/kernel     1,1,24,4    iiio
    """,
    "heads and their namesakes": """
        output/kernel               12,20
        block/output/kernel         12,20  io
        attention/output/kernel     12,20  io
        {fc,out,Dense_2}/kernel     12,20  io
        gamma                       2,12
    """,
}

# These raise, and the error offers this one option.
MODELS_WITH_AN_OPTION = {
    "maxtext's kernels": (MAXTEXT_KERNELS, "scan_axis=1"),
    "maxtext's kernels, with as many layers as heads": (
        """
        self_attention/query/kernel  12,4,4,3  isoo
        self_attention/out/kernel    4,4,3,12  isio
        mlp/Dense_0/kernel           12,4,20   iso
        mlp/Dense_0/bias             20,4
        """,
        "scan_axis=1",
    ),
    "a scanned network without biases, after a convolution": (
        """
        stem/kernel             3,3,4,12  iiio
        blocks/up/kernel        2,12,20   sio
        blocks/out/kernel       2,20,12   sio
        """,
        "scan_axis=0",
    ),
    "llama's matrices": (LLAMA_MATRICES, 'convention="torch"'),
}

# These raise, and the error prints the right rule for each leaf that is in doubt.
MODELS_WITH_RULES = {
    "a 1-D convolution": "mix/kernel 4,3,12 iio",
    "a stack called out": "mlp/out/kernel 2,20,12 sio",
    "a stack called query": "query/kernel 2,12,12 sio",
    "a lone kernel of maxtext's": "wi_0/kernel 12,3,20 iso",
    "a lone o_proj": "o_proj/kernel 2,2,3,12 siio",
    "a scanned convolution": "conv/kernel 3,3,3,4,12 siiio",
    "a scanned 1-D convolution": "conv/kernel 2,4,3,12 siio",
    "a scanned 1-D convolution as long as its window": "ScanConv_0/kernel 3,3,4,12 siio",
    "layers and experts": "wi/kernel 2,2,12,20 ssio\nffn/up/kernel 2,2,12,20 ssio",
    "a bias that fits twice": "a/kernel 4,4,3 ioo\na/bias 4,3",
    "a general layer": "DenseGeneral_0/kernel 2,2,4,3 iioo",
    "a filter bank": "w1 3,3,4,12 iiio",
    "a list of arrays": "0 4,3,12 iio\n1 12",
    "a stacked vector": "w1 2,12,20 sio\nmix 2,12\nembed 30,12",
    "a kernel at the root": "kernel 4,3,12 iio\ninner/kernel 12,20 io",
}
