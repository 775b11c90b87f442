"""Ranks that share one GPU, and a small transformer for them to train."""

import torch
from torch import nn
from torch.nn import functional as F

from harness import run


def run_on_gpu(body, size, backend, **options):
    """NCCL refuses two ranks of a host on one GPU, so each rank poses to it as a host, and they talk over loopback."""

    def environment(rank):
        return {"NCCL_HOSTID": f"rank{rank}", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1", "LOCAL_RANK": "0"}

    return run(body, size, backend=backend, env=environment, **options)


class Block(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads = heads
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(2))
        self.qkv, self.out = nn.Linear(width, 3 * width, bias=False), nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))

    def forward(self, x):
        q, k, v = self.qkv(self.norms[0](x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.mlp(self.norms[1](x))


class Transformer(nn.Module):
    VOCABULARY = 509

    def __init__(self, width, heads, layers):
        super().__init__()
        torch.manual_seed(0)
        self.embed = nn.Embedding(self.VOCABULARY, width)
        self.blocks = nn.Sequential(*(Block(width, heads) for _ in range(layers)))
        self.head = nn.Linear(width, self.VOCABULARY)

    def forward(self, tokens):
        logits = self.head(self.blocks(self.embed(tokens[:, :-1])))
        return F.cross_entropy(logits.float().flatten(0, 1), tokens[:, 1:].flatten())

    def shard(self, fully_shard, **options):
        for unit in (*self.blocks, self):
            fully_shard(unit, **options)
        return self


def random_tokens(*shape):
    return torch.randint(Transformer.VOCABULARY, shape, generator=torch.Generator().manual_seed(1)).cuda()
