"""Defines small models and losses in the styles that users write. All take a batch of 8x8 digits."""

import math

import torch
from torch import nn
from torch.nn import functional as F


class LambdaClassifier(nn.Module):
    """Applies `body(self, x)`, which may use the named `parts`, and then a linear layer with ten classes."""

    def __init__(self, body, **parts):
        super().__init__()
        self.body = body
        for name, part in parts.items():
            if type(part) is torch.Tensor:
                self.register_buffer(name, part)
            else:
                setattr(self, name, part)
        self.head = nn.LazyLinear(10)

    def forward(self, x):
        x = self.body(self, x / 16)
        return self.head(x.reshape(x.size(0), -1))


def build_sequential_model(*layers):
    return LambdaClassifier(lambda m, x: m.layers(x), layers=nn.Sequential(*layers))


def build_image_model(*layers):
    """Return a classifier in which `layers` receive four channels of 8x8."""
    return build_sequential_model(nn.Conv2d(1, 4, 3, padding=1), *layers)


def build_signal_model(*layers):
    """Return a classifier in which `layers` receive four channels of length 32."""
    return build_sequential_model(nn.Flatten(), nn.Unflatten(1, (2, 32)), nn.Conv1d(2, 4, 1), *layers)


def build_custom_image_model(body, **parts):
    return LambdaClassifier(lambda m, x: body(m, m.first(x)), first=nn.Conv2d(1, 4, 3, padding=1), **parts)


def build_custom_sequence_model(body, **parts):
    """Return a classifier in which `body` receives sequences of eight steps of twelve features, batch first."""
    return LambdaClassifier(lambda m, x: body(m, m.first(x[:, 0])), first=nn.Linear(8, 12), **parts)


class ResidualBlock(nn.Module):
    def __init__(self, in_channels, out_channels, stride=1):
        super().__init__()
        self.conv1 = nn.Conv2d(in_channels, out_channels, 3, stride, 1, bias=False)
        self.bn1 = nn.BatchNorm2d(out_channels)
        self.conv2 = nn.Conv2d(out_channels, out_channels, 3, 1, 1, bias=False)
        self.bn2 = nn.BatchNorm2d(out_channels)
        self.relu = nn.ReLU(inplace=True)
        self.shortcut = nn.Identity()
        if (in_channels, stride) != (out_channels, 1):
            self.shortcut = nn.Sequential(
                nn.Conv2d(in_channels, out_channels, 1, stride, bias=False), nn.BatchNorm2d(out_channels)
            )

    def forward(self, x):
        out = self.bn2(self.conv2(self.relu(self.bn1(self.conv1(x)))))
        out += self.shortcut(x)
        return self.relu(out)


def build_resnet18(width=64):
    blocks = [ResidualBlock(width, width), ResidualBlock(width, width)]
    for size in (width, 2 * width, 4 * width):
        blocks += [ResidualBlock(size, 2 * size, 2), ResidualBlock(2 * size, 2 * size)]
    stem = nn.Upsample(scale_factor=4), nn.Conv2d(1, width, 7, 2, 3), nn.BatchNorm2d(width), nn.ReLU(True)
    return build_sequential_model(*stem, nn.MaxPool2d(3, 2, 1), *blocks, nn.AdaptiveAvgPool2d(1))


