"""Random image models, built from the habits that a speed-up could get wrong.

A check sees only a few rows, so some layers act otherwise on bright images, which those rows never are.
"""

import random
from types import MethodType

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.parametrizations import weight_norm
from torch.utils.checkpoint import checkpoint

SHAPE, WIDTH, CLASSES = (3, 6, 6), 6, 4


def images(rows, dtype=torch.float64):
    x = torch.rand(rows, *SHAPE, dtype=dtype)
    x[3:5] = 0.8 + x[3:5] / 5
    return x


class Block(nn.Module):
    def __init__(self, habit):
        super().__init__()
        self.habit, self.conv, self.norm = habit, nn.Conv2d(WIDTH, WIDTH, 3, padding=1), nn.BatchNorm2d(WIDTH)
        for values in (self.norm.weight, self.norm.bias, self.norm.running_mean, self.norm.running_var):
            nn.init.uniform_(values, 0.5, 1.5)
        if habit in PREPARATIONS:
            PREPARATIONS[habit](self)

    def forward(self, h, bright):
        return HABITS[self.habit](self, h, bright)


def plain(block, h, bright=None):
    return block.norm(block.conv(h)).tanh()


def residual(block, h, bright):
    out = block.norm(block.conv(h))
    out += h
    return out.relu_()


def output_used_twice(block, h, bright):
    h = block.conv(h)
    return block.norm(h).tanh() + h


def output_edited(block, h, bright):
    h = block.conv(h)
    h[:, 0] = 0
    return block.norm(h).tanh()


def output_used_on_a_branch(block, h, bright):
    h = block.conv(h)
    out = block.norm(h).tanh()
    return out + bright * h if bright.any() else out


def norm_skipped_on_a_branch(block, h, bright):
    h = block.conv(h)
    return torch.where(bright > 0, h, block.norm(h)) if bright.any() else block.norm(h)


def output_used_in_large_batches(block, h, bright):
    h = block.conv(h)
    out = block.norm(h)
    return out + bright * h if len(h) > 3 else out


def writing_through(alias, *, rarely=False):
    def habit(block, h, bright):
        h = block.norm(block.conv(h))
        view = alias(h)
        view.mul_(1 - 2 * bright.view(-1, *[1] * (view.ndim - 1)) if rarely else -1)
        return h.tanh()

    return habit


def write_on_a_branch(block, h, bright):
    h = block.conv(h)
    if bright.any():
        h.flatten(1)[bright.flatten() > 0] = 0
    return h.tanh()


def harmless_writes(block, h, bright):
    tokens = block.conv(h).flatten(2).mT
    tokens += 1
    return F.relu(tokens.mT.reshape(h.shape), inplace=True)


def copied_into_zeros(block, h, bright):
    h = block.conv(h)
    keep = torch.zeros_like(h)
    keep.view(len(h), -1).copy_(h.flatten(1))
    return keep.view_as(h).tanh()


def read_through_an_older_view(block, h, bright):
    h = block.conv(h)
    flat = h.flatten(1)
    h += bright
    return flat.reshape(h.shape).tanh()


def parameter_in_forward(block, h, bright):
    return F.conv2d(h, nn.Parameter(block.conv.weight.detach().flip(0)), block.conv.bias, padding=1).tanh()


def attention(block, h, bright):
    tokens = h.flatten(2).mT
    query, key, value = block.project(tokens)[:, None].chunk(3, -1)
    return h + F.scaled_dot_product_attention(query, key, value)[:, 0].mT.reshape(h.shape)


def attention_module(block, h, bright):
    tokens = h.flatten(2).mT
    return h + block.attend(tokens, tokens, tokens, need_weights=False)[0].mT.reshape(h.shape)


def patch(block):
    def standardized(conv, h):
        return F.conv2d(h, conv.weight - conv.weight.mean((1, 2, 3), keepdim=True), conv.bias, padding=1)

    block.conv.forward = MethodType(standardized, block.conv)


HABITS = {
    "plain": plain,
    "residual": residual,
    "output used twice": output_used_twice,
    "output edited": output_edited,
    "output used on a branch": output_used_on_a_branch,
    "output used in large batches": output_used_in_large_batches,
    "norm skipped on a branch": norm_skipped_on_a_branch,
    "write through view": writing_through(lambda h: h.view(len(h), -1)),
    "write through flatten": writing_through(lambda h: h.flatten(1)),
    "write through reshape": writing_through(lambda h: h.reshape(len(h), -1)[:, ::2]),
    "rare write through flatten": writing_through(lambda h: h.flatten(1)[:, 5:], rarely=True),
    "rare write through contiguous": writing_through(lambda h: h.contiguous(), rarely=True),
    "rare write to a copy": writing_through(lambda h: h.permute(0, 2, 3, 1).contiguous(), rarely=True),
    "write on a branch": write_on_a_branch,
    "harmless writes": harmless_writes,
    "copied into zeros": copied_into_zeros,
    "read through an older view": read_through_an_older_view,
    "forward hook": plain,
    "pre-hook": plain,
    "gradient hook": plain,
    "patched method": plain,
    "parametrized weight": plain,
    "parameter in forward": parameter_in_forward,
    "shared convolution": lambda block, h, bright: block.conv(plain(block, h)),
    "shared norm": lambda block, h, bright: block.norm(plain(block, h)),
    "weight read elsewhere": lambda block, h, bright: plain(block, h) * block.conv.weight.norm(),
    "pooling": lambda block, h, bright: F.max_pool2d(F.relu(block.conv(h), inplace=True), 3, 1, 1).mul_(2),
    "attention": attention,
    "attention module": attention_module,
    "checkpointing": lambda block, h, bright: checkpoint(plain, block, h, use_reentrant=False),
}
PREPARATIONS = {
    "forward hook": lambda block: block.conv.register_forward_hook(lambda _, inputs, output: output + inputs[0]),
    "pre-hook": lambda block: block.norm.register_forward_pre_hook(lambda _, inputs: inputs[0].mul_(2)),
    "gradient hook": lambda block: block.conv.register_full_backward_hook(lambda _, into, __: (2 * into[0],)),
    "patched method": patch,
    "parametrized weight": lambda block: weight_norm(block.conv),
    "attention": lambda block: block.add_module("project", nn.Linear(WIDTH, 3 * WIDTH)),
    "attention module": lambda block: block.add_module("attend", nn.MultiheadAttention(WIDTH, 2, batch_first=True)),
}


class Model(nn.Module):
    def __init__(self, habits):
        super().__init__()
        self.stem, self.blocks = nn.Conv2d(3, WIDTH, 3, 2, 2), nn.ModuleList(map(Block, habits))
        self.head = nn.Sequential(nn.Flatten(), nn.Linear(16 * WIDTH, 16), nn.Tanh(), nn.Linear(16, CLASSES))

    def forward(self, x):
        bright = (x.detach().mean((1, 2, 3), keepdim=True) > 0.75).to(x.dtype)
        h = self.stem(4 * x - 2)
        for block in self.blocks:
            h = block(h, bright)
        return self.head(h)


def random_model(seed):
    """Each habit in turn beside a plain block, and after one round of that, beside two random ones."""
    torch.manual_seed(seed)
    names, rng = list(HABITS), random.Random(seed)
    habits = [names[seed % len(names)], *(rng.choices(names, k=2) if seed >= len(names) else ["plain"])]
    rng.shuffle(habits)
    return Model(habits).double().eval()
