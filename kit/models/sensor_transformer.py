"""A transformer with a token for each lit sensor, which also improves the event's track fit.

Tokens and block follow N2-T2 (timinar/iceaggr). Two things are added. The event is turned so that
its fitted track always comes from the same side, which spares the network from learning everything
anew for each azimuth. And the tokens steer a least-squares step on that track, since no small
network draws a line through a hundred sensors as exactly as a fit does.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from kit.data.batches import PulseBatch
from kit.data.features import CHARGE, FEATURES, Inputs
from kit.data.fits import CONE_DELAY
from kit.errors import KitError, require_one_of, require_positive
from kit.models.base import register
from kit.models.heads import Classifier, Network, SkyMixture, make_head
from kit.models.layers import (
    Block,
    Linear,
    PlainEmbedding,
    attention_mask,
    full_precision,
    require_heads,
)

HIT, SOURCE = (FEATURES["sensor"].columns.index(name) for name in ("hit_x", "track_source_x"))
# The plausible size of one step: sideways in metres, in angle, and in time (as metres of flight).
SHIFT, TILT, WAIT = 60, 0.3, 100


def norm(x: Tensor) -> Tensor:
    """Without weights: the next linear layer can do their job."""
    return F.layer_norm(x, x.shape[-1:])


class ModernBlock(nn.Module):
    """Pre-norm, with normalised queries and keys, squared ReLU and no biases."""

    def __init__(self, width: int, heads: int, hidden: int) -> None:
        super().__init__()
        require_heads(width, heads)
        self.heads = heads
        self.mix = nn.Parameter(torch.tensor([1.0, 0.1]))  # of its input and of the embedding
        self.qkv = Linear(width, 3 * width, bias=False)
        self.project = Linear(width, width, bias=False)
        self.up = Linear(width, hidden, "relu", bias=False)
        self.down = Linear(hidden, width, bias=False)
        nn.init.zeros_(self.project.weight)  # so that a new block changes next to nothing
        nn.init.zeros_(self.down.weight)

    def forward(self, x: Tensor, embedded: Tensor, mask: Tensor | None, first_only: bool) -> Tensor:
        """(events, tokens, width) in and out. With `first_only`, just the class token comes out."""
        kept, restored = self.mix
        x = torch.addcmul(kept * x, restored, embedded)
        qk, v = self.qkv(norm(x)).unflatten(-1, (3, self.heads, -1)).split([2, 1], dim=2)
        q, k, v = (part.transpose(1, 2) for part in (*norm(qk).unbind(2), v.squeeze(2)))
        if first_only:
            x, q = x[:, :1], q[:, :, :1]
        attended = F.scaled_dot_product_attention(q, k, v, mask)
        x = x + self.project(attended.transpose(1, 2).flatten(2))
        hidden = self.up(norm(x))
        return x + self.down(hidden * hidden)


class Track(NamedTuple):
    hits: Tensor  # (events, sensors, 4): x, y, z and time from the track's middle, all in metres
    across: Tensor  # (events, 2, 3): two unit vectors at right angles to the track
    heading: Tensor  # (events, 1, 3)
    variance: Tensor  # (events, 1) of the heading, in square radians


def fitted_track(features: Tensor, facing: Tensor) -> Track:
    """The track that the features were measured from."""
    heading = features[:, :1, SOURCE : SOURCE + 3] / -2
    level = facing[:, 1:2]
    across = torch.cat([level, torch.linalg.cross(heading, level)], dim=1)
    return Track(500 * features[..., HIT : HIT + 4], across, heading, level.new_ones(1, 1))


def least_squares_step(track: Track, advice: Tensor, features: Tensor, real: Tensor) -> Track:
    """One damped Gauss-Newton step on the arrival times, as in kit/data/fits.py.

    `advice` has three numbers for each sensor: they move the delay that is expected of it, its
    weight, and how far off it may be before it counts as an outlier. At zero they change nothing.
    """
    position, time = track.hits[..., :3], track.hits[..., 3:]
    offset, ahead = position @ track.across.mT, position @ track.heading.mT
    aside = (offset.square().sum(-1, keepdim=True) + 4).sqrt()  # (events, sensors, 1)
    later, trust, slack = advice.chunk(3, dim=-1)

    dimness = (-features[..., CHARGE, None].relu()).exp()  # 1 / sqrt(charge)
    usual = 0.014 * aside * aside.clamp(max=130) * dimness  # the first photon's delay by scattering
    spread = 4 + 0.7 * usual
    miss = time - ahead - CONE_DELAY * aside - usual - spread * later
    tolerance = spread * slack.clamp(-2, 4).exp()
    weight = 2 * (2 * trust).sigmoid() * real[..., None] / (tolerance.square() + miss.square())

    # The slopes of the expected time by two shifts, two tilts and a wait.
    bearing = offset / aside
    by_shift, by_tilt = -SHIFT * CONE_DELAY * bearing, TILT * (aside - CONE_DELAY * ahead) * bearing
    slopes = torch.cat([by_shift, by_tilt, torch.full_like(miss, WAIT)], dim=-1)
    weighted = (slopes * weight).mT  # (events, 5, sensors)
    stiffness = weighted @ slopes + torch.eye(5, device=slopes.device)
    covariance = torch.linalg.inv_ex(stiffness).inverse  # `inv` would make the host wait for a GPU
    shift, tilt, wait = (covariance @ (weighted @ miss)).mT.split([2, 2, 1], dim=-1)

    hits = track.hits - torch.cat([SHIFT * shift @ track.across, WAIT * wait], dim=-1)
    heading = F.normalize(track.heading + TILT * tilt @ track.across, dim=-1)
    lean = track.across @ heading.mT / (1 + track.heading @ heading.mT)  # they turn along with it
    variance = TILT**2 * (covariance[:, 2, 2:3] + covariance[:, 3, 3:4])
    return Track(hits, track.across - lean * (track.heading + heading), heading, variance)


def facing_axes(features: Tensor) -> Tensor:
    """(events, 3, 3): as rows, axes whose x points to the azimuth that the track comes from."""
    azimuth = torch.atan2(features[:, 0, SOURCE + 1], features[:, 0, SOURCE])
    cos, sin, zero = azimuth.cos(), azimuth.sin(), torch.zeros_like(azimuth)
    return torch.stack([cos, sin, zero, -sin, cos, zero, zero, zero, zero + 1], 1).view(-1, 3, 3)


@register("sensor-transformer")
class SensorTransformer(Network):
    """`block`, `turn`, `fit_steps` and `hide` each take one idea out, to see what it is worth."""

    inherited = ("block", "turn", "fit_steps", "hide")
    rigid = ("width", "heads", *inherited)
    shown: Tensor

    def __init__(
        self,
        inputs: Inputs,
        blocks: int = 6,
        width: int = 256,
        heads: int = 8,
        hidden: int = 1024,
        embedding_hidden: int = 512,
        block: str = "modern",  # or "post", the block of the original transformer
        turn: bool = True,
        fit_steps: int = 2,  # one before each of the last blocks
        hide: Sequence[str] = (),  # from the embedding: the features whose names start with these
        head: str = "sky-mixture",
        head_widths: Sequence[int] = (512,),
    ) -> None:
        super().__init__(inputs)
        require_positive(blocks=blocks)
        require_one_of("block", block, ("modern", "post"))
        if inputs.base != "sensor":
            raise KitError('This network reads features="sensor", or features that extend them.')
        if not 0 <= fit_steps <= blocks:
            raise KitError(f"fit_steps must be 0 to {blocks}, not {fit_steps}.")

        # The x of each horizontal vector, then their y, then the other columns.
        hidden_names = (hide,) if isinstance(hide, str) else tuple(hide)
        names = [name for name in inputs.columns if not name.startswith(hidden_names)]
        xs = [name for name in names if name.split("_")[-1] == "x" and name[:-1] + "y" in names]
        names = list(dict.fromkeys([*xs, *(name[:-1] + "y" for name in xs), *names]))
        shown = torch.tensor([inputs.columns.index(name) for name in names])
        self.register_buffer("shown", shown, persistent=False)
        self.vectors = len(xs)

        self.embed = PlainEmbedding(len(names) + 4 * turn, embedding_hidden, width)
        self.token = nn.Parameter(0.02 * torch.randn(1, width))
        self.blocks = nn.ModuleList(
            ModernBlock(width, heads, hidden)
            if block == "modern"
            else Block(width, heads, hidden, "post")
            for _ in range(blocks)
        )
        self.advisers = nn.ModuleList(nn.Linear(width, 3) for _ in range(fit_steps))
        self.gate = nn.Linear(width + 4, 1) if fit_steps else None
        for parameter in [
            *self.advisers.parameters(),
            *(self.gate.parameters() if self.gate else []),
        ]:
            nn.init.zeros_(parameter)
        self.head = make_head(head, [width + 4 * bool(fit_steps), *head_widths], "gelu")
        self.turn, self.modern = turn, block == "modern"
        if turn and isinstance(self.head, Classifier):
            raise KitError(f'The bins of the head "{head}" cannot be turned; add turn=False.')

    def summarise(self, batch: PulseBatch, facing: Tensor | None = None) -> Tensor:
        """The class token, then the improved track: its source, and how exact that is."""
        features = batch.features
        facing = facing_axes(features) if facing is None else facing
        x = self.embed(self._show(features, facing), batch.counts)  # (events, sensors, width)
        real = batch.mask
        mask = attention_mask(F.pad(real, (1, 0), value=True), x.dtype) if batch.padded else None
        x = embedded = torch.cat([self.token.expand(x.shape[0], -1, -1), x], dim=1)

        track = fitted_track(features, facing) if self.advisers else None
        for number, block in enumerate(self.blocks):
            left = len(self.blocks) - number
            if track and left <= len(self.advisers):
                advice = self.advisers[-left](norm(x))[:, 1:]
                with full_precision(x):
                    track = least_squares_step(track, advice.float(), features, real)
            x = block(x, embedded, mask, left == 1) if self.modern else block(x, mask, left == 1)

        with full_precision(x):
            summary = norm(x[:, 0].float()) if self.modern else x[:, 0].float()
            if not track:
                return summary
            source = -track.heading @ facing.mT if self.turn else -track.heading
            exactness = -(track.variance + 1e-7).log() / 2 - 2
            return torch.cat([summary, 2 * source[:, 0], exactness], dim=1)

    def _show(self, features: Tensor, facing: Tensor) -> Tensor:
        shown = features.index_select(2, self.shown)
        if not self.turn:
            return shown
        x, y, others = shown.tensor_split([self.vectors, 2 * self.vectors], dim=2)
        bearing = facing[:, :1, :2]
        cos, sin = bearing.chunk(2, dim=2)
        # The detector is not the same from all sides, so the turn and the true place are shown too.
        unturned = [bearing.expand(-1, x.shape[1], -1), features[..., :2]]
        return torch.cat([cos * x + sin * y, cos * y - sin * x, others, *unturned], dim=2)

    def outputs(self, batch: PulseBatch) -> Tensor:
        facing = facing_axes(batch.features)
        summary = self.summarise(batch, facing)
        output = self.head(summary)
        if isinstance(self.head, Classifier):
            return output
        with full_precision(output):
            # The answer comes first. In a sky mixture, an offset for each part follows it.
            size = 3 + 3 * SkyMixture.parts
            vectors, others = output[:, :size].unflatten(1, (-1, 3)), output[:, size:]
            if self.gate:  # the more exact the track, the more of the answer it gives
                source, exactness = summary[:, None, -4:-1] / 2, summary[:, -1:]
                share = (2 * (self.gate(summary) + exactness) - 6).sigmoid()[..., None]
                vectors = torch.cat([vectors[:, :1].lerp(source, share), vectors[:, 1:]], dim=1)
            if self.turn:
                vectors = vectors @ facing
            return torch.cat([vectors.flatten(1), others], dim=1)
