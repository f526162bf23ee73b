"""Real architectures from `transformers`, with random weights. Each builder gives a model and its loss."""

import torch
import transformers as hf
from torch import nn


def decoder(width=64, layers=2, tokens=32):
    model = hf.GPT2LMHeadModel(
        hf.GPT2Config(n_embd=width, n_layer=layers, n_head=4, vocab_size=997, bos_token_id=0, eos_token_id=0)
    )
    ids = torch.randint(997, (2, tokens))
    return model, lambda: model(ids, labels=ids).loss


def sizes(width, layers):
    return {"hidden_size": width, "num_hidden_layers": layers, "num_attention_heads": 4, "intermediate_size": 4 * width}


def encoder(width=64, layers=2, tokens=32):
    model = hf.BertForMaskedLM(hf.BertConfig(vocab_size=997, **sizes(width, layers)))
    ids, mask = torch.randint(997, (2, tokens)), torch.ones(2, tokens)
    mask[1, tokens // 2 :] = 0
    return model, lambda: model(ids, attention_mask=mask, labels=ids).loss


def vision_transformer(width=64, layers=2, tokens=32):
    side = 8 * round(tokens**0.5)
    model = hf.ViTForImageClassification(
        hf.ViTConfig(image_size=side, patch_size=8, num_labels=5, **sizes(width, layers))
    )
    images, labels = torch.randn(2, 3, side, side), torch.randint(5, (2,))
    return model, lambda: model(images, labels=labels).loss


def convolutional(width=64, layers=2, tokens=32):
    config = hf.ResNetConfig(embedding_size=16, hidden_sizes=[width // 2, width], depths=[layers, layers], num_labels=5)
    model = hf.ResNetForImageClassification(config)
    images, labels = torch.randn(4, 3, tokens, tokens), torch.randint(5, (4,))
    return model, lambda: model(images, labels=labels).loss


def speech(width=64, layers=2, tokens=32):
    convolutions = {"conv_dim": [32] * 3, "conv_stride": [5, 2, 2], "conv_kernel": [10, 3, 3]}
    config = hf.Wav2Vec2Config(
        num_conv_pos_embeddings=16, mask_time_prob=0.0, layerdrop=0.0, **convolutions, **sizes(width, layers)
    )
    model = hf.Wav2Vec2ForCTC(config)
    audio, labels = torch.randn(2, 20 * tokens), torch.randint(1, 32, (2, 5))
    return model, lambda: model(audio, labels=labels).loss


ARCHITECTURES = [decoder, encoder, vision_transformer, convolutional, speech]


class OneColumnOff(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, error):
        ctx.error = error
        return x.clone()

    @staticmethod
    def backward(ctx, g):
        g = g.clone()
        g[..., 1] *= 1 + ctx.error
        return g, None


def plant(model):
    """Puts the function after three layers, wrong in the middle one alone. Returns that layer's name."""
    layers = [(n, m) for n, m in model.named_modules() if isinstance(m, nn.Linear | nn.Conv2d | hf.Conv1D)]
    chosen = layers[len(layers) // 2 - 1 :][:3]
    for (_, layer), error in zip(chosen, (0.0, 0.03, 0.0)):
        layer.register_forward_hook(lambda _, args, output, error=error: OneColumnOff.apply(output, error))
    return chosen[1][0]
