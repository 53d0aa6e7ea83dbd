"""Three tiny models, each with data that it can learn and the loss that people train it with."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_TOKENS, _WIDTH, _CLASSES = 32, 32, 6


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(_WIDTH), nn.LayerNorm(_WIDTH)
        self.qkv, self.out = nn.Linear(_WIDTH, 3 * _WIDTH), nn.Linear(_WIDTH, _WIDTH)
        self.mlp = nn.Sequential(nn.Linear(_WIDTH, 2 * _WIDTH), nn.GELU(), nn.Linear(2 * _WIDTH, _WIDTH))

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(self.norm1(x)).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.mlp(self.norm2(x))


class Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed, self.blocks = nn.Embedding(_TOKENS, _WIDTH), nn.Sequential(Block(), Block())
        self.head = nn.Linear(_WIDTH, _TOKENS)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.blocks(self.embed(tokens)))


def convnet() -> nn.Module:
    features = nn.Conv2d(1, 8, 3, padding=1), nn.GELU(), nn.Conv2d(8, 8, 3, 2, 1), nn.GELU()
    return nn.Sequential(*features, nn.Flatten(), nn.Linear(128, 32), nn.GELU(), nn.Linear(32, _CLASSES))


class Vae(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(64, 48), nn.ReLU(), nn.Linear(48, 16))
        self.decoder = nn.Sequential(nn.Linear(8, 48), nn.ReLU(), nn.Linear(48, 64))

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        mean, log_variance = self.encoder(images.flatten(1)).chunk(2, -1)
        return self.decoder(mean + torch.randn_like(mean) * (log_variance / 2).exp()), mean, log_variance


def sentences(count: int, noise: float) -> tuple[Tensor, ...]:
    """Each token follows from the one before, but for a share of random ones."""
    follower, columns = torch.randperm(_TOKENS), [torch.randint(_TOKENS, (count,))]
    for _ in range(12):
        is_random = torch.rand(count) < noise / 3
        columns.append(torch.where(is_random, torch.randint(_TOKENS, (count,)), follower[columns[-1]]))
    return (torch.stack(columns, 1),)


def images(count: int, noise: float) -> tuple[Tensor, ...]:
    patterns, labels = torch.randn(_CLASSES, 1, 8, 8), torch.randint(_CLASSES, (count,))
    return patterns[labels] + noise * torch.randn(count, 1, 8, 8), labels


def next_token(model: nn.Module, batch: list[Tensor]) -> Tensor:
    return F.cross_entropy(model(batch[0][:, :-1]).float().flatten(0, 1), batch[0][:, 1:].flatten())


def classify(model: nn.Module, batch: list[Tensor]) -> Tensor:
    return F.cross_entropy(model(batch[0]).float(), batch[1])


def negative_elbo(model: nn.Module, batch: list[Tensor]) -> Tensor:
    guess, mean, log_variance = model(batch[0])
    prior = (mean.square() + log_variance.exp() - 1 - log_variance).sum(1) / 2
    return ((guess - batch[0].flatten(1)).square().sum(1) / 2 + prior).mean()


class Task(NamedTuple):
    model: Callable[[], nn.Module]
    data: Callable[[int, float], tuple[Tensor, ...]]
    loss: Callable[[nn.Module, list[Tensor]], Tensor]


TASKS = {
    "transformer": Task(Transformer, sentences, next_token),
    "convnet": Task(convnet, images, classify),
    "vae": Task(Vae, images, negative_elbo),
}
