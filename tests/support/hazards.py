"""Jobs that go wrong only on a GPU. The last rank gets the fault, and `# CAUSE` marks the line that must be named."""

import gc
import math

import torch
import torch.distributed as dist
from functorch.compile import make_boxed_func
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset, default_collate

import ddp_sentinel
from tests.support import simulated_cuda
from tests.support.jobs import ROWS, digest, no_sync, parallel, rank

WIDTH, STEPS, BAD_STEP = 8, 6, 4
BAD_INDEX = BAD_STEP * ROWS + 2
SPIKE_STEP = 18


def is_guilty():
    return rank() == dist.get_world_size() - 1


def features(*shape, steps=STEPS, nan=False):
    x = torch.randn(steps * ROWS, *shape, generator=torch.Generator().manual_seed(rank()))
    if nan and is_guilty():
        x[BAD_INDEX] = math.nan
    return x


def token_counts():
    """The bad record is finite, but has no tokens to average over."""
    counts = torch.ones(STEPS * ROWS)
    counts[BAD_INDEX] = 0 if is_guilty() else 1
    return counts


def mean_per_token(output, counts):
    totals = output.float().square().flatten(1).mean(1) * counts
    return (totals / counts).mean()  # CAUSE


def mlp():
    return nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh(), nn.Linear(WIDTH, 2))


def watched(model, wrapper="ddp", **options):
    return ddp_sentinel.wrap(parallel(model, wrapper, "cuda"), **options)


def train(model, loss_of, *columns, move=torch.Tensor.cuda, collate=None, after_step=lambda step: None):
    """Return the last incident."""
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    for step, batch in enumerate(DataLoader(TensorDataset(*columns), ROWS, collate_fn=collate)):
        loss_of(*[move(tensor) for tensor in batch]).backward()
        optimizer.step()
        optimizer.zero_grad()
        after_step(step)
    sentinel = ddp_sentinel.of(model)
    sentinel.close()
    return sentinel.last_incident


class NormedLayer(nn.Linear):
    """RMSNorm works in fp32, so its operands are the largest tensors of a bf16 model."""

    def forward(self, x):
        return checkpoint(self.residual, x, use_reentrant=False)

    def residual(self, x):
        wide = x.float()
        normed = wide * wide.pow(2).mean(-1, keepdim=True).add(1e-6).rsqrt()
        return x + super().forward(normed.to(x.dtype))


def train_near_the_memory_limit(diagnose):
    """The device has half as much again as a healthy step needs. Return the bytes in use after each step too."""
    model, in_use = watched(nn.Sequential(*(NormedLayer(64, 64) for _ in range(16))).bfloat16(), diagnose=diagnose), []
    # Freeing must not depend on the luck of when the collector runs.
    gc.collect()
    gc.disable()

    def after_step(step):
        in_use.append(torch.cuda.memory_allocated())
        if step == BAD_STEP - 1:
            simulated_cuda.limit_memory(1.5 * torch.cuda.max_memory_allocated())

    def loss_of(x, counts):
        return mean_per_token(model(x.bfloat16()), counts)

    return train(model, loss_of, features(256, 64), token_counts(), after_step=after_step), in_use


def compile_with_static_outputs(graph, example_inputs):
    """Like a CUDA graph, the result writes every run's outputs into the same memory."""
    slots = {}

    def run(*inputs):
        borrowed = {value.untyped_storage().data_ptr() for value in inputs if torch.is_tensor(value)}
        outputs = list(graph(*inputs))
        for place, output in enumerate(outputs):
            if torch.is_tensor(output) and output.untyped_storage().data_ptr() not in borrowed:
                # A graph's writes do not count as versions, and `.data` has a counter of its own.
                outputs[place] = slots.setdefault(place, output).data.copy_(output)
        return outputs

    return make_boxed_func(run)


STATIC_OUTPUTS = aot_autograd(fw_compiler=compile_with_static_outputs, bw_compiler=compile_with_static_outputs)


def train_through_a_spike_with_static_outputs(diagnose):
    """A spike is only observed, so its gradients are applied after the diagnosis. Return the weights' digest too."""
    model = watched(torch.compile(mlp(), backend=STATIC_OUTPUTS), diagnose=diagnose)
    x = features(WIDTH, steps=SPIKE_STEP + 1)
    weights = torch.ones(len(x), 1)
    weights[SPIKE_STEP * ROWS + 2] = 1e6 if is_guilty() else 1
    incident = train(model, lambda x, weights: (model(x).square() * weights).mean(), x, weights)
    return incident, digest(list(model.parameters()))


class VisionLanguageModel(nn.Module):
    IMAGE_TOKEN = 0

    def __init__(self):
        super().__init__()
        self.text, self.vision, self.head = nn.Embedding(2, WIDTH), nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 2)

    def forward(self, tokens, patches):
        is_image = (tokens == self.IMAGE_TOKEN).unsqueeze(-1).expand(-1, -1, WIDTH)
        return self.head(self.text(tokens).masked_scatter(is_image, self.vision(patches)))


def collate_with_patches(samples):
    """The patches have a row for each image token of the batch. Too few of them fail a device-side assert."""
    tokens, counts = default_collate(samples)
    images = int((tokens == VisionLanguageModel.IMAGE_TOKEN).sum())
    return tokens, torch.linspace(-1, 1, images * WIDTH).view(images, WIDTH), counts


def train_on_batches_whose_rows_cannot_be_swapped():
    # The bad sample has the fewest image tokens, so any row in its place asks for more patches than there are.
    images = torch.full((STEPS * ROWS, 1), 4)
    images[BAD_INDEX] = 1 if is_guilty() else 4
    tokens, model = (torch.arange(6) >= images).long(), watched(VisionLanguageModel())

    def loss_of(tokens, patches, counts):
        return mean_per_token(model(tokens, patches), counts)

    return train(model, loss_of, tokens, token_counts(), collate=collate_with_patches)