class BackboneClassifier(nn.Module):
    """A head on a backbone that is worth caching if frozen. `feature_transform` is applied to its feature maps."""

    def __init__(self, class_count=10, feature_transform=lambda maps, x: maps):
        super().__init__()
        layers = nn.Conv2d(1, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU(True), nn.Dropout(), nn.Conv2d(32, 32, 3)
        self.backbone = nn.Sequential(*layers)
        self.feature_transform = feature_transform
        self.head = nn.Linear(32, class_count)

    def forward(self, x):
        return self.head(self.feature_transform(self.backbone(x / 16), x).mean((2, 3)))


def build_lenet():
    """Return LeNet-5, for 28x28 images."""
    features = nn.Conv2d(1, 6, 5), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(6, 16, 5), nn.ReLU(), nn.MaxPool2d(2)
    return build_sequential_model(
        *features, nn.Flatten(), nn.Linear(256, 120), nn.ReLU(), nn.Linear(120, 84), nn.ReLU()
    )


class TokenClassifier(nn.Module):
    """Reads 16 of the pixels, whose values range from 0 to 16, as tokens."""

    def __init__(self, body, **options):
        super().__init__()
        self.body = body
        self.embed = nn.Embedding(17, 8, **options)
        layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 2)
        self.positions = nn.Embedding(16, 8)
        self.decode = nn.Linear(8, 17, bias=False)
        self.decode.weight = self.embed.weight
        self.head = nn.LazyLinear(10)

    def forward(self, x):
        tokens = x.flatten(1)
        return self.head(self.body(self, self.embed(tokens)[:, 19:35], tokens[:, 19:35]))


def compute_masked_mean(module, x, tokens):
    padding = tokens == 0
    padding[:, 0] = False
    x = module.encoder(x * math.sqrt(8) + module.positions(torch.arange(x.size(1))), src_key_padding_mask=padding)
    token_mask = (~padding).unsqueeze(-1)
    return (x * token_mask).sum(1) / token_mask.sum(1).clamp(min=1)


def select_last_token(module, x, tokens):
    lengths = (tokens != 0).sum(1)
    return x.cumsum(1)[torch.arange(len(x)), lengths - 1]


def apply_fused_attention(module, x, **options):
    q, k, v = (part.view(len(x), 8, 3, 4).transpose(1, 2) for part in module.qkv(x).chunk(3, dim=-1))
    return F.scaled_dot_product_attention(q, k, v, **options)


def apply_manual_attention(module, x):
    q, k, v = module.qkv(x).reshape(len(x), 8, 3, 2, 6).permute(2, 0, 3, 1, 4).unbind(0)
    scores = torch.einsum("bhqd,bhkd->bhqk", q, k) / math.sqrt(q.size(-1))
    return scores.masked_fill(module.mask == 0, float("-inf")).softmax(-1) @ v


def unroll_recurrent_cells(module, x):
    h = c = x.new_zeros(x.size(0), 5)
    outputs = torch.zeros(x.size(0), 8, 5)
    for step in range(x.size(1)):
        h, c = module.lstm(x[:, step], (h, c))
        outputs[:, step] = h = module.gru(x[:, step], h)
    return outputs


def mutate_through_views(module, x):
    x = x.clone()
    flat = x.view(len(x), -1)
    x[:, 0] *= 2
    x.permute(0, 2, 3, 1)[:, 1::2, :, 1:3].add_(1)
    flat.mul_(0.8)
    x[x > 0.7] = 0.5
    return (x * 2).transpose_(2, 3).unsqueeze_(1).squeeze_(1) + flat.view_as(x)


def subtract_running_average(module, x):
    if module.training:
        module.average = 0.9 * module.average + 0.1 * x.detach().mean((0, 2, 3))
        module.seen += len(x)
    return x - module.average[:, None, None]


