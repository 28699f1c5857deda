"""The baselines: each network as a textbook would write it, in float32."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch_geometric.nn import EdgeConv, global_max_pool, global_mean_pool

from kit.data.batches import PulseBatch
from kit.models.layers import fourier


def _mlp(*widths: int) -> nn.Sequential:
    pairs = zip(widths, widths[1:], strict=False)  # noqa: RUF007
    return nn.Sequential(*(m for a, b in pairs for m in (nn.Linear(a, b), nn.LeakyReLU())))


class EdgeByEdge(nn.Module):
    """DynEdge with torch-geometric's EdgeConv: the whole MLP for every edge."""

    def __init__(self) -> None:
        super().__init__()
        sizes = [(34, 128, 256), *[(512, 336, 256)] * 3]
        self.layers = nn.ModuleList(EdgeConv(_mlp(*widths), "add") for widths in sizes)
        self.post, self.head = (
            _mlp(1041, 336, 256),
            nn.Sequential(_mlp(768, 128), nn.Linear(128, 3)),
        )

    def forward(self, batch: PulseBatch) -> Tensor:
        owner = batch.mask.nonzero()[:, 0]
        outputs = [
            F.pad(batch.features[batch.mask], (0, 11))
        ]  # the event values cost next to nothing
        for layer in self.layers:
            outputs.append(layer(outputs[-1], _graph(outputs[-1][:, :3].detach(), batch.mask)))
        x = self.post(torch.cat(outputs, dim=1))
        pooled = [
            -global_max_pool(-x, owner),
            global_max_pool(x, owner),
            global_mean_pool(x, owner),
        ]
        return self.head(torch.cat(pooled, dim=1))


def _graph(points: Tensor, mask: Tensor) -> Tensor:
    dense = points.new_full((*mask.shape, 3), 1e6).index_put((mask,), points)
    nearest = torch.cdist(dense, dense).topk(9, largest=False).indices[..., 1:]
    counts = mask.sum(1)
    source = (nearest + (counts.cumsum(0) - counts)[:, None, None])[mask].flatten()
    return torch.stack([source, torch.arange(len(points), device=mask.device).repeat_interleave(8)])


class PaddedLSTM(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.ModuleList(
            nn.LSTM(width, 512, batch_first=True, bidirectional=True) for width in (6, 1024, 1024)
        )
        self.head = nn.Sequential(_mlp(6144, 256, 64, 64), nn.Linear(64, 3))

    def forward(self, batch: PulseBatch) -> Tensor:
        outputs = [F.pad(batch.features, (0, 0, 0, 384 - batch.features.shape[1]))]
        for layer in self.layers:
            outputs.append(layer(outputs[-1])[0])
        x = torch.cat(outputs[1:], dim=-1)
        return self.head(torch.cat([x.mean(1), x.amax(1)], dim=1))


class PaddedTransformer(nn.Module):
    """ISeeCube's sizes, with every event padded to 256 pulses."""

    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Sequential(
            nn.Linear(1176, 2048), nn.LayerNorm(2048), nn.GELU(), nn.Linear(2048, 384)
        )
        layer = nn.TransformerEncoderLayer(384, 12, 1536, 0.0, "gelu", batch_first=True)
        self.encoder, self.head = nn.TransformerEncoder(layer, 16), nn.Linear(384, 3)

    def forward(self, batch: PulseBatch) -> Tensor:
        x = F.pad(batch.features, (0, 0, 4, 256 - batch.features.shape[1]))
        return self.head(self.encoder(self.embed(fourier(4096 * x, 196).flatten(2)))[:, 0])