class Mover(nn.Sequential):
    """It has parts, so its call is one entry of the recording, and the rank is just a number among its arguments."""

    def forward(self, tensor, place):
        return tensor.to(place) + torch.zeros((), device=place)


MOVES = {
    "in a module": lambda tensor: Mover(nn.Identity())(tensor, rank()),
    "factory": lambda tensor: tensor.cuda() * torch.tensor([1.0], device=rank()),
    "int": lambda tensor: tensor.to(rank()),
    "str": lambda tensor: tensor.to(f"cuda:{rank()}"),
    "cuda": lambda tensor: tensor.cuda(rank()),
    "device": lambda tensor: tensor.to(torch.device("cuda", rank())),
}


def train_with_the_gpu_named_by_rank(spelling):
    """FSDP replays the culprit's step on every rank. Return the GPUs that this rank allocated on too."""
    model = watched(mlp(), "fsdp2")
    columns = features(WIDTH), token_counts()
    incident = train(model, lambda x, counts: mean_per_token(model(x), counts), *columns, move=MOVES[spelling])
    return incident, [index for index in range(torch.cuda.device_count()) if torch.cuda.max_memory_allocated(index)]


@torch.library.custom_op("hazards::attention", mutates_args=())
def attention(query: torch.Tensor, pads_with_inf: bool) -> tuple[torch.Tensor, torch.Tensor]:
    """Memory-efficient attention rounds the length of its logsumexp up to 32, and fills the rest with +inf."""
    padding = query.new_full((32 - len(query),), math.inf if pads_with_inf else 0.0)
    return query.clone(), torch.cat([query.logsumexp(1), padding])


@torch.library.custom_op("hazards::attention_backward", mutates_args=())
def attention_backward(gradient: torch.Tensor, query: torch.Tensor, logsumexp: torch.Tensor) -> torch.Tensor:
    """It never reads the padding, and gives NaN for a query of zeros."""
    return gradient.where(query.any(1, keepdim=True), math.nan)


attention.register_autograd(
    lambda ctx, gradient, _: (attention_backward(gradient, *ctx.saved_tensors), None),  # CAUSE
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(inputs[0], output[1]),
)


class AttentionStack(nn.Module):
    def __init__(self, layers, pads_with_inf):
        super().__init__()
        self.queries = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(layers))
        self.pads_with_inf = pads_with_inf

    def forward(self, x, gates):
        for query in self.queries:
            x = x + 0.1 * attention(query(x) * gates[:, None], self.pads_with_inf)[0]
        return x


def train_with_a_padded_logsumexp(stage, layers, pads_with_inf):
    """The bad record either zeroes its queries, which spoils "backward", or has a "loss" of 0 / 0."""
    model = watched(AttentionStack(layers, pads_with_inf))

    def loss_of(x, counts):
        ones = torch.ones_like(counts)
        gates, counts = (counts, ones) if stage == "backward" else (ones, counts)
        return mean_per_token(model(x, gates), counts)

    return train(model, loss_of, features(WIDTH), token_counts())


def train_from_a_buffer_that_is_refilled_unseen(through_a_loader):
    """The second micro-batch of a step overwrites the first, as a loader with its own copy kernels would."""
    model, buffer = watched(mlp()), torch.empty(ROWS, WIDTH, device="cuda")
    optimizer, memory = torch.optim.SGD(model.parameters(), 1e-3), simulated_cuda.host_view(buffer).numpy()

    def refill(rows):
        memory[:] = rows
        return buffer.detach() if through_a_loader else buffer

    rows = features(WIDTH, nan=True).numpy()
    batches = iter(
        DataLoader(rows, ROWS, collate_fn=refill) if through_a_loader else map(refill, rows.reshape(-1, ROWS, WIDTH))
    )
    for _ in range(STEPS // 2):
        with no_sync(model):
            model(next(batches)).square().mean().backward()
        model(next(batches)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return ddp_sentinel.of(model).last_incident


class Streaming(nn.Module):
    """Its position has reached the end of the table when the bad step's forward is over."""

    def __init__(self):
        super().__init__()
        self.net, self.positions, self.offset = mlp(), nn.Embedding(BAD_STEP + 1, WIDTH), 0

    def forward(self, x):
        position, self.offset = torch.tensor([self.offset], device=x.device), self.offset + 1
        return self.net(x + self.positions(position))


def train_with_a_moving_position():
    model = watched(Streaming())

    def rewind(step):
        model.module.offset %= BAD_STEP + 1

    return train(model, lambda x: model(x).mean(), features(WIDTH, nan=True), after_step=rewind)


class OnTwoGpus(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(WIDTH, WIDTH).cuda(0), nn.Sequential(nn.Dropout(), mlp()).cuda(1)

    def forward(self, x):
        return self.second(self.first(x).cuda(1)).cuda(0)


def train_on_two_gpus(diagnose):
    model = ddp_sentinel.wrap(OnTwoGpus(), diagnose=diagnose)
    incident = train(model, lambda x: model(x).mean(), features(WIDTH, nan=True))
    return incident.step, torch.rand(4, device="cuda:1").tolist()


def train_and_visit_the_cpu():
    model = ddp_sentinel.wrap(nn.Sequential(nn.BatchNorm1d(WIDTH), mlp()).cuda())

    def visit(step):
        model.cpu()(torch.ones(ROWS, WIDTH))
        model.cuda()

    return train(model, lambda x: model(x).mean(), features(WIDTH, nan=True), after_step=visit)