class GradientReversal(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        return -0.5 * grad


class TrainingOnlySequential(nn.Sequential):
    """Applies its layers only in training mode, where they may mix the samples of a batch."""

    def forward(self, x):
        return super().forward(x) if self.training else x


def freeze_layer(layer):
    return layer.requires_grad_(False)


def apply_max_unpool(module, x):
    pooled, indices = F.max_pool2d(x.relu(), 2, return_indices=True)
    return F.max_unpool2d(pooled, indices, 2)


ACTIVATIONS = [
    *("ReLU", "ReLU6", "LeakyReLU", "PReLU", "ELU", "SELU", "CELU", "GELU", "SiLU", "Mish", "Sigmoid", "Tanh", "GLU"),
    *("Hardswish", "Hardsigmoid", "Hardtanh", "Softplus", "Softsign", "LogSigmoid", "Tanhshrink", "Softshrink"),
]

MODELS = {
    "linear": lambda: build_sequential_model(nn.Flatten(), nn.Linear(64, 16, bias=False), nn.ReLU(inplace=True)),
    "bilinear": lambda: build_custom_sequence_model(lambda m, x: m.mix(x[:, 0], x[:, 1]), mix=nn.Bilinear(12, 12, 3)),
    "conv strided dilated": lambda: build_image_model(
        nn.Conv2d(4, 6, (3, 2), stride=(2, 1), padding=(2, 0), dilation=(2, 3))
    ),
    "conv grouped": lambda: build_image_model(nn.Conv2d(4, 6, 3, groups=2), nn.Conv2d(6, 3, 1, stride=2)),
    "conv depthwise": lambda: build_image_model(
        nn.Conv2d(4, 4, 3, padding=1, groups=4), nn.Conv2d(4, 8, (3, 2), 2, 2, dilation=2, groups=4)
    ),
    "conv same": lambda: build_image_model(nn.Conv2d(4, 3, 4, padding="same")),
    "conv wide": lambda: build_image_model(
        nn.Conv2d(4, 48, 3, padding=1), nn.Conv2d(48, 40, 5, padding=2), nn.Conv2d(40, 8, 3, 2)
    ),
    "conv padding modes": lambda: build_image_model(
        *(nn.Conv2d(4, 4, 3, padding=(2, 1), padding_mode=mode) for mode in ("reflect", "replicate", "circular"))
    ),
    "conv 1d": lambda: build_signal_model(
        nn.Conv1d(4, 6, 5, stride=2, padding=3, dilation=2, groups=2),
        nn.Conv1d(6, 6, 3, padding="same", padding_mode="reflect", groups=6),
    ),
    "conv 3d": lambda: build_image_model(
        nn.Unflatten(1, (1, 4)), nn.Conv3d(1, 2, 2), nn.MaxPool3d(2, 1), nn.AvgPool3d(2)
    ),
    "conv transposed": lambda: build_image_model(
        nn.ConvTranspose2d(4, 6, 3, stride=2, padding=1, output_padding=1, groups=2)
    ),
    "conv transposed 1d": lambda: build_signal_model(nn.ConvTranspose1d(4, 2, 4, stride=3, dilation=2)),
    "max pool": lambda: build_image_model(nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(4, 4, 1), nn.MaxPool2d(2), nn.ReLU()),
    "max pool overlapping": lambda: build_image_model(
        nn.MaxPool2d(3, 2, 1), nn.ReLU(True), nn.MaxPool2d(3, 2, ceil_mode=True)
    ),
    "max pool dilated": lambda: build_image_model(nn.MaxPool2d((2, 3), 1, 1, dilation=2)),
    "max pool with skip": lambda: build_custom_image_model(lambda m, x: F.max_pool2d(y := x.relu(), 3, 1, 1) + y),
    "max pool 1d": lambda: build_signal_model(nn.MaxPool1d(3, ceil_mode=True), nn.AdaptiveMaxPool1d(4)),
    "max pool global": lambda: build_image_model(nn.ReLU(), nn.AdaptiveMaxPool2d(1)),
    "max pool adaptive": lambda: build_image_model(nn.AdaptiveMaxPool2d((3, 5))),
    "max unpool": lambda: build_custom_image_model(apply_max_unpool),
    "max along axes": lambda: build_custom_image_model(lambda m, x: x.max(dim=2).values + x.amax(3) + x.min(2)[0]),
    "average pool": lambda: build_image_model(
        nn.AvgPool2d(3, 1, 1), nn.AvgPool2d(3, 1, 1, count_include_pad=False), nn.AvgPool2d(2)
    ),
    "average pool ceil": lambda: build_image_model(
        nn.AvgPool2d(3, 2, 1, ceil_mode=True), nn.AvgPool2d(2, divisor_override=3)
    ),
    "average pool adaptive": lambda: build_image_model(nn.AdaptiveAvgPool2d((3, 5)), nn.AdaptiveAvgPool2d(1)),
    "average pool 1d": lambda: build_signal_model(nn.AvgPool1d(3, 2, 1), nn.AdaptiveAvgPool1d(5), nn.LPPool1d(2, 2)),
    "upsample": lambda: build_image_model(
        nn.Upsample(scale_factor=1.5),
        nn.Upsample((7, 13), mode="bilinear"),
        nn.Upsample(scale_factor=2, mode="bicubic", align_corners=True),
    ),
    "upsample 1d": lambda: build_signal_model(nn.Upsample(scale_factor=2), nn.Upsample(40, mode="linear")),
    "shuffles": lambda: build_image_model(
        nn.ChannelShuffle(2), nn.PixelShuffle(2), nn.ZeroPad2d((1, -1, 0, 2)), nn.PixelUnshuffle(2)
    ),
    "patches": lambda: build_custom_image_model(
        lambda m, x: F.unfold(x, 3, stride=2).flatten(1)[:, :96] + x.unfold(2, 3, 4)[..., :4, :].flatten(1)
    ),
    "residual": lambda: build_image_model(ResidualBlock(4, 4), ResidualBlock(4, 8, 2)),
    "squeeze and excite": lambda: build_custom_image_model(
        lambda m, x: torch.cat([x, x * m.gate(x.mean((2, 3))).sigmoid()[..., None, None].expand_as(x)], 1),
        gate=nn.Linear(4, 4),
    ),
    "batch norm 1d": lambda: build_signal_model(nn.BatchNorm1d(4), nn.Flatten(), nn.Linear(128, 6), nn.BatchNorm1d(6)),
    "batch norm options": lambda: build_image_model(
        nn.BatchNorm2d(4, momentum=None),
        nn.Tanh(),
        nn.BatchNorm2d(4, affine=False, momentum=0.3),
        nn.Tanh(),
        TrainingOnlySequential(nn.BatchNorm2d(4, track_running_stats=False)),
    ),
    "batch norm held in eval": lambda: build_image_model(nn.BatchNorm2d(4).eval()),
    "group norm": lambda: build_image_model(nn.GroupNorm(2, 4), nn.Tanh(), nn.GroupNorm(1, 4, affine=False)),
    "instance norm": lambda: build_image_model(
        nn.InstanceNorm2d(4), nn.Tanh(), nn.InstanceNorm2d(4, affine=True, track_running_stats=True)
    ),
    "layer norm": lambda: build_image_model(
        nn.LayerNorm([8, 8]), nn.LayerNorm(8, elementwise_affine=False), nn.RMSNorm(8)
    ),
    "local response norm": lambda: build_image_model(nn.LocalResponseNorm(3, alpha=1)),
    "weight norms": lambda: build_image_model(
        nn.utils.parametrizations.weight_norm(nn.Conv2d(4, 4, 3)),
        nn.utils.parametrizations.spectral_norm(nn.Conv2d(4, 4, 3)),
    ),
    "written-out norms": lambda: build_custom_sequence_model(
        lambda m, x: F.normalize(x, dim=1) + ((x - x.mean()) / x.std(0).add(1) + x.var() if m.training else 0)
    ),
    "dropout": lambda: build_image_model(
        *(nn.Dropout2d(0.3), nn.Dropout(0.2, inplace=True), nn.Flatten(2), nn.Dropout1d(0.1), nn.AlphaDropout(0.1))
    ),
    "noise": lambda: build_custom_image_model(
        lambda m, x: x + torch.randn_like(x) * torch.rand(len(x), 1, 1, 1) if m.training else x
    ),
    "embedding": lambda: TokenClassifier(lambda m, x, _: x.mean(1), padding_idx=0),
    "embedding tied": lambda: TokenClassifier(lambda m, x, _: m.decode(x).mean(1), scale_grad_by_freq=True),
    "embedding bag": lambda: LambdaClassifier(
        lambda m, x: m.bag((x * 16).long().flatten(1)), bag=nn.EmbeddingBag(17, 5, padding_idx=0)
    ),
    "embedding last token": lambda: TokenClassifier(select_last_token),
    "embedding one hot": lambda: TokenClassifier(
        lambda m, x, t: (F.one_hot(t, 17).float() @ m.embed.weight * x).sum(1)
    ),
    "transformer with padding": lambda: TokenClassifier(compute_masked_mean, padding_idx=0),
    "transformer causal": lambda: TokenClassifier(
        lambda m, x, _: m.encoder(x, mask=nn.Transformer.generate_square_subsequent_mask(16))[:, -1]
    ),
    "transformer with class token": lambda: build_custom_sequence_model(
        lambda m, x: m.layer(torch.cat([m.token.repeat(len(x), 1, 1), x], 1).transpose(0, 1))[0],
        layer=nn.TransformerEncoderLayer(12, 3, 16, activation="gelu", norm_first=True),
        token=nn.Parameter(torch.zeros(1, 1, 12)),
    ),
    "multihead attention": lambda: build_custom_sequence_model(
        lambda m, x: m.attend(x[:, :3], x, x)[0], attend=nn.MultiheadAttention(12, 2, dropout=0.1, batch_first=True)
    ),
    "attention causal": lambda: build_custom_sequence_model(
        lambda m, x: apply_fused_attention(m, x, is_causal=True), qkv=nn.Linear(12, 36)
    ),
    "attention fully masked": lambda: build_custom_sequence_model(
        lambda m, x: apply_fused_attention(m, x, attn_mask=m.mask),
        qkv=nn.Linear(12, 36),
        mask=torch.ones(8, 8).triu(1).bool(),
    ),
    "attention written out": lambda: build_custom_sequence_model(
        apply_manual_attention, qkv=nn.Linear(12, 36), mask=torch.ones(8, 8).tril()
    ),
    "lstm": lambda: build_custom_sequence_model(
        lambda m, x: m.rnn(x)[0][:, -1, :], rnn=nn.LSTM(12, 6, batch_first=True)
    ),
    "lstm deep": lambda: build_custom_sequence_model(
        lambda m, x: torch.cat(tuple(m.rnn(x)[1][0][-2:]), 1),
        rnn=nn.LSTM(12, 5, 2, batch_first=True, bidirectional=True, dropout=0.2),
    ),
    "lstm projected": lambda: build_custom_sequence_model(
        lambda m, x: m.rnn(x.permute(1, 0, 2))[1][1].squeeze(0), rnn=nn.LSTM(12, 6, proj_size=4, bias=False)
    ),
    "gru": lambda: build_custom_sequence_model(
        lambda m, x: m.rnn(x, torch.zeros(4, x.size(0), 5))[1][-1],
        rnn=nn.GRU(12, 5, 2, batch_first=True, bidirectional=True, dropout=0.2),
    ),
    "rnn": lambda: build_custom_sequence_model(
        lambda m, x: m.rnn(x)[0], rnn=nn.RNN(12, 5, nonlinearity="relu", batch_first=True)
    ),
    "recurrent cells": lambda: build_custom_sequence_model(
        unroll_recurrent_cells, lstm=nn.LSTMCell(12, 5), gru=nn.GRUCell(12, 5)
    ),
    "writes through views": lambda: build_custom_image_model(mutate_through_views),
    "rearranging": lambda: build_custom_image_model(
        lambda m, x: x.flip(2).roll(3, 3)[:, [2, 0, 0]].repeat_interleave(2, 1).tril()
    ),
    "top k": lambda: build_custom_sequence_model(lambda m, x: x.topk(3, dim=1).values + x.sort(1).values[:, :3]),
    "prototypes": lambda: build_custom_sequence_model(
        lambda m, x: torch.cdist(x[:, 3], m.centres), centres=nn.Parameter(torch.rand(5, 12))
    ),
    "gumbel softmax": lambda: build_custom_sequence_model(lambda m, x: F.gumbel_softmax(x) if m.training else x),
    "constant mask": lambda: build_custom_sequence_model(lambda m, x: x[:, m.mask], mask=torch.arange(8) % 3 == 0),
    "view after batch norm": lambda: build_custom_sequence_model(
        lambda m, x: m.norm(x.transpose(1, 2)).view(len(x), -1), norm=nn.BatchNorm1d(12)
    ),
    "sampling in eval mode": lambda: build_custom_sequence_model(lambda m, x: F.dropout(x + torch.randn_like(x))),
    "own running average": lambda: build_custom_image_model(
        subtract_running_average, average=torch.zeros(4), seen=torch.tensor(0)
    ),
    "own backward": lambda: build_custom_image_model(lambda m, x: GradientReversal.apply(x) + (x.round() - x).detach()),
    "frozen": lambda: build_image_model(
        freeze_layer(nn.Conv2d(4, 4, 3)), freeze_layer(nn.BatchNorm2d(4)), nn.Flatten(), freeze_layer(nn.Linear(144, 9))
    ),
    "softmax": lambda: build_image_model(nn.Softmax(1), nn.GELU("tanh"), nn.LogSoftmax(2), nn.Softmin(-1)),
    **{
        name: lambda name=name: build_custom_image_model(lambda m, x: m.act(x * 8), act=getattr(nn, name)())
        for name in ACTIVATIONS
    },
}


def compute_focal_loss(output, target):
    loss = F.cross_entropy(output, target, reduction="none")
    return ((1 - torch.exp(-loss)) ** 2 * loss).sum() / len(target)


def compute_contrastive_loss(output, target):
    similarity = F.cosine_similarity(output[:, None], output[None], dim=-1) - 9 * torch.eye(len(output))
    return -(similarity.log_softmax(1) * (target[:, None] == target[None])).mean()


def encode_one_hot(target):
    return F.one_hot(target, 10).float()


LOSSES = {
    "weighted and smoothed": nn.CrossEntropyLoss(torch.linspace(0.5, 2, 10), label_smoothing=0.1, ignore_index=3),
    "negative log likelihood": lambda output, target: F.nll_loss(output.log_softmax(1), target),
    "picked by hand": lambda output, target: (output.logsumexp(1) - output[torch.arange(len(target)), target]).mean(),
    "focal": compute_focal_loss,
    "contrastive": compute_contrastive_loss,
    "soft targets": lambda output, target: F.cross_entropy(output, encode_one_hot(target) * 0.9 + 0.01),
    "divergence": lambda output, target: F.kl_div(output.log_softmax(1), encode_one_hot(target), reduction="batchmean"),
    "binary": lambda output, target: F.binary_cross_entropy(output.sigmoid(), encode_one_hot(target)),
    "binary with logits": lambda output, target: nn.BCEWithLogitsLoss(pos_weight=torch.tensor(9.0))(
        output, encode_one_hot(target)
    ),
    "huber": lambda output, target: (
        F.huber_loss(output, encode_one_hot(target), delta=0.3) + F.smooth_l1_loss(output, encode_one_hot(target))
    ),
    "absolute": lambda output, target: (
        F.l1_loss(output, encode_one_hot(target)) + F.mse_loss(output, encode_one_hot(target)).sqrt()
    ),
    "gaussian likelihood": lambda output, target: F.gaussian_nll_loss(output, encode_one_hot(target), output.exp()),
    "hinge": nn.MultiMarginLoss(),
    "gaussian": lambda output, target: (
        -torch.distributions.Normal(output[:, 0], output[:, 1].exp()).log_prob(target).mean()
    ),
}
